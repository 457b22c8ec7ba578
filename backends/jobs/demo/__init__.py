"""Tiny random-weight checkpoints of the published models, so that every tab can be tried offline."""

import shutil
from pathlib import Path
from typing import Any

import filelock

from backends.adapters.cosmos3.config import LABELS as COSMOS_MODELS
from backends.adapters.transfer.request import MODEL as TRANSFER
from backends.adapters.wan.variants import STARTER, VARIANTS
from backends.adapters.yue2.request import MODEL as YUE2
from backends.errors import BadInput
from backends.files import flush_file, rename
from backends.jobs.demo import checkpoints
from backends.jobs.demo.transcriber import write_transcriber
from backends.store.home import Home

FORMAT_VERSION = 2
NOTICE = "Demo weights are random: they show how a job runs, and give only noise."
WAN_MODELS = [model for model in VARIANTS if model != STARTER.name]
TRANSCRIBER = f"{YUE2}/sheetsage2.safetensors"
_CLIP = {"width": 96, "height": 64, "frames": 9, "steps": 4, "negative_prompt": ""}
_SONG = {"max_minutes": 0.05, "config": {"abc": {"min_tokens": 16, "max_tokens": 32}, "ode_steps": 4}}


def demo_folder(home: Home) -> Path:
    """Where this version's checkpoints lie."""
    return home.cache / "demo" / f"v{FORMAT_VERSION}"


def demo_fields(home: Home) -> dict[str, dict[str, Any]]:
    """For each model, the fields that run its demo checkpoint quickly. The first call builds the checkpoints."""
    root = demo_folder(home)
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root.with_suffix(".lock")):
            if not root.exists():
                _build(root)
    except OSError as error:
        raise BadInput(f"Cannot write to {root}: {error.strerror}. Free some disk, or use another --home.") from error
    song = {"checkpoint": str(root / YUE2 / checkpoints.YUE2_MODEL), "files": {"transcriber": str(root / TRANSCRIBER)}}
    clips = {model: {"checkpoint": str(root / model)} | _CLIP for model in WAN_MODELS}
    clips |= {model: {"checkpoint": str(root / model), "guardrail": False} | _CLIP for model in COSMOS_MODELS}
    return clips | {
        YUE2: song | _SONG,
        TRANSFER: {
            "checkpoint": str(root / TRANSFER / checkpoints.TRANSFER_MODEL),
            "resolution": "256",
            "chunk_frames": 9,
            "steps": 2,
        },
    }


def _build(root: Path) -> None:
    partial = root.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for model in WAN_MODELS:
        checkpoints.write_wan(partial / model, VARIANTS[model])
    for model in COSMOS_MODELS:
        checkpoints.write_cosmos(partial / model, model)
    checkpoints.write_yue2(partial / YUE2)
    write_transcriber(partial / TRANSCRIBER)
    checkpoints.write_transfer(partial / TRANSFER)
    for path in filter(Path.is_file, partial.rglob("*")):
        flush_file(path)
    rename(partial, root)
