"""A LoRA's trigger words and picture, from its header and from the files that model managers put beside it."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from backends.errors import BadInput
from backends.files import parse_json, read_json_object
from backends.units import MIB

MAX_WORDS = 12
MAX_TAGS = 5
MAX_CHARACTERS = 200
MAX_NOTE_BYTES = 2 * MIB
NOTES = {
    ".civitai.info": ("trainedWords",),
    ".metadata.json": ("civitai", "trainedWords"),
    ".cm-info.json": ("TrainedWords",),
    ".json": ("activation text",),
}
"""Where the words lie for Civitai Helper, ComfyUI's LoRA Manager, Stability Matrix and Automatic1111."""
PICTURES = tuple(f"{kind}.{suffix}" for kind in (".preview", "") for suffix in ("png", "jpg", "jpeg", "webp"))


def trigger_words_in(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    """The phrase that the trainer recorded, or else the tags that at least half as many captions have as any."""
    if stated := _phrases(metadata.get("modelspec.trigger_phrase")):
        return stated
    counts: Counter[str] = Counter()
    try:
        for tags in parse_json(str(metadata.get("ss_tag_frequency", "{}")), "The tags").values():
            counts.update({tag.strip(): int(count) for tag, count in tags.items()})
    except (BadInput, AttributeError, TypeError, ValueError, OverflowError):
        return ()
    most = max(counts.values(), default=0)
    return _phrases([tag for tag, count in counts.most_common(MAX_TAGS) if 2 * count >= most])


def trigger_words_beside(path: Path) -> tuple[str, ...]:
    """Those that its page on a model site gives, as a model manager has saved them."""
    for ending, keys in NOTES.items():
        note = path.with_name(path.stem + ending)
        if not os.path.isfile(note):
            continue
        try:
            value: Any = read_json_object(note, MAX_NOTE_BYTES)
        except (BadInput, OSError):
            continue
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        if words := _phrases(value):
            return words
    return ()


def picture_of(folder: Path, stems: Iterable[str]) -> Path | None:
    """A picture named like the LoRA, in any letter case."""
    try:
        names = {name.casefold(): name for name in os.listdir(folder)}
    except OSError:
        return None
    wanted = (f"{stem}{ending}".casefold() for stem in stems for ending in PICTURES)
    return next((folder / names[name] for name in wanted if name in names), None)


def _phrases(value: object) -> tuple[str, ...]:
    texts = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else []
    cleaned = (" ".join(text.split()).strip(", ") for text in texts if isinstance(text, str))
    kept = (text for text in cleaned if 0 < len(text) <= MAX_CHARACTERS and text.isprintable())
    return tuple(dict.fromkeys(kept))[:MAX_WORDS]
