"""The file in a song's folder that a later job goes on from: its score, its codec tokens and their latents."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from backends.adapters.yue2.protocol import CODES, FIRST_CODE, TEXT_TOKENS
from backends.adapters.yue2.request import CONTEXT, SongRequest
from backends.adapters.yue2.stages import Written
from backends.engine.weights.safetensors_file import read_safetensors
from backends.errors import BadInput
from backends.files import note_reads, read_json_object, replacing

TAKE_FILE = "take.safetensors"
FORMAT_VERSION = 1
LATENT_DIM = 64
REMEMBERED = {"style", "lyrics", "cot", "cfg_scale", "config", "seed", "transpose", "instrumental"}
"""No path is among these, so a take from someone else cannot make a job read a file."""


@dataclass(frozen=True, eq=False)
class Take:
    """A finished song, as YuE2 holds it."""

    request: SongRequest
    """Its `REMEMBERED` fields."""
    lora_names: list[str]
    score: Written
    codes: Written
    latents: NDArray[np.float32]
    """[frames, channels]."""

    def key(self, frames: int) -> str:
        """Identifies its first frames."""
        return hashlib.sha256(repr(self.codes.ids[:frames]).encode() + self.latents[:frames].tobytes()).hexdigest()


def save_take(path: Path, request: SongRequest, score: Written, codes: Written, latents: NDArray[np.float32]) -> Path:
    """`request` has its defaults filled in."""
    record = {
        "request": request.model_dump(mode="json", include=REMEMBERED),
        "loras": [lora.path.name for lora in request.loras],
        "truncated": {"abc": score.is_truncated, "semantic": codes.is_truncated},
    }
    tensors = {
        "score": np.array(score.ids, np.int32),
        "codes": np.array(codes.ids, np.int32) - FIRST_CODE,
        "latents": np.ascontiguousarray(latents),
    }
    # One entry, since the library writes several in any order, and the same song should give the same bytes.
    metadata = {"take": json.dumps({"version": FORMAT_VERSION, **record})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, metadata))
    return path


def load_take(source: Path) -> Take:
    """From a song's folder, its sound file in that folder, or the take's own file."""
    path = _take_file(source)
    note_reads([path])
    try:
        record, take = _read(path)
    except (BadInput, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise _refusal(f"{path} is damaged, or is not a take. Choose another song's folder.") from error
    if take is None:
        raise _refusal(f"{path} is a take of version {record['version']}, from a newer Shoehorn. Update this one.")
    return take


def _refusal(message: str) -> BadInput:
    return BadInput(message, field="continue_from")


def _take_file(source: Path) -> Path:
    if not source.exists():
        raise _refusal(f'{source} does not exist. Set "continue_from" to an earlier song\'s folder.')
    if source.is_file() and source.suffix.lower() == ".safetensors":
        return source
    folder = source if source.is_dir() else source.parent
    try:
        result = read_json_object(folder / "result.json")
    except BadInput:
        result = {}
    outputs = result.get("outputs")
    is_listed = isinstance(outputs, list) and source.name in [*outputs, "result.json"]
    if source.is_file() and not is_listed:
        raise _refusal(
            f"{source} is not a song in the folder that Shoehorn made it in. Only those can be continued: "
            'give that folder, or give any other recording as "cover".'
        )
    path = folder / Path(str(result.get("take") or TAKE_FILE)).name
    if os.path.isfile(path):  # The name may be no name at all.
        return path
    if "audio_seconds" in result and "take" not in result:
        raise _refusal(
            f"{folder} holds a song from an older Shoehorn, which kept no tokens with it. "
            "Run its request again, and go on from that result."
        )
    raise _refusal(f'{folder} holds no {path.name[:80]}. Set "continue_from" to a finished song\'s folder.')


def _read(path: Path) -> tuple[dict[str, Any], Take | None]:
    tensors, metadata = read_safetensors(path)
    record = json.loads(metadata["take"])
    if record["version"] > FORMAT_VERSION:
        return record, None

    def values(name: str, type_name: str, dtype: str) -> NDArray[Any]:
        if tensors[name].type != type_name or tensors[name].count > CONTEXT * LATENT_DIM:
            raise ValueError(name)
        return np.frombuffer(tensors[name].read_bytes(), dtype)

    score = values("score", "I32", "<i4")
    codes = values("codes", "I32", "<i4")
    latents = values("latents", "F32", "<f4").reshape(len(codes), LATENT_DIM)
    are_tokens = ((score >= 0) & (score < TEXT_TOKENS)).all() and ((codes >= 0) & (codes < CODES)).all()
    fields = {name: record["request"][name] for name in REMEMBERED}
    if not (are_tokens and len(codes) and np.isfinite(latents).all() and isinstance(fields["config"], dict)):
        raise ValueError("its values are out of range")
    return record, Take(
        SongRequest.checked(fields | {"model": ""}),
        [str(name) for name in record["loras"]],
        Written(score.tolist(), bool(record["truncated"]["abc"])),
        Written((codes + FIRST_CODE).tolist(), bool(record["truncated"]["semantic"])),
        latents,
    )
