"""Works out what each weight file in the added folders is, and remembers it until the file changes."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from backends.adapters import ADAPTERS
from backends.adapters.recognition import Recognised, what_instead
from backends.engine.weights.lora import kinds_of
from backends.engine.weights.lora_file import sort_keys
from backends.engine.weights.reader import SHARD_NAME, WeightFile, open_weights
from backends.engine.weights.stored import Stamp, Weight, paths_of, stamp_of
from backends.errors import BadInput
from backends.files import write_json
from backends.store.lora_notes import trigger_words_in

FORMAT_VERSION = 1
"""Raised also when more files come to be recognised."""
TYPE_LABELS = {"F64": "FP64", "F32": "FP32", "F16": "FP16"}


@dataclass(frozen=True)
class Listed:
    """A weight file, a sharded one as its first shard, or a whole model's folder."""

    path: Path
    nbytes: int = 0
    kinds: tuple[str, ...] = ()
    """As in `Recognised`. Empty if it cannot be used."""
    models: tuple[str, ...] = ()
    title: str = ""
    encoding: str = ""
    expert: Literal["high", "low", "both"] | None = None
    has_experts: bool = False
    trigger_words: tuple[str, ...] = ()
    reason: str = ""
    """Why it cannot be used."""
    is_foreign: bool = False
    """Whether it is readable, and no family knows it."""

    @property
    def name(self) -> str:
        """With the folders that tell apart files that are all called alike."""
        if re.match(r"(diffusion_pytorch_|adapter_|(high|low)_noise_)?model[.-]", self.path.name):
            folder = self.path.parent
            is_part = re.fullmatch(r"transformer(_2)?|text_encoder|vae|(high|low)_noise_model", folder.name)
            return "/".join(self.path.parts[-3:-1] if is_part else self.path.parts[-2:])
        return self.path.name


class _Record(BaseModel):
    stamp: Stamp
    listed: Listed


class _Cache(BaseModel):
    version: int
    records: list[_Record]


def examine_all(paths: Iterable[Path], cache: Path) -> list[Listed]:
    """One entry for each file that is still there, and for each set of shards. Only headers are read."""
    known = _read_cache(cache)
    records: dict[Path, _Record] = {}
    seen: set[object] = set()
    for path in sorted(paths):
        try:
            stamp = stamp_of(path.stat())
        except OSError:
            continue
        shard = SHARD_NAME.fullmatch(path.name)
        identity = (path.parent.resolve(), shard[1]) if shard else path.resolve()
        if identity in seen:
            continue
        seen.add(identity)
        record = known.get(path)
        # The shard or index that was missing may have arrived since.
        is_current = record and record.stamp == stamp and not (shard and record.listed.reason)
        records[path] = record if record and is_current else _Record(stamp=stamp, listed=examine(path))
    if records != known:
        with suppress(OSError):  # Without it the headers are read again next time.
            write_json(cache, _Cache(version=FORMAT_VERSION, records=list(records.values())).model_dump(mode="json"))
    return [record.listed for record in records.values()]


def _read_cache(cache: Path) -> dict[Path, _Record]:
    try:
        stored = _Cache.model_validate_json(cache.read_bytes())
    except (OSError, ValidationError):
        return {}
    return {record.listed.path: record for record in stored.records} if stored.version == FORMAT_VERSION else {}


def examine(path: Path) -> Listed:
    """What a file is, or why it cannot be used."""
    listed = Listed(path)
    try:
        listed = replace(listed, nbytes=path.stat().st_size)
        file = open_weights(path)
        if found := next(filter(None, (adapter.recognise(file) for adapter in ADAPTERS)), None):
            return _usable(file, found)
    except (BadInput, OSError) as error:
        return replace(listed, reason=str(error).replace(str(path), path.name))
    return replace(listed, reason=f"{path.name} is {_foreign(file)}.", is_foreign=True)


def _foreign(file: WeightFile) -> str:
    instead = what_instead(file)
    if instead == "a LoRA":
        return "a LoRA for a model that Shoehorn does not run"
    if instead:
        return f"{instead}, which Shoehorn does not run"
    example = f". It has tensors such as {min(file.weights)[:100]}" if file.weights else ""
    return f"not a model that Shoehorn knows{example}"


def _usable(file: WeightFile, found: Recognised) -> Listed:
    is_lora = "lora" in found.kinds
    return Listed(
        path=file.path,
        nbytes=sum(path.stat().st_size for path in paths_of(file.weights)),
        kinds=found.kinds,
        models=found.models,
        title=found.title,
        encoding=next(iter(kinds_of(sort_keys(file))), "") if is_lora else _main_encoding(file),
        expert=found.expert,
        has_experts=found.has_experts,
        trigger_words=trigger_words_in(file.metadata) if is_lora else (),
    )


def _main_encoding(file: WeightFile) -> str:
    counts: Counter[str] = Counter()
    for weight in file.weights.values():
        counts[_encoding(weight)] += weight.count
    return counts.most_common(1)[0][0]


def _encoding(weight: Weight) -> str:
    if weight.rotation:
        return "int8 ConvRot"
    if weight.packing:
        return weight.packing if weight.packing == "int8" else weight.packing.upper()
    return TYPE_LABELS.get(weight.data.type, weight.data.type)
