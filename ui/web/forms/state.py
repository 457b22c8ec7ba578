"""What the browser holds, and sends with each call: a tab's draft, and the settings that all tabs share."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from backends.adapters.request import Speed
from backends.engine.planning.options import MAX_BUDGET_GIB, MemoryOptions
from backends.errors import BadInput
from backends.jobs.queue.studio import Studio
from backends.store.user_presets import NO_PRESET

Json = dict[str, Any]
MAX_TAKES = 8


class Draft(BaseModel):
    """Only what the user has set. The rest follows the preset and the recipe."""

    tab: Literal["video", "transfer", "music"]
    model: str = ""
    fields: Json = {}
    """A request's fields, with numbers as they were typed. Null leaves out one that would have a value."""
    shape: str = ""
    size: str = ""
    seconds: str = ""
    is_still: bool = False
    takes: int = Field(default=1, ge=1, le=MAX_TAKES)


class Settings(BaseModel):
    """The preset, the card and the panel's choices."""

    preset: str = NO_PRESET
    gpu: str | None = None
    speed: Speed = "exact"
    offload: str = "auto"
    quantization: str = "auto"
    budget: str = ""

    def options(self, studio: Studio) -> MemoryOptions:
        """What it leaves open is as on the command line."""
        budget_gib = positive_number(self.budget, "The VRAM budget", "budget", MAX_BUDGET_GIB)
        return replace(
            studio.options,
            preset=studio.presets.get(self.preset).options.preset,
            offload=self.offload,
            quantization=self.quantization,
            budget_gib=budget_gib,
            device=self.device(studio),
        )

    def device(self, studio: Studio) -> str | None:
        """The card that was picked, if there is a choice."""
        return self.gpu if self.gpu in studio.gpus else studio.options.device


def as_number(typed: object) -> object:
    """With a comma or a point. Anything else is left for the request to refuse."""
    if isinstance(typed, str):
        for kind in (int, float):
            with suppress(ValueError, OverflowError):
                if math.isfinite(number := kind(typed.replace(",", "."))):
                    return number
    return typed


def positive_number(typed: str, label: str, field: str, most: float) -> float | None:
    """None for an empty box."""
    if not typed.strip():
        return None
    number = as_number(typed)
    if not isinstance(number, int | float) or not 0 < number <= most:
        raise BadInput(f"{label} must be a number above 0, up to {most:g}. Correct it, or empty it.", field=field)
    return number


def as_typed(number: float | None) -> str:
    """What a box shows for a number."""
    return "" if number is None else f"{number:g}"
