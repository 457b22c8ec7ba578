"""`result.json`: telling Shoehorn's from anyone else's, and which files it shows to be Shoehorn's."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from backends.adapters.request import Request
from backends.errors import BadInput
from backends.files import read_json_object
from backends.jobs.output_folder import holding, in_the_way
from backends.jobs.publishing import Claim, claims_in, content_hash, unpublish
from backends.jobs.resume import remove_state
from backends.media.tags import read_comment
from backends.media.video import FRAME_NAME
from backends.store.versions import refuse_newer
from backends.units import GIB

RESULT_VERSION = 1
RESULT_FILE = "result.json"
RESULT_KEYS = {"version", "status", "outputs", "request", "plan", "seconds"}
UNTAGGED_FILES = ("score.abc", "sound.wav", "latents.safetensors")
COPYING_SECONDS = 2
"""In a copied folder, an output may be this much newer than its result."""
UNTIMED_SECONDS = 60
"""What a job may spend outside its phases."""


def check_output_folder(out: Path, request: Request) -> None:
    """Refuses what no other name would mend: a `result.json` that must stay, and a folder that is itself an input."""
    for path in map(os.path.realpath, request.inputs()):
        if Path(path) in (Path(os.path.realpath(out)), Path(os.path.realpath(out / RESULT_FILE))):
            raise BadInput(f"{path} is an input of this job, which would change it. Choose another output folder.")
    read_result(out)


def read_result(out: Path) -> dict[str, Any] | None:
    """None if the folder holds none. Refuses another program's file of that name, and a newer Shoehorn's."""
    return read_record(out / RESULT_FILE, RESULT_VERSION, RESULT_KEYS)


def outputs_in(folder: Path) -> list[str]:
    """The names that Shoehorn's result in the folder lists, if there is one."""
    try:
        return list(map(str, (read_result(folder) or {})["outputs"]))
    except (BadInput, KeyError, TypeError):
        return []


def read_record(path: Path, version: int, keys: set[str]) -> dict[str, Any] | None:
    """A JSON file that is about to be replaced, and is Shoehorn's if it has these keys."""
    if not os.path.lexists(path):
        return None
    if path.is_symlink() or not path.is_file():
        raise in_the_way(path)
    refuse_newer(path, version, "choose another --out")
    try:
        record = read_json_object(path, GIB)
    except BadInput as error:
        raise in_the_way(path) from error
    if not keys <= record.keys():
        raise in_the_way(path)
    return record


def claims_of_result(out: Path) -> list[Claim]:
    """What the folder's result says that its job made."""
    result = read_result(out)
    if result is None:
        return []
    if "sha256" in result:
        return claims_in(result)
    try:
        made = [name for name in result["outputs"] if _is_as_made(out / name, result, out / RESULT_FILE)]
    except (TypeError, AttributeError):
        return []
    return [(name, str(content_hash(out / name))) for name in made]


def remove(out: Path) -> None:
    """Deletes a job's outputs, result and saved state, and its folder if nothing else is in it.

    What cannot be deleted now, such as a video that a player has open on Windows, stays with its result.
    """
    if not out.is_dir():
        return
    with suppress(BadInput, OSError):
        with holding(out) as folder:
            unpublish(folder, claims_of_result(out))
            (out / RESULT_FILE).unlink(missing_ok=True)
            remove_state(folder)
        out.rmdir()


def _is_as_made(path: Path, result: Mapping[str, Any], result_path: Path) -> bool:
    """Version 0.1 recorded no hashes. Its output is no newer than its result, and carries the job's request."""
    try:
        ended = result_path.stat().st_mtime
        if path.name in UNTAGGED_FILES:
            return 0 <= ended - path.stat().st_mtime <= sum(result["seconds"].values()) + UNTIMED_SECONDS
        files = list(path.iterdir()) if path.is_dir() else [path]
        if path.is_dir() and not all(FRAME_NAME.fullmatch(file.name) for file in files):
            return False
        return bool(files) and all(
            file.stat().st_mtime <= ended + COPYING_SECONDS and _carries(file, result["request"]) for file in files
        )
    except (OSError, BadInput):  # Without ffmpeg, a video's tag cannot be read.
        return False


def _carries(file: Path, request: Mapping[str, Any]) -> bool:
    try:
        return bool(json.loads(read_comment(file) or "")["request"] == _without_nulls(request))
    except (ValueError, KeyError, TypeError, RecursionError):
        return False


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
