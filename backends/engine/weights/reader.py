"""Describes a weight file, or a folder of shards, without reading its weights."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from backends.engine.weights.encodings import gather_weights, is_scale_name
from backends.engine.weights.gguf_file import MAGIC, read_gguf
from backends.engine.weights.safetensors_file import read_safetensors
from backends.engine.weights.stored import Shape, StoredTensor, Weight, Weights, stamp_of, under
from backends.engine.weights.torch_file import is_torch_file, read_torch_file
from backends.errors import BadInput
from backends.files import fingerprint, read_json_object

PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl")
SHARD_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}(\.safetensors)", re.IGNORECASE)

Header = tuple[dict[str, StoredTensor], dict[str, Any]]
"""A file's tensors and its metadata."""


@dataclass(frozen=True, eq=False)
class WeightFile:
    """`open_weights` gives the same object while a file is unchanged, so what follows from one can be cached."""

    path: Path
    weights: Weights
    metadata: dict[str, Any]

    def part(self, prefix: str) -> "WeightFile":
        """One network of an all-in-one file: the weights whose names start with `prefix`, named without it."""
        return replace(self, weights=under(self.weights, prefix))


def open_weights(path: Path) -> WeightFile:
    """A safetensors, GGUF or `torch.save` file, or a folder of shards. One shard stands for all of its index."""
    with _naming_unreadable(path):
        shards = _shards_in(path) if path.is_dir() else _with_other_shards(path)
        return _describe(path, shards, _read_header, fingerprint(shards))


def open_torch_weights(path: Path) -> WeightFile:
    """For a model that is published only as `torch.save` wrote it."""
    with _naming_unreadable(path):
        return _describe(path, (path,), _read_torch_header, fingerprint([path]))


@contextmanager
def _naming_unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error


@lru_cache(maxsize=128)  # A request's networks and its LoRAs.
def _describe(path: Path, shards: tuple[Path, ...], read: Callable[[Path], Header], _fingerprint: str) -> WeightFile:
    tensors: dict[str, StoredTensor] = {}
    metadata: dict[str, Any] = {}
    for shard in shards:
        stamp = stamp_of(shard.stat())  # Before the header, so that no later file can pass for the one described.
        shard_tensors, shard_metadata = read(shard)
        tensors |= {name: replace(tensor, stamp=stamp) for name, tensor in shard_tensors.items()}
        metadata |= shard_metadata
    return WeightFile(path, gather_weights(path, tensors, metadata), metadata)


def _first_bytes(path: Path) -> bytes:
    """Refuses what a download has left in place of a file."""
    with path.open("rb") as file:
        start = file.read(24)
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` or download it.")
    if not any(start):
        raise BadInput(f"{path} is empty or unfinished. Download it again.")
    return start


def _read_header(path: Path) -> Header:
    start = _first_bytes(path)
    if start.startswith(MAGIC):
        return read_gguf(path)
    if start[8:9] == b"{":
        return read_safetensors(path)
    if is_torch_file(start):
        return read_torch_file(path), {}
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise BadInput(
            f"{path} is a bare pickle, which cannot be read without running its code. "
            "Use the .safetensors or .gguf edition of these weights."
        )
    return read_safetensors(path)


def _read_torch_header(path: Path) -> Header:
    _first_bytes(path)
    return read_torch_file(path), {}


def _with_other_shards(path: Path) -> tuple[Path, ...]:
    match = SHARD_NAME.fullmatch(path.name)
    if match is None or not path.exists():
        return (path,)
    index = path.with_name(f"{match[1]}{match[2]}.index.json")
    if not index.is_file():
        raise BadInput(f"{path} is one shard of several, and {index.name} is not beside it. Download that too.")
    return _shards_named_by(index)


def _shards_in(folder: Path) -> tuple[Path, ...]:
    # The shortest name is the main edition; the others carry a variant such as ".fp16".
    entries = sorted(folder.iterdir(), key=lambda entry: (len(entry.name), entry.name))
    entries = [entry for entry in entries if not entry.name.startswith(".")]
    for index in entries:
        if ".safetensors.index" in index.name.lower():
            return _shards_named_by(index)
    for entry in entries:
        if entry.suffix.lower() == ".safetensors":
            if "-of-" in entry.name:
                raise BadInput(f"{folder} has shards but no .safetensors.index.json. Download it again.")
            return (entry,)
    raise BadInput(f"{folder} holds no .safetensors weights. Download the checkpoint again.")


def _shards_named_by(index: Path) -> tuple[Path, ...]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BadInput(f"{index} has no weight_map. Download it again.")
    shards = tuple(sorted({index.parent / Path(str(name)).name for name in weight_map.values()}))
    for shard in shards:
        if not os.path.isfile(shard):
            raise BadInput(f"{shard} is missing, though {index.name} lists it. Download it again.")
    return shards


def take_weights(path: Path, weights: Weights, expected: dict[str, Shape]) -> dict[str, Weight]:
    """The model's weights in its own shapes. Refuses a file that lacks one or has one of another size."""
    others = [name for name in weights if name not in expected]
    if missing := [name for name in expected if name not in weights]:
        raise lacking(path, missing, others if _is_a_kind_missing(missing, weights) else [])
    scales = [name for name in others if is_scale_name(name)]
    if scales and any(weights[name].packing == "fp8" and not weights[name].scale for name in expected):
        raise BadInput(
            f"{path} has FP8 weights, and a scale under a name that Shoehorn does not know ({scales[0][:200]}). "
            "Use another edition of the model."
        )
    for name, shape in expected.items():
        weight = weights[name]
        # GGUF writers drop dimensions of one.
        if [side for side in weight.shape if side != 1] != [side for side in shape if side != 1]:
            raise BadInput(
                f"{path} does not match the model: {name} is {json.dumps(weight.shape)} where "
                f"{json.dumps(shape)} is needed. Use the file made for this model."
            )
        if not weight.is_readable:
            raise BadInput(
                f"{path} stores {name} as {weight.data.type} with no scale that Shoehorn knows. "
                "Use a 16-bit, FP8, NF4 or GGUF edition of the model."
            )
    return {name: replace(weights[name], shape=shape) for name, shape in expected.items()}


def lacking(path: Path, missing: list[str], unknown: list[str]) -> BadInput:
    """The error for a file without some tensors. If it holds `unknown` ones in their place, it is whole."""
    more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
    names = ", ".join(missing[:3]) + more
    if not unknown:
        return BadInput(f"{path} is incomplete: it lacks {names}. Download it again.")
    return BadInput(
        f"{path} is another model, or is in a layout that Shoehorn does not know: it lacks {names}, and has "
        f"others, such as {unknown[0][:200]}. Use a file made for this model."
    )


def _is_a_kind_missing(missing: list[str], weights: Weights) -> bool:
    """Whether some tensor is absent from every block, which is how another layout differs from a partial copy."""
    kinds = {re.sub(r"\d+", "", name) for name in weights}
    return any(re.sub(r"\d+", "", name) not in kinds for name in missing)
