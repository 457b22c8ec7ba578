"""GPU classes, generation recipes and examples, kept as TOML beside this loader."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class CardClass:
    """One card preset: its budgets, nominal speeds and default jobs."""

    name: str
    label: str
    vendor: str
    vram_gib: float
    budget_gib: float
    offload: str
    quantization: str
    tflops: float
    link_gb_per_second: float
    memory_gb_per_second: float
    ram_gib: float
    defaults: Mapping[str, Mapping[str, Any]] = field(hash=False)
    """Request fields for "video", "transfer" and "music": all but the prompt, the footage and the lyrics."""


@cache
def _read(path: Path) -> dict[str, Any]:
    table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return {key: value for key, value in table.items() if key != "version"}


@cache
def card_classes() -> dict[str, CardClass]:
    """By name: NVIDIA's first, from the smallest card up."""
    classes = [CardClass(name=path.stem, **_read(path)) for path in (FOLDER / "cards").glob("*.toml")]
    return {card.name: card for card in sorted(classes, key=lambda card: (card.vendor != "nvidia", card.vram_gib))}


def class_of(vendor: str, vram_gib: float) -> CardClass:
    """The vendor's largest class that the card fills, or its smallest."""
    classes = [card for card in card_classes().values() if card.vendor == vendor]
    # Drivers report a little less than the number on the box.
    return next((card for card in reversed(classes) if card.vram_gib <= vram_gib + 0.5), classes[0])


def recipe(family: str, name: str, case: str) -> dict[str, Any]:
    """A recipe's values, with those of its table for `case`, such as a model, on top."""
    table = _read(FOLDER / "recipes" / f"{family}.toml")[name]
    shared = {key: value for key, value in table.items() if not isinstance(value, dict)}
    return shared | dict(table.get(case, {}))


def song_examples() -> dict[str, dict[str, str]]:
    """The fields of each example, by its name."""
    return _read(FOLDER / "song_examples.toml")
