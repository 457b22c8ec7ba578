"""A tiny Cosmos Transfer 2.5 checkpoint saved by diffusers, with a folder for each branch, and footage to give it."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import Cosmos2_5_TransferPipeline, CosmosControlNetModel, CosmosTransformer3DModel
from diffusers.models.controlnets import controlnet_cosmos
from diffusers.models.transformers import transformer_cosmos
from PIL import Image
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

from tests.support.checkpoints import scramble, tiny_vae
from tests.support.cosmos import byte_tokenizer, karras_scheduler
from tests.support.jobs import T2V

TRANSFER = "cosmos-transfer25"
BRANCHES = {"edge": "edge", "vis": "blur", "depth": "depth", "seg": "seg"}
SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "adaln_lora_dim": 8, "text_embed_dim": 24}
SIZES |= {"crossattn_proj_in_channels": 96, "encoder_hidden_states_channels": 24, "use_crossattn_projection": True}
SIZES |= {
    "img_context_dim_in": 16,
    "img_context_dim_out": 32,
    "rope_scale": (1.0, 3.0, 3.0),
    "extra_pos_embed_type": None,
}


class Permissive:
    def to(self, device): ...

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def stand_in_for_torchvision():
    """The stock models import it for one resize of an all-zero mask, and it has no build for every torch."""
    resize = SimpleNamespace(resize=lambda mask, size, interpolation: F.interpolate(mask, size))
    for module in (transformer_cosmos, controlnet_cosmos):
        if not hasattr(module, "transforms"):
            module.transforms = SimpleNamespace(functional=resize, InterpolationMode=SimpleNamespace(NEAREST=None))


def build_transfer(root):
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    text |= {"num_key_value_heads": 1, "vocab_size": 272, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_parameters": {"mrope_section": [2, 3, 3], "rope_theta": 1e6, "rope_type": "default"}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    encoder = Qwen2_5_VLForConditionalGeneration(Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    transformer = CosmosTransformer3DModel(
        17, num_layers=4, controlnet_block_every_n=2, img_context_num_tokens=4, **SIZES
    )
    for seed, branch in enumerate(BRANCHES.values()):
        net = CosmosControlNetModel(n_controlnet_blocks=2, model_channels=32, **SIZES)
        scramble(net, 10 + seed).save_pretrained(root / "controlnet/general" / branch)
    parts = scramble(encoder, 7), byte_tokenizer(), scramble(transformer, 8), tiny_vae(T2V), karras_scheduler(0.01)
    pipeline = Cosmos2_5_TransferPipeline(*parts, None, Permissive())
    pipeline.register_modules(safety_checker=None)
    pipeline.save_pretrained(root / "general", max_shard_size="200KB")
    return root / "general"


def reference_controlnet(folder, name):
    return CosmosControlNetModel.from_pretrained(folder.parent / "controlnet/general" / BRANCHES[name])


def reference_transfer(folder, control="edge"):
    stand_in_for_torchvision()
    parts = {"controlnet": reference_controlnet(folder, control), "safety_checker": Permissive()}
    pipeline = Cosmos2_5_TransferPipeline.from_pretrained(folder, **parts, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def moving_blocks(count, size=(48, 32), seed=0):
    """Coloured squares that slide one pixel a frame."""
    width, height = size
    cells = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, (width + count) // 8 + 1, 3), np.uint8)
    strip = cells.repeat(8, axis=0).repeat(8, axis=1)
    return np.stack([strip[:height, index : index + width] for index in range(count)])


def save_frames(folder, frames):
    """With unpadded numbers, which sort wrongly as text."""
    folder.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"Frame{index + 1}.png")
    return str(folder)


def transfer_request(folder, video, **fields):
    request = {"model": TRANSFER, "checkpoint": str(folder), "video": str(video), "prompt": "a red car", "seed": 5}
    request |= {"width": 48, "height": 32, "chunk_frames": 9, "steps": 2, "format": "png"}
    return {name: value for name, value in (request | fields).items() if value is not None}
