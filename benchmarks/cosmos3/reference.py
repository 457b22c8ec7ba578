"""The stock pipelines on the same folders, with no cap and no guardrail."""

import itertools
import json
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer, UniPCMultistepScheduler
from safetensors.torch import load_file
from transformers import AutoTokenizer

from backends.adapters import parse_request
from backends.adapters.cosmos3.reference import clip_arguments, control_arguments, modular_pipeline
from backends.adapters.reference import call_arguments
from backends.engine.planning.options import MemoryOptions
from backends.jobs.planning import prepare
from backends.store.home import Home
from benchmarks.cosmos3.cases import Case
from benchmarks.measure import HAS_GPU, recorded, relative_error


class _Denoised(BaseException):
    """Ends a pipeline before its decode, which is not timed. It would log an `Exception` as a failure."""


class ClockedScheduler(UniPCMultistepScheduler):  # type: ignore[misc]
    """Notes the end of each of the video's steps. The modular pipeline has no callback for that."""

    ends: list[float]
    latents: torch.Tensor
    stops_pipeline: bool

    def step(self, *arguments: Any, **named: Any) -> Any:
        stepped = super().step(*arguments, **named)
        if stepped[0].ndim > 3:
            torch.get_device_module().synchronize()
            self.ends.append(time.perf_counter())
            self.latents = stepped[0].squeeze(0)
            if self.stops_pipeline and len(self.ends) == len(self.timesteps):
                raise _Denoised
        return stepped


def _load(folder: Path) -> Any:
    pipeline = Cosmos3OmniPipeline(
        Cosmos3OmniTransformer.from_pretrained(folder / "transformer", dtype=torch.bfloat16),
        AutoTokenizer.from_pretrained(folder / "text_tokenizer"),
        AutoencoderKLWan.from_pretrained(folder / "vae", dtype=torch.bfloat16),
        UniPCMultistepScheduler.from_pretrained(folder / "scheduler"),
        enable_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def time_cases(root: Path, cases: Sequence[Case]) -> None:
    """Each of Nano's jobs once, whichever speeds Shoehorn ran it at. Edge's is there for its memory alone."""
    jobs: dict[str, Case] = {}
    for case in sorted(cases, key=lambda case: case.speed != "exact"):
        if case.mode != "edge":
            exact = replace(case, speed="exact")
            jobs.setdefault(exact.label, exact)
    if not jobs:
        return
    pipeline = _load(root / "nf4").to("cuda" if HAS_GPU else "cpu")
    for label, case in jobs.items():
        with recorded(weights=case.weights, clip=label, contender="stock, resident") as row:
            row |= _timed(pipeline, root, case)


def _timed(pipeline: Any, root: Path, case: Case) -> dict[str, float]:
    request = parse_request(case.request(root) | {"checkpoint": str(root / case.weights), "guardrail": False}, root)
    task: Any = prepare(request, MemoryOptions(), Home(root / "home"))
    scheduler = ClockedScheduler.from_config(pipeline.scheduler.config)
    scheduler.ends = []
    scheduler.stops_pipeline = case.mode == "controls"
    pipeline.scheduler = scheduler
    ours = root / f"shoehorn-{case.label}"
    row = {}
    if case.mode == "controls":
        with suppress(_Denoised):
            modular_pipeline(pipeline)(**control_arguments(task))
    elif found := pipeline(**clip_arguments(task), output_type="latent").action:
        actions = torch.tensor(json.loads((ours / "actions.json").read_text())["actions"])
        row["actions_differ_by"] = relative_error(actions, found[0])
    row["step"] = round(statistics.median(later - earlier for earlier, later in itertools.pairwise(scheduler.ends)), 4)
    if ours.exists():
        latents = load_file(ours / "latents.safetensors")["latents"]
        row["shoehorn_differs_by"] = relative_error(latents, scheduler.latents.cpu())
    return row


def one_job(root: Path, case: Case) -> None:
    pipeline = _load(root / case.weights)
    if HAS_GPU:
        pipeline.enable_model_cpu_offload()
    for number, frame in enumerate(pipeline(**call_arguments(case.request(root))).video):
        frame.save(root / f"stock-{number}.png", compress_level=3)
