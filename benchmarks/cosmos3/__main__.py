"""Step times, whole jobs under their caps, and the time from process start to file.

python -m benchmarks.cosmos3 [steps start torch bf16] [--clips NAME ...] [--scratch DIR | --folder DIR] [--write-only]
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.cosmos3.cases import DRAFT, LARGE, MEDIUM, QUICK, SMALL, WORLD_MODEL
from benchmarks.measure import AS_ON_WINDOWS, call_in_own_process, one_of, recorded

PARTS = ("steps", "start", "torch", "bf16")
CASES = {case.label: case for case in (SMALL, MEDIUM, *QUICK, LARGE, DRAFT, *WORLD_MODEL)}
HERE = "benchmarks.cosmos3"


def time_from_start(contender: str, root: Path) -> None:
    """A new interpreter that imports its own contender only. The files are in the page cache for both."""
    code = (
        f"import pathlib, sys, {HERE}.cases as cases, {HERE}.{contender} as it; "
        "it.one_job(pathlib.Path(sys.argv[1]), cases.SMALL)"
    )
    with recorded(clip=SMALL.label, contender=contender, timed="process start to file"):
        subprocess.run([sys.executable, "-c", code, str(root)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, type=one_of(PARTS))
    parser.add_argument("--scratch", help="a folder with 55 GB free, or 20 without bf16")
    parser.add_argument("--clips", nargs="+", default=list(CASES), choices=list(CASES), help="for the steps")
    parser.add_argument("--folder", type=Path, help="keeps the weights and the home there, for later runs")
    parser.add_argument("--write-only", action="store_true", help="stops once the weights are written")
    arguments = parser.parse_args()
    cases = [CASES[name] for name in arguments.clips] if "steps" in arguments.parts else []
    weights = {case.weights for case in cases} | {
        "bf16" if part == "bf16" else "nf4" for part in arguments.parts if part != "steps"
    }
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        root = (arguments.folder or Path(name)).absolute()
        if missing := sorted(name for name in weights if not (root / name).exists()):
            call_in_own_process(f"{HERE}.folder:write_folders", root, missing)
        if arguments.write_only:
            return
        if cases:
            for contender in ("shoehorn", "reference"):
                call_in_own_process(f"{HERE}.{contender}:time_cases", root, cases)
        if "start" in arguments.parts:  # After "steps", so that kernels and bytecode are compiled.
            for contender in ("shoehorn", "reference"):
                time_from_start(contender, root)
        if "torch" in arguments.parts:
            call_in_own_process(f"{HERE}.shoehorn:time_cases", root, (SMALL, MEDIUM), environment=AS_ON_WINDOWS)
        if "bf16" in arguments.parts:
            call_in_own_process(f"{HERE}.shoehorn:time_cases", root, (replace(LARGE, steps=2),), "bf16")


if __name__ == "__main__":
    main()
