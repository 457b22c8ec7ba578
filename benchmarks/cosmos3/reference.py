"""The stock pipeline on the same folder, with no cap and no guardrail."""

import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniPipeline, Cosmos3OmniTransformer, UniPCMultistepScheduler
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.cosmos3.cases import Case
from benchmarks.measure import HAS_GPU, recorded, relative_error

NAMES = {"frames": "num_frames", "steps": "num_inference_steps", "guidance": "guidance_scale"}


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


def _arguments(case: Case) -> dict[str, Any]:
    arguments = {NAMES.get(name, name): value for name, value in case.request().items()}
    return {"generator": torch.Generator("cpu").manual_seed(arguments.pop("seed"))} | arguments


def time_cases(folder: Path, cases: Sequence[Case]) -> None:
    pipeline, ends = _load(folder).to("cuda" if HAS_GPU else "cpu"), []

    def note_end(*_: object) -> dict[str, Any]:
        torch.get_device_module().synchronize()
        ends.append(time.perf_counter())
        return {}

    for case in (case for case in cases if case.speed == "exact"):
        with recorded(weights=folder.name, clip=case.label, contender="stock, resident") as row:
            ends.clear()
            latents = pipeline(**_arguments(case), output_type="latent", callback_on_step_end=note_end).video
            row["step"] = round(statistics.median(later - earlier for earlier, later in itertools.pairwise(ends)), 4)
            ours = load_file(folder.parent / f"shoehorn-{case.label}/latents.safetensors")["latents"]
            row["shoehorn_differs_by"] = relative_error(ours, latents.cpu())


def one_job(folder: Path, case: Case) -> None:
    pipeline = _load(folder)
    if HAS_GPU:
        pipeline.enable_model_cpu_offload()
    for number, frame in enumerate(pipeline(**_arguments(case)).video):
        frame.save(folder.parent / f"stock-{number}.png", compress_level=3)
