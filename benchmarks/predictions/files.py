"""Full-size random weights for each model, and the request that runs a case on them."""

import multiprocessing
import operator
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from backends.adapters.video.clip import Clip
from backends.adapters.wan.variants import VARIANTS
from benchmarks import weights
from benchmarks.predictions.cases import A14B, COSMOS, FIVE_B, TRANSFER, YUE, Case
from benchmarks.transfer import folder as transfer
from benchmarks.yue2 import shoehorn as yue2

ESTIMATORS = ("depth", "detector", "tracker", "style")


def _write_cosmos(root: Path) -> None:
    from benchmarks.cosmos3.folder import write_folders  # These two take long to import.

    root.mkdir(exist_ok=True)
    if not (root / "nf4").exists():
        write_folders(root, ["nf4"])


def _write_estimators(root: Path) -> None:
    from benchmarks.transfer.estimators import write_estimators

    write_estimators(root)


def _writers(root: Path) -> dict[str, list[Callable[[], object]]]:
    """Each can run in a process of its own."""
    large = VARIANTS[A14B]
    small = VARIANTS[FIVE_B]
    pair = [
        write
        for seed, noise in enumerate(("high", "low"))
        for write in (
            partial(weights.write_transformer, root / f"{noise}.gguf", large, seed),
            partial(weights.write_lightning_lora, root / f"lightning_{noise}_noise.safetensors", large),
        )
    ]

    def wan(model: str) -> list[Callable[[], object]]:
        vae = partial(weights.write_vae, root / f"{model}-vae.safetensors", VARIANTS[model])
        return [vae, partial(weights.write_text_encoder, root / f"{model}-umt5.gguf")]

    return {
        A14B: [*pair, *wan(A14B)],
        FIVE_B: [partial(weights.write_transformer, root / "5b.safetensors", small, type_name="F16"), *wan(FIVE_B)],
        COSMOS: [partial(_write_cosmos, root / "cosmos")],
        TRANSFER: [
            partial(write, root) for write in (transfer.write_folders, transfer.write_distilled, _write_estimators)
        ],
        YUE: [partial(yue2.write_folders, root)],
    }


def write_weights(root: Path, models: Iterable[str]) -> None:
    """Of those models that an earlier run has not written."""
    root.mkdir(parents=True, exist_ok=True)
    marks = [root / f"{model}.written" for model in models]
    if writers := [write for mark in marks if not mark.exists() for write in _writers(root)[mark.stem]]:
        with ProcessPoolExecutor(len(writers), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(operator.call, writers))
    for mark in marks:
        mark.touch()


def forget_results(cache: Path) -> None:
    """So that every phase of the next job runs."""
    for name in ("controls", "prompts", "text-towers", "songs", "score-memories"):
        shutil.rmtree(cache / name, ignore_errors=True)


def request_fields(case: Case, root: Path, number: int) -> dict[str, Any]:
    """The number makes its prompt and seed new, so that it finds nothing cached."""
    model = case.model
    fields = dict(case.fields)
    prompt = f"{fields.pop('prompt', 'A red fox runs through deep snow at dawn.')} Take {number}."
    if model == YUE:
        return {"checkpoint": str(root / "YuE2-3B"), "style": prompt, "lyrics": "la " * 120} | fields | {"model": model}
    for name in {"image", "style_image"} & fields.keys():
        fields[name] = str(root / f"{model}.png")
        Image.effect_mandelbrot((1280, 720), (-2, -1, 1, 1), 50).save(fields[name])
    if model == COSMOS:
        fields |= {"checkpoint": str(root / "cosmos/nf4"), "guardrail": False}
    elif model == TRANSFER:
        fields["video"] = transfer.write_footage(root, Clip(1280, 720, fields["video"]))
        fields |= {"checkpoint": str(root / "general"), "estimators": {name: str(root / name) for name in ESTIMATORS}}
    else:
        experts = {"transformer": "high.gguf", "transformer_2": "low.gguf"}
        fields["files"] = {"text_encoder": f"{model}-umt5.gguf", "vae": f"{model}-vae.safetensors"}
        fields["files"] |= experts if model == A14B else {"transformer": "5b.safetensors"}
        if model == A14B and fields.get("recipe") == "lightning":
            fields["loras"] = [{"path": f"lightning_{noise}_noise.safetensors"} for noise in ("high", "low")]
    return fields | {"model": model, "prompt": prompt, "seed": number, "format": "png"}
