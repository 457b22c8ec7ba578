"""One pass through diffusers' controlnet and transformer, both resident."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import CosmosControlNetModel, CosmosTransformer3DModel

from backends.adapters.video.clip import Clip
from benchmarks.measure import recorded, relative_error, seconds_of
from benchmarks.transfer.cases import ACCURACY, FULL, REPEATS, TIME, pass_inputs
from benchmarks.weights import DEVICE
from tests.support.transfer import stand_in_for_torchvision


def _pass(transformer: Any, controlnet: Any, clip: Clip) -> Any:
    latents, control, prompt = (tensor[None].to(DEVICE, transformer.dtype) for tensor in pass_inputs(clip))
    style = latents.new_zeros(1, transformer.config.img_context_num_tokens, transformer.config.img_context_dim_in)
    shared = {
        "timestep": torch.full((1, 1, latents.shape[2], 1, 1), TIME, device=DEVICE),
        "encoder_hidden_states": (prompt, style),
    }
    shared |= {
        "condition_mask": torch.zeros_like(latents[:, :1]),
        "padding_mask": latents.new_zeros(1, 1, clip.height, clip.width),
    }
    return lambda: transformer(
        latents, block_controlnet_hidden_states=controlnet(control, latents, **shared)[0], **shared
    )[0][0]


@torch.no_grad()
def passes(root: Path, with_errors: bool = True) -> None:
    stand_in_for_torchvision()
    transformer = CosmosTransformer3DModel.from_pretrained(root / "general/transformer", dtype=torch.bfloat16).to(
        DEVICE
    )
    controlnet = CosmosControlNetModel.from_pretrained(root / "controlnet/general/edge", dtype=torch.bfloat16).to(
        DEVICE
    )
    one_pass = partial(_pass, transformer, controlnet)
    with recorded(timed="one pass", frames=FULL.frames, contender="stock, resident") as row:
        forward = one_pass(FULL)
        forward()
        row["seconds"] = seconds_of(forward, REPEATS)
    if not with_errors:
        return
    with recorded(measured="error against stock in float32") as row:
        found = {"stock": one_pass(ACCURACY)().cpu()}
        found |= {path.stem: torch.from_numpy(np.load(path)) for path in root.glob("velocity-*.npy")}
        transformer.float(), controlnet.float()
        exact = one_pass(ACCURACY)().cpu()
        row |= {name: relative_error(velocity, exact) for name, velocity in found.items()}
