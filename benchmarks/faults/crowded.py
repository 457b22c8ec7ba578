"""In mid-job, a second process leaves the job 2 GiB less than its budget. For an NVIDIA card, on Linux.

python -m benchmarks.faults.crowded REQUEST.json [--budget 7] [--home DIR] [--compare]
"""

import argparse
import json
import select
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file

from backends.adapters.request import Request
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress
from backends.jobs.planning import read_request
from backends.jobs.runner import Runner
from backends.store.home import Home
from backends.units import GIB
from benchmarks.faults import other_program
from benchmarks.measure import Silent, relative_error
from tests.support.guardrail import GuardrailDouble

TAKEN_GIB = 2
LOOPS = ("denoise", "tokens")


class _Crowding(Silent):
    """What the job holds cannot be taken from it, so the other program gets the rest when the phase lets go."""

    def __init__(self, orders: IO[bytes], answers: IO[bytes], left_bytes: int) -> None:
        self._orders = orders
        self._answers = answers
        self._left_bytes = left_bytes
        self._phase = ""
        self.began_in = ""
        self.has_taken_all = False
        self.steps = 0

    def progress(self, progress: Progress) -> None:
        if not self.began_in and progress.phase.startswith(LOOPS) and progress.detail:
            self.began_in = progress.phase
            ours = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
            self._orders.write(b"%d\n" % (ours - self._left_bytes))
        elif self.began_in and not self.has_taken_all and progress.phase != self._phase:
            self.has_taken_all = bool(select.select([self._answers], [], [], 2)[0])
        self._phase = progress.phase

    def preview(self, picture: object) -> None:
        self.steps += 1


def run_crowded(runner: Runner, request: Request, budget_gib: float, compare: bool = False) -> dict[str, Any]:
    """With `compare`, the job is run again on the free card. The request then needs a seed."""
    options = MemoryOptions(budget_gib=budget_gib)
    command = [sys.executable, other_program.__file__]
    with tempfile.TemporaryDirectory() as name:
        crowded = Path(name, "crowded")
        alone = Path(name, "alone")
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as other:
            if not other.stdin or not other.stdout or other.stdout.readline() != b"ready\n":
                raise RuntimeError("The second process did not start.")
            listener = _Crowding(other.stdin, other.stdout, int((budget_gib - TAKEN_GIB) * GIB))
            try:
                result = runner.run(request, options, crowded, listener, save_latents=True)
            finally:
                other.kill()
        row = {"taken_from": listener.began_in, "all_taken": listener.has_taken_all, "steps_run": listener.steps}
        row |= {key: result[key] for key in ("status", "warnings", "lossy", "seconds", "phase_peak_vram_gib")}
        row |= {key: result["plan"][key] for key in ("offload", "quantization", "budget_gib")}
        if compare:
            row["seconds_alone"] = runner.run(request, options, alone, Silent(), save_latents=True)["seconds"]
            found, expected = (load_file(out / "latents.safetensors")["latents"] for out in (crowded, alone))
            row |= {"latents_equal": torch.equal(found, expected), "latents_error": relative_error(found, expected)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("request", type=Path)
    parser.add_argument("--budget", type=float, default=7)
    parser.add_argument("--home")
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    runner = Runner(Home.find(arguments.home), guardrail=GuardrailDouble)
    print(json.dumps(run_crowded(runner, read_request(arguments.request), arguments.budget, arguments.compare)))


if __name__ == "__main__":
    main()
