"""Makes one safetensors file of a few tensors of a sharded checkpoint, without fetching the rest of its shards."""

import json
import math
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from backends.adapters.contract import HubTensors
from backends.engine.weights.safetensors_file import MAX_HEADER_BYTES, safetensors_header
from backends.engine.weights.stored import Shape, bytes_of
from backends.errors import BadInput, JobFailed
from backends.files import read_json_object, replacing
from backends.units import MIB

FORMAT_VERSION = 1
PIECE_BYTES = 8 * MIB
"""A dropped connection loses at most this much."""

ReadRange = Callable[[str, int, int], bytes]
"""From a file's name in the repository, a start and a stop."""


@dataclass(frozen=True)
class _Place:
    shard: str
    start: int
    stop: int
    type_name: str
    shape: Shape


def write_tensors(
    download: HubTensors, index: Path, path: Path, read: ReadRange, report: Callable[[str], None]
) -> None:
    """Writes `path`, whole or not at all. A tensor that the repository lacks is refused before any is fetched."""
    places = _places(download, index, read)
    total = sum(place.stop - place.start for place in places.values())
    tensors = {name: (place.type_name, place.shape) for name, place in places.items()}
    header = safetensors_header(tensors, {"version": str(FORMAT_VERSION), "source": download.repo})
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(header)
        for place in places.values():
            for start in range(place.start, place.stop, PIECE_BYTES):
                report(f"{(file.tell() - len(header)) / 1e6:.0f} of {total / 1e6:.0f} MB")
                file.write(read(place.shard, start, min(start + PIECE_BYTES, place.stop)))


def _places(download: HubTensors, index: Path, read: ReadRange) -> dict[str, _Place]:
    weight_map = read_json_object(index).get("weight_map")
    shards = weight_map if isinstance(weight_map, dict) else {}
    if missing := [name for name in download.tensors if name not in shards]:
        raise BadInput(f'{download.repo} has no {", ".join(missing[:3])}. Set "checkpoint" to an edition that has.')
    places: dict[str, _Place] = {}
    for shard in dict.fromkeys(str(shards[name]) for name in download.tensors):
        names = [name for name in download.tensors if str(shards[name]) == shard]
        beside_index = posixpath.join(posixpath.dirname(download.index), posixpath.basename(shard))
        try:
            places |= _places_in(beside_index, names, read)
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise JobFailed(
                f"{beside_index[:200]} of {download.repo} does not match its index. Check HF_ENDPOINT, and any proxy."
            ) from error
    return places


def _places_in(shard: str, names: list[str], read: ReadRange) -> dict[str, _Place]:
    length = int.from_bytes(read(shard, 0, 8), "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise ValueError(length)
    header = json.loads(read(shard, 8, 8 + length))
    places = {}
    for name in names:
        entry = header[name]
        start, stop = (8 + length + int(offset) for offset in entry["data_offsets"])
        shape = tuple(map(int, entry["shape"]))
        if start < 8 + length or stop - start != bytes_of(entry["dtype"], math.prod(shape)):
            raise ValueError(name)
        places[name] = _Place(shard, start, stop, entry["dtype"], shape)
    return places
