"""Finishing 832x480 at 16 fps to 1080p at 32 fps: each phase's time and memory beside its plan.

python -m benchmarks.finishing.speed [--scratch DIR] [--frames 81] [--format png] [--tiny]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from backends.adapters import parse_request
from backends.adapters.video.finishing.upscaler import RrdbNet
from backends.adapters.video.finishing.upscaler_config import read_upscaler
from backends.engine.planning.options import MemoryOptions
from backends.jobs.runner import Runner
from backends.media.video import write_frames
from backends.store.home import Home
from benchmarks.finishing.scenes import panning, texture
from benchmarks.finishing.weights import random_networks
from benchmarks.measure import AS_ON_WINDOWS, HAS_GPU, Silent, in_own_process, recorded, relative_error, seconds_of
from benchmarks.weights import DEVICE

KERNEL_CONFIGS = ((64, 4, 3), (128, 8, 3), (64, 4, 2))
SHORT_FRAMES = 9
"""Memory does not grow with length, so a clip this long has the peak of any."""


def one_frame(path: Path, size: tuple[int, int]) -> None:
    """The upscaler's forward pass on cuDNN, as spandrel would run it with its channels last, and on our kernel."""
    dtype = torch.float16 if HAS_GPU else torch.float32
    config = read_upscaler(path, "upscaler").config
    network = RrdbNet(config).requires_grad_(False)  # type: ignore[arg-type]
    network.load_state_dict(load_file(path))
    network.to(DEVICE, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    picture = torch.rand(1, size[1], size[0], 3, device=DEVICE, dtype=dtype).permute(0, 3, 1, 2)
    with recorded(upscaler="torch") as row:
        expected = network(picture, size[1])
        row["seconds"] = seconds_of(lambda: network(picture, size[1]), 3)
    for kernel_config in KERNEL_CONFIGS if HAS_GPU else ():
        with recorded(upscaler="triton", config=kernel_config) as row:
            from backends.engine.kernels.conv.fused import FusedConv

            network.fused = FusedConv(*kernel_config)
            row["error"] = relative_error(network(picture, size[1]), expected)
            row["seconds"] = seconds_of(lambda: network(picture, size[1]), 3)


def jobs(folder: Path, setting: str, requests: list[tuple[dict[str, Any], float]]) -> None:
    """Each request under its budget, in one process."""
    runner = Runner(Home(folder / "home"))
    for number, (request, budget) in enumerate(requests):
        with recorded(setting=setting, budget_gib=budget) as row:
            options = MemoryOptions(budget_gib=budget)
            result = runner.run(parse_request(request, folder), options, folder / f"{setting}-{number}", Silent())
            row |= {name: result.get(name) for name in ("finished", "upscaler_kernels", "held_at_cuts", "warnings")}
            row |= {"ram_gib": result["peak_ram_gib"], "planned_ram_gib": result["plan"]["peak_ram_gib"]}
            for phase in result["plan"]["phases"]:
                row[phase["name"]] = phase["settings"] | {
                    "seconds": result["seconds"][phase["name"]],
                    "planned_seconds": phase["seconds"],
                    "gib": result["phase_peak_vram_gib"][phase["name"]],
                    "planned_gib": phase["peak_vram_gib"],
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("--frames", type=int, default=81)
    parser.add_argument("--format", default="png")
    parser.add_argument("--tiny", action="store_true", help="small networks and frames, to try it on a CPU")
    arguments = parser.parse_args()
    size, height = ((48, 32), 72) if arguments.tiny else ((832, 480), 1080)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        folder = Path(scratch)
        networks = random_networks(folder, arguments.tiny)

        def request(frames: int) -> dict[str, Any]:
            clip = write_frames(panning(texture(size), frames), folder, "png", 16, name=f"clip-{frames}")
            finish = {"fps": 32, "height": height, **networks}
            return {"model": "finish", "video": str(clip), "fps": 16, "format": arguments.format, "finish": finish}

        short = request(SHORT_FRAMES)
        in_own_process(one_frame, Path(networks["upscaler"]), size)
        in_own_process(jobs, folder, "tuned", [(short, 1.2), (request(arguments.frames), 7)])
        in_own_process(jobs, folder, "plain", [(short, 1.2), (short, 7)], environment=AS_ON_WINDOWS)


if __name__ == "__main__":
    main()
