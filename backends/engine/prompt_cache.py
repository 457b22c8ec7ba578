"""Keeps what a text model made of a prompt, so that a repeat does not load that model."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from backends.engine.runtime import Phase, Run
from backends.engine.savepoint import load_tensors, save_tensors
from backends.errors import JobFailed, PlanOutdated
from backends.files import trim_folder
from backends.units import GIB

LIMIT_BYTES = 4 * GIB
"""For each folder. One long prompt's keys and values can be a third of a GiB."""

Prompt = TypeVar("Prompt")
Entry = Mapping[str, Tensor]


def read_prompts(
    run: Run,
    prompts: Sequence[Prompt],
    path_of: Callable[[Prompt], Path],
    compute: Callable[[Phase, list[Prompt]], Sequence[Entry]],
) -> list[Entry]:
    """Each prompt's entry. Those that are not cached are computed together, as the phase "text"."""
    paths = [path_of(prompt) for prompt in prompts]
    known: dict[Path, Entry] = {path: entry for path in paths if (entry := load_tensors(path))}
    for path in known:
        os.utime(path)  # What has gone unused for longest is dropped first.
    if new := {path: prompt for path, prompt in zip(paths, prompts, strict=True) if path not in known}:
        if not run.has_phase("text"):
            for path in new:
                path.unlink(missing_ok=True)
            raise PlanOutdated("A cached prompt was damaged and has been removed. Run the job again.")
        with run.phase("text") as phase:
            known |= zip(new, compute(phase, list(new.values())), strict=True)
        for path in new:
            if not all(tensor.isfinite().all() for tensor in known[path].values()):
                raise JobFailed("Reading the prompt gave NaN. Try --dtype bfloat16, or download the weights again.")
            save_tensors(path, known[path])
        trim_folder(paths[0].parent, LIMIT_BYTES)
    return [known[path] for path in paths]
