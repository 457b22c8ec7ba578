"""One picture of the items that kept their source's structure worst, each at its worst frame beside the source."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from backends.errors import BadInput, JobFailed
from backends.files import digest
from backends.jobs.publishing import numbered_names
from backends.jobs.results import read_result
from backends.media.footage import open_footage
from backends.media.images import COMMENT_KEY, save_image

FORMAT_VERSION = 1
FILE_NAME = "worst.png"
SHOWN = 12
COLUMNS = 2
FRAME_SIZE = (384, 216)
CAPTION_HEIGHT = 28
GAP = 12
BACKGROUND = (24, 24, 27)

Entry = Mapping[str, Any]
"""A line of the manifest."""


def worst_of(entries: Iterable[Entry]) -> list[Entry]:
    """Those for the sheet, the worst first. Only a job with controls has a score."""
    controlled = (entry for entry in entries if isinstance(entry.get("structure"), dict))
    scored = (entry for entry in controlled if isinstance(entry["structure"].get("score"), int | float))
    return sorted(scored, key=lambda entry: entry["structure"]["score"])[:SHOWN]


def captions_of(worst: Sequence[Entry]) -> list[str]:
    """Numbered, since the sheet's font has only Latin letters."""
    return [f"{place}.  {entry['structure']['score']:.2f}  {entry['name']}" for place, entry in enumerate(worst, 1)]


def write_contact_sheet(out: Path, worst: Sequence[Entry]) -> Path:
    """An earlier sheet is replaced, unless someone has changed it."""
    paths = (out / name for name in numbered_names(FILE_NAME))
    path = next(path for path in paths if not os.path.lexists(path) or is_contact_sheet(path))
    shown = digest(worst)
    if _tag_of(path).get("shows") != shown:
        sheet = _drawn(out, worst)
        names = [entry["name"] for entry in worst]
        tag = {"version": FORMAT_VERSION, "items": names, "shows": shown, "pixels": _hash_of(sheet)}
        save_image(np.asarray(sheet), path, json.dumps(tag))
    return path


def is_contact_sheet(path: Path) -> bool:
    """A sheet carries the hash of its own pixels, so no other record need say that it is Shoehorn's."""
    return path.name.startswith(Path(FILE_NAME).stem) and not path.is_symlink() and bool(_tag_of(path))


def _tag_of(path: Path) -> dict[str, Any]:
    """Empty unless the picture is as it was drawn."""
    try:
        with Image.open(path, formats=["PNG"]) as picture:
            tag = json.loads(picture.info[COMMENT_KEY])
            return dict(tag) if tag["version"] == FORMAT_VERSION and tag["pixels"] == _hash_of(picture) else {}
    except (OSError, ValueError, KeyError, TypeError, SyntaxError, RecursionError, Image.DecompressionBombError):
        return {}


def _hash_of(picture: Image.Image) -> str:
    return hashlib.sha256(picture.tobytes()).hexdigest()


def _drawn(out: Path, entries: Sequence[Entry]) -> Image.Image:
    width, height = FRAME_SIZE
    cell_width = 2 * width + GAP
    cell_height = height + CAPTION_HEIGHT + GAP
    size = (GAP + min(len(entries), COLUMNS) * cell_width, GAP + math.ceil(len(entries) / COLUMNS) * cell_height)
    sheet = Image.new("RGB", size, BACKGROUND)
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(CAPTION_HEIGHT * 0.6)
    for place, (entry, caption) in enumerate(zip(entries, captions_of(entries), strict=True)):
        row, column = divmod(place, COLUMNS)
        left = GAP + column * cell_width
        top = GAP + row * cell_height
        try:
            frame, pictures = _worst_frame(out / entry["name"])
        except (BadInput, JobFailed, OSError, LookupError, TypeError, ValueError):
            caption += ", which cannot be read"
        else:
            caption += f", frame {frame}"
            for side, picture in enumerate(pictures):
                fitted = ImageOps.pad(picture, FRAME_SIZE, color=BACKGROUND, centering=(1 - side, 0.5))
                sheet.paste(fitted, (left + side * width, top + CAPTION_HEIGHT))
        pen.text((left, top), caption, "white", font)
    return sheet


def _worst_frame(folder: Path) -> tuple[int, tuple[Image.Image, Image.Image]]:
    """Its number in the result, and the source's and the result's pictures of it."""
    result = read_result(folder) or {}
    frame_map = result["frame_map"]
    indices = frame_map["source_index"]
    frame = result["structure"]["worst_frame"] * len(indices) // result["frames"]  # Finishing may have added frames.
    source = _picture(Path(frame_map["source"]), indices[frame]).crop(tuple(frame_map["crop"]))
    return frame, (source, _picture(folder / result["outputs"][0], frame))


def _picture(path: Path, index: int) -> Image.Image:
    footage = open_footage(path, "video")
    [frame] = footage.frames([min(index, len(footage) - 1)])
    return Image.fromarray(frame)
