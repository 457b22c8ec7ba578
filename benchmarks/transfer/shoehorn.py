"""One pass, and whole jobs through the product's runner with a double of the guardrail, each under a cap."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from backends.adapters import parse_request
from backends.adapters.components.wan_vae import VAE_21
from backends.adapters.transfer.config import PATCH
from backends.adapters.transfer.transformer import Conditions, load_network, project_contexts
from backends.adapters.video.clip import Clip
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import plan_task, prepare
from backends.jobs.runner import Runner
from backends.store.home import Home
from backends.units import gib
from benchmarks.measure import Silent, recorded, seconds_of, speed_of
from benchmarks.transfer.cases import ACCURACY, FULL, REPEATS, TIME, pass_inputs
from benchmarks.transfer.folder import write_footage
from tests.support.guardrail import GuardrailDouble

PASS_GIB = 4
JOB_GIB = 7
ROWS = (*itertools.product((ACCURACY, FULL), ("exact", "fast", "fastest")), (FULL, "draft-forced"))


def _request(root: Path, clip: Clip, **fields: Any) -> Any:
    request: dict[str, Any] = {
        "model": "cosmos-transfer25",
        "checkpoint": str(root / "general"),
        "prompt": "a wet road at night",
    }
    request |= {
        "video": write_footage(root, clip),
        "width": clip.width,
        "height": clip.height,
        "seed": 1,
        "format": "png",
    }
    return parse_request(request | fields, root)


def passes(root: Path, rows: Sequence[tuple[Clip, str]] = ROWS) -> None:
    runner = Runner(Home(root / "home"))
    for clip, label in rows:
        with speed_of(label) as speed:
            _pass(runner, root, clip, speed, label)


def _pass(runner: Runner, root: Path, clip: Clip, speed: str, label: str) -> None:
    engine = runner.engine
    budget = PASS_GIB if speed == "exact" else JOB_GIB
    options = MemoryOptions(quantization="none", budget_gib=budget, dtype="bfloat16")
    task: Any = prepare(
        _request(root, replace(clip, frames=1), chunk_frames=clip.frames, speed=speed), options, Home(root / "home")
    )
    plan = plan_task(task, options, runner.machine(options, speed)).plan
    latents, control, prompt = pass_inputs(clip)
    grid = clip.token_grid(VAE_21, PATCH)
    conditions = Conditions(grid, 0, [(TIME, TIME)], {"edge": control}, {"edge": torch.ones(math.prod(grid))})
    name = f"{engine.kernels.name}, {label}"
    labels = {"timed": "one pass", "frames": clip.frames, "contender": f"shoehorn, {name}"}
    with recorded(**labels, budget=budget) as row, engine.run(plan, Silent()) as run:
        with run.phase("denoise") as phase:
            contexts = project_contexts(phase, task.nets, [prompt], ())
            with load_network(phase, task.nets, contexts, conditions, has_style=False) as network:
                velocity = network.predict(latents, 0, phase.report, False)[0]
                if clip != ACCURACY:
                    row["seconds"] = seconds_of(lambda: network.predict(latents, 0, phase.report, False), REPEATS)
                else:
                    np.save(root / f"velocity-{name}.npy", velocity.numpy())
        planned = plan.phase("denoise")
        row |= {"torch_gib": gib(run.peak_vram_bytes["denoise"]), "planned_gib": gib(planned.vram_bytes)}
        row |= {"offload": plan.offload, "resident": planned.placement.resident, **planned.settings}


def job(root: Path, label: str, clip: Clip, fields: dict[str, Any]) -> None:
    runner = Runner(Home(root / "home"), guardrail=GuardrailDouble)
    request = _request(root, clip, **fields)
    with recorded(timed=label, clip=f"{clip.width}x{clip.height}x{clip.frames}", budget=JOB_GIB) as row:
        result = runner.run(request, MemoryOptions(quantization="none", budget_gib=JOB_GIB), root / "out", Silent())
        row |= {"phases": result["seconds"], "torch_gib": result["peak_vram_gib"], "ram_gib": result["peak_ram_gib"]}
        planned = {phase["name"]: phase["peak_vram_gib"] for phase in result["plan"]["phases"]}
        row |= {
            "gib_and_planned": {name: (peak, planned[name]) for name, peak in result["phase_peak_vram_gib"].items()}
        }
        row |= {"offload": result["plan"]["offload"], "chunks": result.get("chunks")}
