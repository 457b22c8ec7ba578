"""Step times, whole jobs under their caps, and the time from process start to file.

python -m benchmarks.cosmos3 [steps start torch bf16] [--clips SIZE ...] [--scratch DIR]
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.cosmos3.cases import LARGE, MEDIUM, QUICK, SMALL
from benchmarks.measure import AS_ON_WINDOWS, call_in_own_process, one_of, recorded

PARTS = ("steps", "start", "torch", "bf16")
CASES = {case.label: case for case in (SMALL, MEDIUM, *QUICK, LARGE)}
HERE = "benchmarks.cosmos3"


def time_from_start(contender: str, folder: Path) -> None:
    """A new interpreter that imports its own contender only. The files are in the page cache for both."""
    code = (
        f"import pathlib, sys, {HERE}.cases as cases, {HERE}.{contender} as it; "
        "it.one_job(pathlib.Path(sys.argv[1]), cases.SMALL)"
    )
    with recorded(clip=SMALL.label, contender=contender, timed="process start to file"):
        subprocess.run([sys.executable, "-c", code, str(folder)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, type=one_of(PARTS))
    parser.add_argument("--scratch", help="a folder with 45 GB free")
    parser.add_argument("--clips", nargs="+", default=list(CASES), choices=list(CASES), help="for the steps")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        nf4, bf16 = Path(name) / "nf4", Path(name) / "bf16"
        call_in_own_process(
            f"{HERE}.folder:write_folders", {nf4: True} | ({bf16: False} if "bf16" in arguments.parts else {})
        )
        if "steps" in arguments.parts:
            for contender in ("shoehorn", "reference"):
                call_in_own_process(f"{HERE}.{contender}:time_cases", nf4, [CASES[name] for name in arguments.clips])
        if "start" in arguments.parts:  # After "steps", so that kernels and bytecode are compiled.
            for contender in ("shoehorn", "reference"):
                time_from_start(contender, nf4)
        if "torch" in arguments.parts:
            call_in_own_process(f"{HERE}.shoehorn:time_cases", nf4, (SMALL, MEDIUM), environment=AS_ON_WINDOWS)
        if "bf16" in arguments.parts:
            call_in_own_process(f"{HERE}.shoehorn:time_cases", bf16, (replace(LARGE, steps=2),))


if __name__ == "__main__":
    main()
