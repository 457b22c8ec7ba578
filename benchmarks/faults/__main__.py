"""python -m benchmarks.faults [kills shortages leaks saving history] [--jobs N] [--device cuda:0]    (Linux only)"""

import argparse
import importlib
import json
import tempfile
import time
from pathlib import Path

from benchmarks.faults.cases import Cases

PARTS = ("kills", "shortages", "leaks", "saving", "history")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--jobs", type=int, default=200, help="for leaks")
    parser.add_argument("--device", default="cpu", help="for leaks")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        cases = Cases(Path(name))
        for part in arguments.parts:
            start, more = time.perf_counter(), (arguments.jobs, arguments.device) if part == "leaks" else ()
            row = importlib.import_module(f"benchmarks.faults.{part}").measure(Path(name), cases, *more)
            print(json.dumps({"part": part, **row, "wall": round(time.perf_counter() - start, 1)}), flush=True)


if __name__ == "__main__":
    main()
