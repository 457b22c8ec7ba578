"""Whole jobs under 7 GiB, from a new interpreter to the files, cold and warm. Linux only.

python -m benchmarks.whole_job FOLDER [--homes DIR] [--jobs JOB ...] [--speeds SPEED ...] [--starts cold warm]
    [--offload MODE] [--plain] [--profile]

FOLDER needs 100 GB. The weights written there, and the card's calibration and autotuning, serve later runs too.
"""

import argparse
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

from benchmarks.measure import recorded
from benchmarks.predictions.cases import WHOLE_JOBS
from benchmarks.predictions.files import forget_results, request_fields, write_weights
from benchmarks.whole_job.homes import started, tuned_home, wait_for


def figures(out: Path) -> dict[str, Any]:
    """A result's times and peaks, beside its plan's."""
    result = json.loads((out / "result.json").read_text())
    planned = {phase["name"]: phase["peak_vram_gib"] for phase in result["plan"]["phases"]}
    return {
        "offload": result["plan"]["offload"],
        "seconds": round(sum(result["seconds"].values()), 2),
        "planned_seconds": result["plan"]["seconds"],
        "phases": result["seconds"],
        "torch_gib": result["peak_vram_gib"],
        "gib_and_planned": {name: (peak, planned[name]) for name, peak in result["phase_peak_vram_gib"].items()},
        "lossy": result["lossy"],
        "warnings": result["warnings"],
        "latents_crc": zlib.crc32((out / "latents.safetensors").read_bytes()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--homes", type=Path, help="for caches and outputs, if FOLDER is in RAM")
    parser.add_argument("--jobs", nargs="*", default=list(WHOLE_JOBS), choices=WHOLE_JOBS)
    parser.add_argument("--speeds", nargs="+", default=["exact", "fastest"])
    parser.add_argument("--starts", nargs="+", default=["cold", "warm"], choices=["cold", "warm"])
    parser.add_argument("--offload", default="auto")
    parser.add_argument("--plain", action="store_true", help="no Triton and no expandable segments, as on Windows")
    parser.add_argument("--profile", action="store_true", help="where each phase's time goes, on the card and the host")
    arguments = parser.parse_args()
    root = arguments.folder.absolute()
    flags = ["--offload", arguments.offload, *(["--profile"] if arguments.profile else [])]
    write_weights(root, {WHOLE_JOBS[name].model for name in arguments.jobs})
    tuned = tuned_home(arguments.homes or root, arguments.plain)
    for name in arguments.jobs:
        home = tuned.with_name(name)
        fields = request_fields(WHOLE_JOBS[name], root, 1) | {"seed": 1}
        for speed in arguments.speeds:
            (request := root / f"{name}.json").write_text(json.dumps(fields | {"speed": speed}))
            for start in arguments.starts:
                if start == "cold":  # A model's first job: only the autotuner's kernels have been compiled.
                    shutil.rmtree(home, ignore_errors=True)
                shutil.copytree(tuned, home, dirs_exist_ok=True)
                forget_results(home / "cache")
                with recorded(job=name, speed=speed, start=start) as row:
                    wait_for(started(home, str(request), *flags, is_plain=arguments.plain), row)
                    row |= figures(home / "outputs")


if __name__ == "__main__":
    main()
