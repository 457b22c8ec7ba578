"""Each family's published layout, at a tiny size."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from backends.adapters.components.wan_vae import VAE_21, VAE_22
from backends.adapters.cosmos3 import config as cosmos
from backends.adapters.transfer import config as transfer
from backends.adapters.transfer.components import BRANCH_OF
from backends.adapters.wan.config import TextConfig
from backends.adapters.wan.variants import Variant
from backends.adapters.yue2 import config as yue2
from backends.engine.sampling.schedule import UNIPC
from backends.engine.vae.config import VaeConfig
from backends.jobs.demo.parts import VOCABULARY, write_byte_tokenizer, write_config, write_network, write_tiktoken

TRANSFER_MODEL = "general"
YUE2_MODEL = "YuE2-3B"
YUE2_VAE = "YuE2-Vae"
HIDDEN_SIZE = 64
HEAD_DIM = 32
LAYERS = 4
QWEN: dict[str, Any] = {
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 2 * HIDDEN_SIZE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
}


def write_wan(folder: Path, variant: Variant) -> None:
    """A diffusers folder with each of the variant's experts."""
    _write_video_parts(folder, variant.vae, "tokenizer")
    text = TextConfig(HIDDEN_SIZE, 2 * HIDDEN_SIZE, layers=2, heads=2, head_dim=HEAD_DIM, vocabulary=VOCABULARY)
    write_network(folder / "text_encoder", text.shapes(), {})
    config = replace(
        variant.transformer, hidden_size=HIDDEN_SIZE, ffn_dim=2 * HIDDEN_SIZE, layers=LAYERS, text_dim=HIDDEN_SIZE
    )
    for expert in variant.experts:
        write_network(folder / expert, config.shapes(), {"attention_head_dim": HEAD_DIM})


def write_cosmos(folder: Path, model: str) -> None:
    """With action heads, and for Nano with sound."""
    _write_video_parts(folder, VAE_22, "text_tokenizer")
    sizes = QWEN | {"vocab_size": VOCABULARY, "rope_axes_dim": (6, 5, 5)}
    config = cosmos.PUBLISHED[model].model_copy(update=sizes)
    write_network(folder / "transformer", config.shapes(config.sound_gen) | config.action_shapes(), config.model_dump())
    if config.sound_gen:
        sound = cosmos.SoundConfig(dec_dim=2)
        write_network(folder / "sound_tokenizer", sound.decoder().shapes(), sound.model_dump())


def write_transfer(root: Path) -> None:
    """The model, and every controlnet beside it."""
    folder = root / TRANSFER_MODEL
    _write_video_parts(folder, VAE_21, "tokenizer")
    text = transfer.TextConfig(**QWEN, vocab_size=VOCABULARY)
    write_network(folder / "text_encoder", text.shapes(), text.model_dump())
    sizes: dict[str, Any] = {"num_attention_heads": 2, "attention_head_dim": HEAD_DIM, "adaln_lora_dim": 8}
    sizes |= {"text_embed_dim": HIDDEN_SIZE, "crossattn_proj_in_channels": HIDDEN_SIZE * LAYERS}
    main = transfer.TransformerConfig(**sizes, num_layers=LAYERS, controlnet_block_every_n=2)
    write_network(folder / "transformer", main.shapes(), main.model_dump(by_alias=True))
    control = transfer.ControlConfig(**sizes, n_controlnet_blocks=LAYERS // 2)
    for branch in BRANCH_OF.values():
        write_network(root / "controlnet/general" / branch, control.shapes(), control.model_dump(by_alias=True))


def write_yue2(root: Path) -> None:
    """The model, and its VAE beside it."""
    model = yue2.TransformerConfig(**QWEN)
    write_network(root / YUE2_MODEL, model.shapes(), model.model_dump())
    write_tiktoken(root / YUE2_MODEL / "qwen.tiktoken")
    vae = yue2.OobleckConfig.model_validate({"decoder_config": {"channels": 2, "c_mults": [1, 1, 2, 2, 4, 4]}})
    shapes = {yue2.stored_vae_name(name): shape for name, shape in vae.decoder().shapes().items()}
    write_network(root / YUE2_VAE, shapes, vae.model_dump())


def _write_video_parts(folder: Path, published: VaeConfig, tokenizer: str) -> None:
    vae = replace(published, encoder_width=8, decoder_width=8)
    write_network(folder / "vae", vae.encoder_shapes() | vae.decoder_shapes(), {})
    write_byte_tokenizer(folder / tokenizer)
    write_config(folder / "model_index.json", {})
    scheduler = {"_class_name": UNIPC, "prediction_type": "flow_prediction", "use_flow_sigmas": True}
    write_config(folder / "scheduler/scheduler_config.json", scheduler)
