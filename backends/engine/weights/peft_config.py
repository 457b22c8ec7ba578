"""The scale of a LoRA that peft or diffusers saved, which is in its config and not among its tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.engine.weights.reader import WeightFile
from backends.errors import BadInput
from backends.files import parse_json, read_json_object

HEADER_KEY = "lora_adapter_metadata"
SIDE_FILE = "adapter_config.json"
PEFT_DEFAULT = 8
"""Of both alpha and the rank."""
MAX_PATTERNS = 2000
MAX_REPEATS = 3
"""In one pattern, which is a regular expression from a downloaded file and must not take long to match."""

Patterns = tuple[tuple[re.Pattern[str], float], ...]


@dataclass(frozen=True)
class PeftConfig:
    """The alpha and rank of one adapter, with their exceptions by module."""

    alpha: float
    rank: float
    is_rank_stabilized: bool
    alpha_patterns: Patterns
    rank_patterns: Patterns

    def scale(self, module: str, rank: int | None) -> float:
        """What peft multiplies a module's update by. `rank` is its tensors', if they have one."""
        divisor = rank or _first_match(self.rank_patterns, module, self.rank)
        alpha = _first_match(self.alpha_patterns, module, self.alpha)
        return alpha / (math.sqrt(divisor) if self.is_rank_stabilized else divisor)


def _first_match(patterns: Patterns, module: str, default: float) -> float:
    return next((value for pattern, value in patterns if pattern.fullmatch(module)), default)


def side_file(path: Path) -> Path | None:
    """The config in the LoRA's folder, unless it could as well be another LoRA's."""
    if path.is_dir():
        return path / SIDE_FILE if (path / SIDE_FILE).is_file() else None
    config = path.with_name(SIDE_FILE)
    if not config.is_file():
        return None
    others = [each for each in path.parent.iterdir() if each.suffix.lower() == ".safetensors" and each != path]
    return config if path.stem.lower() == "adapter_model" or not others else None


def read_peft_configs(file: WeightFile) -> dict[str, PeftConfig]:
    """By the start of the keys that each is for. diffusers keeps one for each network of a pipeline."""
    if HEADER_KEY in file.metadata:
        source = f"The {HEADER_KEY} of {file.path}"
        values = parse_json(str(file.metadata[HEADER_KEY]), source)
    elif config := side_file(file.path):
        source = str(config)
        values = read_json_object(config)
    else:
        return {}
    try:
        networks: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            network, dot, name = key.rpartition(".")
            networks.setdefault(network + dot, {})[name] = value
        stated = {"lora_alpha", "alpha", "r"}
        return {network: _config(settings) for network, settings in networks.items() if stated & settings.keys()}
    except (ValueError, TypeError, AttributeError, OverflowError, re.error) as error:
        raise BadInput(f"{source} gives a scale that Shoehorn cannot read ({error}). Use another copy.") from error


def _config(settings: Mapping[str, Any]) -> PeftConfig:
    return PeftConfig(
        alpha=_number(settings.get("lora_alpha", settings.get("alpha", PEFT_DEFAULT))),
        rank=_rank(settings.get("r", settings.get("rank", PEFT_DEFAULT))),
        is_rank_stabilized=bool(settings.get("use_rslora")),
        alpha_patterns=tuple((key, _number(value)) for key, value in _patterns(settings.get("alpha_pattern"))),
        rank_patterns=tuple((key, _rank(value)) for key, value in _patterns(settings.get("rank_pattern"))),
    )


def _number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{str(value)[:40]} is not a number")
    return float(value)


def _rank(value: object) -> float:
    return max(1.0, _number(value))


def _patterns(values: Mapping[str, Any] | None) -> list[tuple[re.Pattern[str], Any]]:
    values = values or {}
    if len(values) > MAX_PATTERNS:
        raise ValueError(f"over {MAX_PATTERNS:,} patterns")
    for key in values:
        if len(key) > 300 or re.search(r"\)[*+{]", key) or len(re.findall(r"[*+{?]", key)) > MAX_REPEATS:
            raise ValueError(f"the pattern {key[:80]} is too intricate")
    return [(re.compile(rf"(?:.*\.)?(?:{key})"), value) for key, value in values.items()]
