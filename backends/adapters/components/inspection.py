"""Reads a network's config from its tensors' shapes, and checks that none is missing."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from backends.adapters.components.component import Component, ConfigT
from backends.adapters.recognition import what_instead
from backends.adapters.resolver import own_file
from backends.engine.weights.reader import WeightFile, lacking, open_weights, take_weights
from backends.engine.weights.stored import Shape, Weights
from backends.errors import BadInput
from backends.files import read_json_object

MAX_LAYERS = 1000


class Inspection:
    """A weight file's tensors under our names. Refuses a file in which no name matches `mark`.

    `usual` are the names in a published size of the network, which tell a partial copy from another layout.
    """

    def __init__(
        self, file: WeightFile, rename: Callable[[str], str], field: str, kind: str, mark: str, usual: Iterable[str]
    ) -> None:
        self._usual = usual
        self.file = file
        self.path = file.path
        self.weights = {rename(name): weight for name, weight in file.weights.items()}
        _require_mark(file, self.weights, field, kind, mark)

    def shape(self, name: str, dimensions: int) -> Shape:
        """A tensor's shape, which has at least so many dimensions."""
        if name not in self.weights:
            kinds = {re.sub(r"\d+", "", usual) for usual in self._usual}
            raise lacking(self.path, [name], [own for own in self.weights if re.sub(r"\d+", "", own) not in kinds])
        shape = self.weights[name].shape
        if len(shape) < dimensions or 0 in shape:
            raise BadInput(f"{self.path} is damaged: {name} has the shape {list(shape)}. Download it again.")
        return shape

    def count(self, pattern: str) -> int:
        """One more than the highest number that `pattern` captures in a name."""
        return 1 + max((int(match[1]) for name in self.weights if (match := re.match(pattern, name))), default=0)

    def component(self, config: ConfigT, shapes: dict[str, Shape]) -> Component[ConfigT]:
        """The network, after checking that the file has all of `shapes`."""
        weights = take_weights(self.path, self.weights, shapes)
        return Component(config, weights, self.file, tuple(name for name in self.weights if name not in shapes))


def open_as(path: Path, field: str, kind: str, mark: str) -> WeightFile:
    """A file that the request names in `field`. Refuses one in which no tensor's name matches `mark`."""
    file = open_weights(own_file(path, field))
    _require_mark(file, file.weights, field, kind, mark)
    return file


def _require_mark(file: WeightFile, names: Iterable[str], field: str, kind: str, mark: str) -> None:
    if not any(re.search(mark, name) for name in names):
        found = what_instead(file)
        raise BadInput(
            f'{file.path} is not {kind}, which "{field}" must be. {f"It is {found}. " if found else ""}'
            "Check which file goes in which field."
        )


def check_layers(path: Path, unused: Weights, model: str, is_in_checkpoint: bool = False) -> list[str]:
    """Refuses a file whose `unused` tensors include a layer, which makes it another model.

    A checkpoint's own transformer only gets a notice, since its config says which model it is.
    """
    layers = [name[:200] for name, weight in unused.items() if name.endswith("weight") and len(weight.shape) > 1]
    if layers and not is_in_checkpoint:
        raise BadInput(
            f"{path} is a model built on {model}, with layers that Shoehorn cannot run, such as {layers[0]}. "
            "Use a plain file of that model."
        )
    return [f"{path} has {len(layers)} layers that its config does not use, such as {layers[0]}."] if layers else []


def configured(config: ConfigT, config_path: Path | None, fields: dict[str, str]) -> ConfigT:
    """`config` with a config file's values in place of those read from the tensors."""
    values = read_json_object(config_path) if config_path else {}
    changes: dict[str, Any] = {}
    for field, key in fields.items():
        value = values.get(key)
        current = getattr(config, field)
        if value is None:
            continue
        if isinstance(current, tuple):
            valid = isinstance(value, list) and len(value) == len(current)
            valid = valid and all(type(item) in (int, float) for item in value)
        else:
            valid = type(value) is type(current) and 0 < value <= (MAX_LAYERS if field == "layers" else 1 << 20)
        if not valid:
            raise BadInput(
                f'{config_path} has a "{key}" that does not suit its weights. Download the checkpoint again.'
            )
        changes[field] = tuple(value) if isinstance(value, list) else value
    return replace(config, **changes)  # type: ignore[type-var]
