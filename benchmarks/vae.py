"""The VAE's decode under several caps, beside diffusers' whole decode, and its encode of an image.

python -m benchmarks.vae [--scratch DIR] [--clips WIDTHxHEIGHTxFRAMES ...] [--no-plain]
"""

import argparse
import itertools
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backends.adapters.components.wan_vae import open_vae
from backends.adapters.video.clip import Clip
from backends.adapters.wan.variants import VARIANTS, Variant
from backends.engine.devices.device import open_device
from backends.engine.planning.machine import this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.planner import make_plan
from backends.engine.runtime import Engine
from backends.engine.vae import codec
from backends.engine.vae.estimates import decode_estimate, encode_estimate
from backends.units import gib
from benchmarks.measure import AS_ON_WINDOWS, Silent, in_own_process, one_of, recorded, relative_error, seconds_of
from benchmarks.weights import DEVICE, random_weight, write_vae

CLIPS = (
    (VARIANTS["wan22-i2v-a14b"], Clip(832, 480, 81)),
    (VARIANTS["wan22-i2v-a14b"], Clip(1280, 720, 81)),
    (VARIANTS["wan22-ti2v-5b"], Clip(1280, 704, 121)),
)
CAPS_GIB = (6, 4.5, 3)
Clips = Sequence[tuple[Variant, Clip]]
SHORT_FRAMES = 9
"""Enough to fill every layer's history, so a clip this long has the memory and the seams of any."""


def _label(clip: Clip) -> str:
    return f"{clip.width}x{clip.height}x{clip.frames}"


def _latents(variant: Variant, clip: Clip) -> torch.Tensor:
    return torch.randn(clip.latent_shape(variant.vae), generator=torch.Generator().manual_seed(0))


def _run(engine: Engine, folder: Path, variant: Variant, clip: Clip, name: str, budget: float, row: Any) -> Any:
    """Times the phase as a job runs it, loading and the copy of each frame to the host included."""
    vae = open_vae(folder / f"{variant.name}.safetensors", None, variant.name, variant.vae_name, needs_encoder=True)
    machine = this_machine(engine.device.card(), MemoryOptions(budget_gib=budget, dtype="bfloat16"))
    demand = {"decode": decode_estimate, "encode": encode_estimate}[name]
    plan = make_plan(
        lambda _: [demand(vae.config, vae.weights, clip.frames, clip.height, clip.width, "BF16")],
        machine,
        "stream",
        "none",
    )
    latents = _latents(variant, clip)
    blank = torch.zeros(clip.height, clip.width, 3)
    pictures = [torch.rand_like(blank), *[blank] * (clip.frames - 1)]
    kept = []
    with engine.run(plan, Silent()) as run, run.phase(name) as phase:
        if name == "encode":
            codec.encode(phase, vae.config, vae.weights, pictures, len(pictures))
        else:
            frames = codec.decode(phase, vae.config, vae.weights, latents)
            if clip.frames == SHORT_FRAMES:
                kept = [frame.cpu() for frame in frames]
            else:
                deque(codec.to_pixels(frames, phase.device), maxlen=0)
    row |= {"seconds": round(run.seconds[name], 3), "torch_gib": gib(run.peak_vram_bytes[name])}
    row |= {"planned_gib": gib(plan.vram_bytes)} | dict(plan.phase(name).settings)
    row["planned_seconds"] = round(plan.seconds, 2)
    return kept


def shoehorn(folder: Path, clips: Clips) -> None:
    """Prints our rows for each clip and cap."""
    engine = Engine(open_device(), folder / "cache")
    contender = f"shoehorn, {engine.kernels.name}"
    for (variant, clip), budget in itertools.product(clips, CAPS_GIB):
        short = replace(clip, frames=SHORT_FRAMES)  # Also the warm-up.
        frames = torch.stack(_run(engine, folder, variant, short, "decode", budget, {}))
        np.save(folder / f"{_label(clip)} {engine.kernels.name} {budget}.npy", frames.float().numpy())
        with recorded(phase="decode", clip=_label(clip), contender=contender, budget=budget) as row:
            _run(engine, folder, variant, clip, "decode", budget, row)
    for variant, clip in clips:
        encoded = replace(clip, frames=clip.frames if variant.needs_image else 1)
        with recorded(phase="encode", clip=_label(encoded), contender=contender, budget=CAPS_GIB[0]) as row:
            _run(engine, folder, variant, encoded, "encode", CAPS_GIB[0], row)
    engine.close()


@torch.no_grad()
def reference(folder: Path, clips: Clips) -> None:
    """Prints diffusers' rows, with how far our frames are from its own."""
    from accelerate import init_empty_weights
    from diffusers import AutoencoderKLWan

    from training.folder import vae_config

    torch.backends.cudnn.allow_tf32 = False
    for variant, clip in clips:
        with init_empty_weights():
            model = AutoencoderKLWan(**vae_config(variant.vae))
        state = {name: random_weight(name, tuple(tensor.shape)) for name, tensor in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
        mean, std = (
            torch.tensor(values).view(-1, 1, 1, 1) for values in (variant.vae.latents_mean, variant.vae.latents_std)
        )
        short, whole = (
            (_latents(variant, each) * std + mean)[None].to(DEVICE)
            for each in (replace(clip, frames=SHORT_FRAMES), clip)
        )
        found = model.decode(short.bfloat16()).sample[0].permute(1, 2, 3, 0).cpu()
        with recorded(phase="decode", clip=_label(clip), contender="stock") as row:
            row["seconds"] = seconds_of(lambda: model.decode(whole.bfloat16()))  # noqa: B023
        with recorded(clip=_label(clip), contender="accuracy", reference="float32") as row:
            expected = model.float().decode(short).sample[0].permute(1, 2, 3, 0).cpu()
            row["stock"] = relative_error(found, expected)
            for ours in sorted(folder.glob(f"{_label(clip)} *.npy")):
                row[ours.stem.partition(" ")[2]] = relative_error(torch.from_numpy(np.load(ours)), expected)


def write_files(folder: Path, clips: Clips) -> None:
    for variant in {variant for variant, _ in clips}:
        write_vae(folder / f"{variant.name}.safetensors", variant)


def main() -> None:
    labels = [_label(clip) for _, clip in CLIPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="a folder with 4 GB free")
    parser.add_argument("--clips", nargs="+", type=one_of(labels), default=labels)
    parser.add_argument("--no-plain", action="store_true", help="leave out the run without Triton")
    arguments = parser.parse_args()
    clips = [(variant, clip) for variant, clip in CLIPS if _label(clip) in arguments.clips]
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        folder = Path(name)
        write_files(folder, clips)
        in_own_process(shoehorn, folder, clips)
        if not arguments.no_plain:
            in_own_process(shoehorn, folder, clips, environment=AS_ON_WINDOWS)
        in_own_process(reference, folder, clips)


if __name__ == "__main__":
    main()
