"""Six A14B `lightning` shots from a picture to 30 s of 1080p at 32 fps under 7 GiB. Linux only.

python -m benchmarks.whole_job.film FOLDER [--home DIR] [--jobs shot finished-shot film killed] [--offload MODE]
    [--write-only] [--tiny]

FOLDER needs 65 GB. RAM is sampled from outside, step by step, so the film's first shot gives that of one shot; `shot`
and `finished-shot` run one as a job of its own. Runs with a `--home` each can share FOLDER at the same time.
`killed` is the film again with a SIGKILL in each step, and must give `film`'s frames.
`--tiny` runs the starter instead, on any device.
"""

import argparse
import json
import shutil
import subprocess
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from PIL import Image

from backends.adapters.wan.variants import VARIANTS
from backends.jobs.output_folder import HIDDEN_FOLDER
from backends.units import gib
from benchmarks import weights
from benchmarks.finishing.weights import random_networks
from benchmarks.measure import recorded
from benchmarks.predictions.cases import A14B, WHOLE_JOBS
from benchmarks.predictions.files import request_fields, write_weights
from benchmarks.whole_job.homes import process_bytes, started

MODEL = "wan22-i2v-a14b"
JOBS = ("shot", "finished-shot", "film", "killed")
SHOTS = 6
FINISHING = ("upscale", "interpolate", "loop", "export")


def full_size_request(root: Path) -> dict[str, Any]:
    """Writes the weights, unless an earlier run has."""
    experts = {"transformer": "i2v-high.gguf", "transformer_2": "i2v-low.gguf"}
    is_written = (root / f"{MODEL}.written").exists()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        writing = [
            pool.submit(weights.write_transformer, root / name, VARIANTS[MODEL], seed)
            for seed, name in enumerate(() if is_written else experts.values())
        ]
        write_weights(root, [A14B])
        for each in writing:
            each.result()
    (root / f"{MODEL}.written").touch()
    shared = request_fields(WHOLE_JOBS["a14b"], root, 1)
    return shared | {"model": MODEL, "files": shared["files"] | experts}


def requests(root: Path, home: Path, is_tiny: bool) -> dict[str, dict[str, Any]]:
    """By job."""
    Image.effect_mandelbrot((832, 480), (-2, -1, 1, 1), 50).save(home / "picture.png")
    shot = {"model": "starter", "width": 64, "height": 32, "frames": 9} if is_tiny else full_size_request(root)
    shot |= {"recipe": "lightning", "prompt": "A red fox runs.", "seed": 1, "format": "png"}
    shot["image"] = str(home / "picture.png")
    finish = {"fps": 32, "height": 72 if is_tiny else 1080, **random_networks(home / "finishing", is_tiny)}
    shots = [
        {"prompt": f"A red fox runs through deep snow. Shot {number}."} for number in range(2 if is_tiny else SHOTS)
    ]
    film = shot | {"finish": finish, "shots": shots}
    return {"shot": shot, "finished-shot": shot | {"finish": finish}, "film": film, "killed": film}


def ram_of_steps(home: Path, process: subprocess.Popen[bytes]) -> list[float]:
    """Waits for the job, and returns each step's peak in GiB."""
    hidden = home / "outputs" / HIDDEN_FOLDER
    peaks: dict[int, int] = {}
    step = 0
    while process.poll() is None:
        with suppress(OSError):  # The job removes the folder as it ends.
            step = max(step, len(list(hidden.glob("*/step-*"))) - 1)
        peaks[step] = max(peaks.get(step, 0), process_bytes(process.pid))
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"status {process.returncode}")
    return [gib(peak) for peak in peaks.values()]


def begun_steps(hidden: Path) -> set[str]:
    """Those that have stored a frame."""
    try:
        begun = {path.parts[-3][:6] for path in hidden.glob("*/step-*/clip/00001.png")}
        return begun | {"last" for _ in hidden.glob("*/*/.frames/00001.png")}
    except FileNotFoundError:  # The job removes the folder as it ends.
        return set()


def kill_in_each_step(home: Path, request: Path, offload: str) -> list[str]:
    """Each time, as soon as a step that has not been hit has stored a frame. Returns the steps that were."""
    hidden = home / "outputs" / HIDDEN_FOLDER
    hit: list[str] = []
    finished: dict[Path, int] = {}
    while True:
        process = started(home, str(request), "--offload", offload)
        while process.poll() is None:
            if new := begun_steps(hidden) - set(hit):
                process.kill()
                hit += sorted(new)
                break
            time.sleep(0.02)
        if process.wait() == 0:
            return hit
        if not new:
            raise RuntimeError(f"status {process.returncode}")
        for record in hidden.glob("*/step-*/clip/step.json"):
            if finished.setdefault(record, record.stat().st_mtime_ns) != record.stat().st_mtime_ns:
                raise RuntimeError(f"{record.parts[-3]} was made twice")


def figures(out: Path) -> dict[str, Any]:
    """From the job's result and its frames."""
    result = json.loads((out / "result.json").read_text())
    planned = {phase["name"]: phase["peak_vram_gib"] for phase in result["plan"]["phases"]}
    peaks = result["phase_peak_vram_gib"]
    seconds = result["seconds"]
    frames = sorted((out / result["outputs"][0]).iterdir())
    with Image.open(frames[-1]) as last:
        made = f"{last.width}x{last.height}x{len(frames)}"
    return {
        "made": made,
        "offload": result["plan"]["offload"],
        "seconds": round(sum(seconds.values()), 1),
        "planned_seconds": result["plan"]["seconds"],
        "finishing_share": round(sum(seconds.get(name, 0) for name in FINISHING) / sum(seconds.values()), 3),
        "phases": seconds,
        "torch_gib": result["peak_vram_gib"],
        "gib_and_planned": {name: (peak, planned[name]) for name, peak in peaks.items()},
        "above_plan": [name for name, peak in peaks.items() if peak > planned[name]],
        "ram_gib_and_planned": (result["peak_ram_gib"], result["plan"]["peak_ram_gib"]),
        "frames_crc": zlib.crc32(b"".join(zlib.crc32(path.read_bytes()).to_bytes(4) for path in frames)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", default=["film"], choices=JOBS)
    parser.add_argument("--offload", default="auto")
    parser.add_argument("--home", type=Path, help="where to make the folder for caches and outputs")
    parser.add_argument("--write-only", action="store_true", help="write the weights, and stop")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    root = arguments.folder.absolute()
    home = (arguments.home or root).absolute() / "film-home"
    root.mkdir(parents=True, exist_ok=True)
    home.mkdir(parents=True, exist_ok=True)
    asked = requests(root, home, arguments.tiny)
    rows: dict[str, dict[str, Any]] = {}
    for job in () if arguments.write_only else arguments.jobs:
        request = root / f"{job}.json"
        request.write_text(json.dumps(asked[job]))
        for made in ("outputs", "cache/prompts", "cache/shots"):
            shutil.rmtree(home / made, ignore_errors=True)
        with recorded(job=job) as row:
            if job == "killed":
                row["killed_in"] = kill_in_each_step(home, request, arguments.offload)
                row["frames_crc"] = figures(home / "outputs")["frames_crc"]
                row["same_as_film"] = row["frames_crc"] == rows["film"]["frames_crc"] if "film" in rows else None
            else:
                ram = ram_of_steps(home, started(home, str(request), "--offload", arguments.offload))
                row |= {"ram_gib_of_steps": ram, "ram_over_first_shot": round(max(ram) / ram[0], 3)}
                row |= figures(home / "outputs")
                rows[job] = row


if __name__ == "__main__":
    main()
