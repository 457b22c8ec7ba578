"""What `app.py run` does, with a double of the guardrail. With no request, it only calibrates and autotunes."""

import argparse
import json
import time
from contextlib import nullcontext
from pathlib import Path

from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import prepare, read_request
from backends.store.home import Home
from benchmarks.whole_job.profile import Profile
from tests.support.guardrail import GuardrailDouble


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    parser.add_argument("request", type=Path, nargs="?")
    parser.add_argument("--offload", default="auto")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    home = Home(arguments.home)
    options = MemoryOptions(offload=arguments.offload, budget_gib=7)
    profile = Profile()
    with profile.of_host() if arguments.profile else nullcontext():
        if request := arguments.request and read_request(arguments.request, {}):
            prepare(request, options, home, GuardrailDouble)
        from backends.jobs.runner import Runner  # Imports torch.

        runner = Runner(home, guardrail=GuardrailDouble)
        if request:
            with profile.of_card() if arguments.profile else nullcontext():
                runner.run(request, options, home.outputs, profile, save_latents=True)
            return
        for work, speed in (("calibration", "exact"), ("trial", "fastest")):
            start = time.perf_counter()
            low_precision = runner.machine(options, speed, profile).low_precision
            print(json.dumps({work: round(time.perf_counter() - start, 1)}))
        print(low_precision)


if __name__ == "__main__":
    main()
