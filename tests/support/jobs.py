"""Runs requests as the command line does, without its start-up time."""

import itertools
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from backends.adapters import parse_request
from backends.engine.planning.machine import this_machine
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import plan_task, prepare
from backends.jobs.runner import Runner
from backends.store.home import Home
from tests.support import files

FIVE_B, T2V, I2V = "wan22-ti2v-5b", "wan22-t2v-a14b", "wan22-i2v-a14b"
SMALL = {"prompt": "a red fox runs", "width": 96, "height": 64, "frames": 9, "steps": 4, "seed": 7}
SMALL |= {"recipe": "diffusers", "format": "png"}


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


@dataclass
class Recorder:
    """A listener that keeps what it hears. `on_progress` may raise to interrupt the job."""

    on_progress: object = None
    heard: list = field(default_factory=list)
    previews: list = field(default_factory=list)

    def progress(self, progress):
        self.heard.append(progress)
        if self.on_progress:
            self.on_progress(progress)

    def preview(self, picture):
        self.previews.append(picture)


@dataclass
class Finished:
    out: Path
    result: dict

    @property
    def latents(self):
        return files.load(self.out / "latents.safetensors")["latents"]

    @property
    def frames(self):
        main = self.out / self.result["outputs"][0]
        return np.stack([np.array(Image.open(path)) for path in (sorted(main.iterdir()) if main.is_dir() else [main])])

    def phase(self, name):
        return next(phase for phase in self.result["plan"]["phases"] if phase["name"].startswith(name))


class Shoehorn:
    def __init__(self, folder, device="cpu", guardrail=None):
        self.folder, self.home, self.device = folder, Home(folder / "home"), device
        self.runner = Runner(self.home, device, guardrail)
        self._numbers = itertools.count()

    def plan(self, request, **memory):
        options = MemoryOptions(**memory)
        task = prepare(parse_request(request, self.folder), options, self.home)
        return plan_task(task, options, this_machine(self.runner.engine.device.card(), options))

    def run(self, request, listener=None, out=None, tight_phase=None, **memory):
        """The phases that the pattern `tight_phase` names are planned for their smallest budgets."""
        if tight_phase:
            tight, job = self.plan(request, **memory | {"budget_gib": 1e-9}).plan, self.plan(request, **memory)
            phases = (tight.phase(each.name) if fnmatch(each.name, tight_phase) else each for each in job.plan.phases)
            plan = replace(job.plan, phases=tuple(phases))
            with mock.patch("backends.jobs.runner.plan_task", return_value=replace(job, plan=plan)):
                return self.run(request, listener, out, **memory)
        out = out or self.folder / f"out{next(self._numbers)}"
        parsed = parse_request(request, self.folder)
        return Finished(out, self.runner.run(parsed, MemoryOptions(**memory), out, listener or Recorder(), True))

    def smallest_budget(self, request, phase="denoise", **memory):
        """In GiB: one phase's least, which streams every block in the smallest chunks."""
        plan = self.plan(request, **memory | {"budget_gib": 1e-9}).plan
        return (1 + max(each.vram_bytes for each in plan.phases if each.name.startswith(phase))) / 2**30
