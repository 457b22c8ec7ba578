"""One transformer pass: Shoehorn under a cap, beside stock diffusers and mmgp.

python -m benchmarks.passes [5b a14b-q4 a14b] [--scratch DIR] [--skip CONTENDER ...] [--speeds SPEED ...]
    [--first-clip] [--profile]
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backends.adapters import parse_request
from backends.adapters.video.clip import Clip
from backends.adapters.wan.transformer import Conditions, load_transformer
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import plan_task, prepare
from backends.jobs.runner import Runner
from backends.store.home import Home
from backends.units import gib
from benchmarks.cases import ACCURACY_CLIP, SUITES, TIMESTEP, Suite
from benchmarks.measure import (
    AS_ON_WINDOWS,
    Silent,
    call_in_own_process,
    in_own_process,
    print_profile,
    recorded,
    seconds_of,
)
from benchmarks.weights import write_transformer

CAP_GIB = 7
SPEEDS = ("exact", "fast", "fastest")


@contextmanager
def loaded(
    runner: Runner, suite: Suite, path: Path, clip: Clip, speed: str, options: MemoryOptions, row: dict[str, Any]
) -> Iterator[Callable[[], torch.Tensor]]:
    """The product's own way from a request to a loaded transformer, which gives one pass per call."""
    fields = {"model": suite.model, "prompt": "-", "guidance": 1, "format": "png", "files": {"transformer": str(path)}}
    task: Any = prepare(parse_request(fields | vars(clip) | {"speed": speed}, path.parent), options, Home(path.parent))
    plan = plan_task(task, options, runner.machine(options, speed)).plan
    name, expert = task.phase_of("transformer"), task.components.experts["transformer"]
    planned = plan.phase(name)
    row |= {"planned_gib": gib(planned.vram_bytes), "resident": planned.placement.resident}
    row |= {"offload": plan.offload, "chunk": planned.settings["chunk_tokens"], "lossy": plan.lossy}
    latents, prompt = suite.inputs(clip)
    conditions = Conditions(latents.shape[1:], [TIMESTEP], [prompt])
    with runner.engine.run(plan, Silent()) as run:
        with run.phase(name) as phase, load_transformer(phase, expert.config, expert.weights, conditions) as model:
            yield lambda: model.predict(latents, 0, phase.report, is_last=False)[0]
        row |= {"torch_gib": gib(run.peak_vram_bytes[name]), "attention": run.attention[name]}


def shoehorn(suite: Suite, path: Path, speeds: Sequence[str], profile: bool) -> None:
    runner = Runner(Home(path.parent))

    def options(budget: float, offload: str) -> MemoryOptions:
        return MemoryOptions(offload=offload, quantization="none", budget_gib=budget, dtype="bfloat16")

    names = {speed: f"{runner.engine.kernels.name}, {speed}" for speed in speeds}
    for speed, name in names.items():
        with loaded(runner, suite, path, ACCURACY_CLIP, speed, options(CAP_GIB, "disk"), {}) as forward:
            np.save(path.parent / f"velocity-{name}.npy", forward().numpy())
    for case, speed, is_timed in itertools.product(suite.cases, speeds, (True, False)):
        budget, offload = (CAP_GIB, "stream") if is_timed else (case.smallest_gib, "disk")
        if budget is None or (speed != "exact" and not is_timed):
            continue
        with (
            recorded(weights=suite.name, clip=case.label, contender=f"shoehorn, {names[speed]}", budget=budget) as row,
            loaded(runner, suite, path, case.clip, speed, options(budget, offload), row) as forward,
        ):
            row["first_pass"] = seconds_of(lambda: row.update(finite=bool(forward().isfinite().all())))
            if is_timed:
                row["seconds"] = seconds_of(forward, case.repeats)
            if is_timed and profile:
                print_profile(forward)
    runner.engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    parser.add_argument("--scratch", help="a folder with 30 GB free")
    parser.add_argument("--skip", nargs="*", default=[], choices=["torch", "stock", "offload", "mmgp"])
    parser.add_argument("--speeds", nargs="+", default=SPEEDS, help="no pass is skipped at any")
    parser.add_argument("--first-clip", action="store_true", help="only each suite's first, and only under 7 GiB")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take longest")
    arguments = parser.parse_args()
    for suite in (SUITES[name] for name in arguments.suites):
        if arguments.first_clip:
            suite = replace(suite, cases=(replace(suite.cases[0], smallest_gib=None),))
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            path = Path(folder) / f"transformer{suite.suffix}"
            in_own_process(write_transformer, path, suite.variant)
            in_own_process(shoehorn, suite, path, arguments.speeds, arguments.profile)
            if "torch" not in arguments.skip:
                in_own_process(shoehorn, suite, path, arguments.speeds, False, environment=AS_ON_WINDOWS)
            if "stock" not in arguments.skip:
                call_in_own_process("benchmarks.peers:stock", suite, path, "offload" not in arguments.skip)
            if "mmgp" not in arguments.skip and suite.suffix != ".gguf":  # mmgp does not read GGUF.
                call_in_own_process("benchmarks.peers:mmgp", suite, path)


if __name__ == "__main__":
    main()
