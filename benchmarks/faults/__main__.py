"""python -m benchmarks.faults [kills shortages leaks saving history] [--jobs N] [--device cuda:0] [--tiny]

For Linux.
"""

import argparse
import importlib
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.faults.cases import TINY, Cases, Counts

PARTS = ("kills", "shortages", "leaks", "saving", "history")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS)
    parser.add_argument("--jobs", type=int, help="for leaks")
    parser.add_argument("--device", default="cpu", help="for leaks")
    parser.add_argument("--tiny", action="store_true", help="one model and the smallest counts, to see that it runs")
    arguments = parser.parse_args()
    counts = TINY if arguments.tiny else Counts()
    counts = replace(counts, jobs=arguments.jobs or counts.jobs)
    with tempfile.TemporaryDirectory() as name:
        cases = Cases(Path(name), counts)
        for part in arguments.parts:
            start = time.perf_counter()
            more = (arguments.device,) if part == "leaks" else ()
            row = importlib.import_module(f"benchmarks.faults.{part}").measure(Path(name), cases, *more)
            print(json.dumps({"part": part, **row, "wall": round(time.perf_counter() - start, 1)}), flush=True)


if __name__ == "__main__":
    main()
