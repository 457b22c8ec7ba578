"""A tiny Cosmos 3 checkpoint saved by diffusers, and its NF4 edition."""

import json
import shutil

import torch
from diffusers import Cosmos3AVAEAudioTokenizer, Cosmos3OmniPipeline, Cosmos3OmniTransformer, UniPCMultistepScheduler
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from backends.adapters.cosmos3.reference import OWN_NAMES
from backends.adapters.reference import call_arguments
from backends.jobs.demo.parts import CHAT_TEMPLATE
from tests.support import files
from tests.support.checkpoints import scramble, tiny_vae
from tests.support.jobs import FIVE_B

COSMOS = "cosmos3-nano"
EDGE = "cosmos3-edge"


def byte_tokenizer():
    vocabulary = {piece: index for index, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = Qwen2Tokenizer(
        vocabulary, [], eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>", "<|vision_start|>"]
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def karras_scheduler(sigma_min=0.147):
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    return UniPCMultistepScheduler(**flow, use_karras_sigmas=True, sigma_min=sigma_min, sigma_max=200.0)


def build_cosmos(folder):
    transformer = Cosmos3OmniTransformer(
        hidden_size=64, intermediate_size=192, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2,
        head_dim=32, vocab_size=272, rope_scaling={"mrope_section": [6, 5, 5]}, sound_gen=True, sound_dim=64,
        action_gen=True, action_dim=8,
    )  # fmt: skip
    sound = scramble(Cosmos3AVAEAudioTokenizer(dec_dim=2, encoder_enabled=False), 6)
    for name, parameter in sound.named_parameters():
        parameter.data *= 0.3 if name.endswith(("weight_g", "alpha", "beta")) else 1  # Keeps it from clipping.
    pipeline = Cosmos3OmniPipeline(
        scramble(transformer, 5),
        byte_tokenizer(),
        tiny_vae(FIVE_B),
        karras_scheduler(),
        sound,
        enable_safety_checker=False,
    )
    pipeline.save_pretrained(folder, max_shard_size="1MB")
    return folder


def build_edge(folder):
    """With action heads that are wide enough for every domain."""
    transformer = Cosmos3OmniTransformer(
        hidden_size=64, intermediate_size=192, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2,
        head_dim=32, vocab_size=272, rope_axes_dim=[6, 5, 5], rms_norm_eps=1e-5, rope_theta=1e8, hidden_act="relu2",
        qk_norm_for_text=False, use_und_k_norm_for_gen=True, action_gen=True, action_dim=64,
    )  # fmt: skip
    scramble(transformer, 9)
    for head in (transformer.action_proj_in, transformer.action_proj_out):
        head.fc.weight.data *= 8  # A row is a whole matrix, so it was scaled down for too many inputs.
    parts = transformer, byte_tokenizer(), tiny_vae(FIVE_B), karras_scheduler()
    settings = {"default_use_system_prompt": False, "use_native_flow_schedule": True}
    pipeline = Cosmos3OmniPipeline(*parts, enable_safety_checker=False, **settings)
    pipeline.scheduler = nvidias_scheduler(8.0)
    pipeline.save_pretrained(folder)
    return folder


def nvidias_scheduler(shift):
    return UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)


def as_nvidia_samples(pipeline, shift):
    pipeline.scheduler = nvidias_scheduler(shift)
    pipeline.register_to_config(use_native_flow_schedule=True, default_use_system_prompt=False)
    return pipeline


def reference_cosmos(folder):
    pipeline = Cosmos3OmniPipeline.from_pretrained(folder, dtype=torch.float32, enable_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def rewrite_transformer(source, folder, tensors):
    shutil.copytree(source, folder)
    for shard in (folder / "transformer").glob("*.safetensors*"):
        shard.unlink()
    files.save(folder / "transformer/diffusion_pytorch_model.safetensors", tensors)
    return str(folder)


def as_published_nf4(source, folder):
    """Every linear layer but the time embedder packed, no action weights, and a config that still claims them."""
    reference = reference_cosmos(source)
    state = {
        name: tensor for name, tensor in reference.transformer.state_dict().items() if not name.startswith("action")
    }
    plain = {name: tensor for name, tensor in state.items() if name.startswith(("time_embedder", "embed_tokens"))}
    stored, values = files.as_nf4({name: tensor for name, tensor in state.items() if name not in plain})
    reference.transformer.load_state_dict(values, strict=False)
    rewrite_transformer(source, folder, stored | plain)
    assert json.loads((folder / "transformer/config.json").read_text())["action_gen"]
    return reference


def run_reference_cosmos(pipeline, request, output_type="latent", **extra):
    arguments = call_arguments(request, **OWN_NAMES)
    arguments |= {"image": Image.open(request["image"])} if "image" in request else {}
    return pipeline(**arguments | extra, output_type=output_type)


def in_every_offload_mode(shoehorn, request):
    for offload in ("auto", "none", "phase", "stream", "disk"):
        streams = offload in ("stream", "disk")
        job = shoehorn.run(request, offload=offload, quantization="none", tight_phase="denoise" if streams else None)
        assert (job.phase("denoise")["blocks"]["streamed"] > 0) == streams
        yield job
