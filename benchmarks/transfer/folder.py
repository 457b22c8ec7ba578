"""Full-size folders of random weights for the model and its controlnets, and footage to give them."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from backends.adapters.components.wan_vae import VAE_21
from backends.adapters.transfer import nvidia_files
from backends.adapters.transfer.components import BRANCH_OF
from backends.adapters.transfer.config import ControlConfig, TextConfig, TransformerConfig
from backends.adapters.video.clip import Clip
from backends.media.video import write_frames
from benchmarks.weights import random_weight, write_safetensors

WEIGHTS = "diffusion_pytorch_model.safetensors"


def _write(folder: Path, config: dict[str, Any], shapes: dict[str, Any], seed: int = 0) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / WEIGHTS, shapes, str, seed)


def write_folders(root: Path) -> None:
    general = root / "general"
    main = TransformerConfig()
    control = ControlConfig()
    text = TextConfig()
    implied = {"encoder_hidden_states_channels": main.text_embed_dim, "img_context_dim_out": main.hidden_size}
    _write(general / "transformer", main.model_dump(by_alias=True) | implied, main.shapes())
    _write(general / "text_encoder", text.model_dump(), text.shapes())
    _write(general / "vae", {}, VAE_21.encoder_shapes() | VAE_21.decoder_shapes())
    for seed, branch in enumerate(BRANCH_OF.values(), 1):
        config = control.model_dump(by_alias=True) | implied | {"model_channels": control.hidden_size}
        _write(root / "controlnet/general" / branch, config, control.shapes(), seed)
    tokenizer = Tokenizer(models.WordLevel({"<|endoftext|>": 0, "?": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (general / "tokenizer").mkdir(exist_ok=True)
    tokenizer.save(str(general / "tokenizer/tokenizer.json"))
    (general / "tokenizer/chat_template.jinja").write_text("{{ messages[-1].content[0].text }}")


def write_distilled(root: Path) -> None:
    main, control = nvidia_files.open_nets(None, TransformerConfig(), is_distilled=True)
    state = {
        f"net.{nvidia_files.stored_name(name, net is control)}": random_weight(name, weight.shape).cpu()
        for net in (main, control)
        for name, weight in net.weights.items()
    }
    (root / nvidia_files.DISTILLED_FOLDER).mkdir(parents=True)
    torch.save(state, root / nvidia_files.DISTILLED_FOLDER / nvidia_files.DISTILLED_NAME)


def write_footage(root: Path, clip: Clip) -> str:
    """Coloured squares that slide past, as a folder of frames."""
    cells = np.random.default_rng(0).integers(
        0, 256, (clip.height // 32 + 1, (clip.width + clip.frames) // 32 + 1, 3), np.uint8
    )
    strip = cells.repeat(32, axis=0).repeat(32, axis=1)
    name = f"{clip.width}x{clip.height}x{clip.frames}"
    frames = (strip[: clip.height, index : index + clip.width] for index in range(clip.frames))
    return str(root / name if (root / name).exists() else write_frames(frames, root, "png", 0, name=name))
