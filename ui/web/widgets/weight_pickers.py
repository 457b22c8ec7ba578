"""Dropdowns of the weight files in the added folders. Each also takes a typed path."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

# By the nearest name in a file's path that has one of these words. A file with none is offered everywhere.
KINDS = {
    "lora": ("lora",),
    "vae": ("vae",),
    "text_encoder": ("text_encoder", "umt5", "clip"),
    "transformer": ("diffusion_models", "transformer", "unet", "checkpoints"),
}
Folders = Mapping[Path, Sequence[Path]]


class WeightPickers:
    def __init__(self) -> None:
        self.kinds: dict[gr.Dropdown, str] = {}

    def add(self, field: str, label: str | None, **layout: Any) -> gr.Dropdown:
        kind = next(kind for kind in KINDS if field.startswith(kind))
        picker = gr.Dropdown(choices_of(kind, {}), value="", label=label, allow_custom_value=True, **layout)
        self.kinds[picker] = kind
        return picker

    def refresh(self, folders: Folders) -> dict[Any, Any]:
        choices = {kind: choices_of(kind, folders) for kind in KINDS}
        return {picker: gr.update(choices=choices[kind]) for picker, kind in self.kinds.items()}


def choices_of(kind: str, folders: Folders) -> list[tuple[str, str]]:
    """The file's name comes first, since a narrow box cuts the rest."""
    choices = {"None" if kind == "lora" else "The default": ""}
    for folder, files in folders.items():
        for path in files:
            names = path.parts[max(len(folder.parts) - 1, 1) :]
            if _kind_of(names) in (kind, None) and "-of-0" not in path.name:  # A shard is no use alone.
                label = f"{path.name} ({'/'.join(names[:-1])})"
                choices[str(path) if label in choices else label] = str(path)
    return list(choices.items())


def _kind_of(names: Sequence[str]) -> str | None:
    """Folders say more than a file's own name, which may tell what was merged into it."""
    nearest_first = [name.lower() for name in (*reversed(names[:-1]), names[-1])]
    return next(
        (kind for name in nearest_first for kind, words in KINDS.items() if any(map(name.__contains__, words))), None
    )
