"""One transformer pass: Shoehorn under a cap, beside diffusers and mmgp.

python -m benchmarks.passes [5b a14b-q4 a14b] [--scratch DIR] [--skip PART ...] [--speeds SPEED ...]
    [--plain-speeds SPEED ...] [--clips WIDTHxHEIGHTxFRAMES ...] [--profile]

Random weights have no sparsity, so `draft` chooses dense attention. `draft-forced` keeps a quarter of the blocks.
"""

import argparse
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
from backends.engine.video_attention import sparsity_facts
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
    one_of,
    print_profile,
    recorded,
    seconds_of,
    speed_of,
)
from benchmarks.weights import write_transformer

CAP_GIB = 7
SPEEDS = ("exact", "fast", "fastest", "draft", "draft-forced")
PARTS = ("smallest", "accuracy", "offload", "mmgp", "stock")


@contextmanager
def loaded(
    runner: Runner,
    suite: Suite,
    path: Path,
    clip: Clip,
    speed: str,
    options: MemoryOptions,
    row: dict[str, Any],
    **more: Any,
) -> Iterator[Callable[[], torch.Tensor]]:
    """The product's own way from a request to a loaded transformer, which gives one pass per call."""
    fields = {"model": suite.model, "prompt": "-", "guidance": 1, "format": "png", "files": {"transformer": str(path)}}
    task: Any = prepare(
        parse_request(fields | vars(clip) | {"speed": speed} | more, path.parent), options, Home(path.parent)
    )
    plan = plan_task(task, options, runner.machine(options, speed)).plan
    name = task.phase_of("transformer")
    expert = task.components.experts["transformer"]
    planned = plan.phase(name)
    row |= {"planned_gib": gib(planned.vram_bytes), "resident": planned.placement.resident}
    row |= {"offload": plan.offload, "chunk": planned.settings["chunk_tokens"], "lossy": plan.lossy}
    latents, prompt = suite.inputs(clip)
    frames, rows, columns = latents.shape[1:]
    conditions = Conditions((frames, rows, columns), [TIMESTEP], [prompt])
    with runner.engine.run(plan, Silent()) as run:
        with run.phase(name) as phase, load_transformer(phase, expert.config, expert.weights, conditions) as model:
            yield lambda: model.predict(latents, 0, phase.report, is_last=False)[0]
        row |= {"torch_gib": gib(run.peak_vram_bytes[name]), "attention": run.attention[name]}
        row |= sparsity_facts([run.sparsity])


def shoehorn(suite: Suite, path: Path, speeds: Sequence[str], skipped: Sequence[str], profile: bool = False) -> None:
    """Prints our rows for the suite, at each speed."""
    runner = Runner(Home(path.parent))

    def options(budget: float, offload: str) -> MemoryOptions:
        return MemoryOptions(offload=offload, quantization="none", budget_gib=budget, dtype="bfloat16")

    for label in speeds:
        name = f"{runner.engine.kernels.name}, {label}"
        with speed_of(label) as speed:
            if "accuracy" not in skipped:
                with loaded(runner, suite, path, ACCURACY_CLIP, speed, options(CAP_GIB, "disk"), {}) as forward:
                    np.save(path.parent / f"velocity-{name}.npy", forward().numpy())
            for case in suite.cases:
                about = {"weights": suite.name, "clip": case.label, "contender": f"shoehorn, {name}"}
                with (
                    recorded(**about, budget=CAP_GIB) as row,
                    loaded(runner, suite, path, case.clip, speed, options(CAP_GIB, case.offload), row) as forward,
                ):
                    _first_pass(forward, row)
                    row["seconds"] = seconds_of(forward, case.repeats)
                    if profile:
                        print_profile(forward)
                if speed == "exact" and "smallest" not in skipped:
                    with (
                        recorded(**about, budget=case.smallest_gib) as row,
                        loaded(
                            runner, suite, path, case.clip, speed, options(case.smallest_gib, "disk"), row
                        ) as forward,
                    ):
                        _first_pass(forward, row)
    runner.engine.close()


def _first_pass(forward: Callable[[], torch.Tensor], row: dict[str, Any]) -> None:
    row["first_pass"] = seconds_of(lambda: row.update(finite=bool(forward().isfinite().all())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), type=one_of(list(SUITES)))
    parser.add_argument("--scratch", help="a folder with 30 GB free")
    parser.add_argument("--skip", nargs="*", default=[], choices=PARTS)
    parser.add_argument("--speeds", nargs="*", default=SPEEDS, choices=SPEEDS, help="no pass is skipped at any")
    parser.add_argument("--plain-speeds", nargs="*", default=["exact"], choices=SPEEDS, help="as on Windows")
    parser.add_argument("--clips", nargs="+", help="of each suite's; all by default")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take longest")
    arguments = parser.parse_args()
    skipped = arguments.skip
    for suite in (SUITES[name] for name in arguments.suites):
        if arguments.clips:
            suite = replace(suite, cases=tuple(case for case in suite.cases if case.label in arguments.clips))
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            path = Path(folder) / f"transformer{suite.suffix}"
            in_own_process(write_transformer, path, suite.variant)
            if arguments.speeds:
                in_own_process(shoehorn, suite, path, arguments.speeds, skipped, arguments.profile)
            if arguments.plain_speeds:
                in_own_process(shoehorn, suite, path, arguments.plain_speeds, skipped, environment=AS_ON_WINDOWS)
            if "stock" not in skipped:
                call_in_own_process("benchmarks.peers:reference", suite, path, skipped)
            if "mmgp" not in skipped and suite.suffix != ".gguf":  # mmgp does not read GGUF.
                call_in_own_process("benchmarks.peers:mmgp", suite, path)


if __name__ == "__main__":
    main()
