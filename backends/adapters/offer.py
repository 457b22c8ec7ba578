"""A model as one of the page's tabs lists it. The same model may do another job in another tab."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.media.footage import Footage


@dataclass(frozen=True)
class Offer:
    """The form is that of the model's request, as its fields' `Shown` describe it."""

    tab: str
    """"video", "transfer" or "music"."""
    model: str
    purpose: str
    """What it is for, in a few plain words."""
    button: str = "Generate"
    start: Mapping[str, Any] = field(default_factory=dict)
    """Fields that are sent under whatever the user sets."""
    leaves_out: Collection[str] = ()
    """Fields that have no control in this tab, by their path, such as "files.vae". "recipe=svi" names one choice."""
    needs: Collection[str | tuple[str, ...]] = ("prompt",)
    """Fields that the user must fill before the button works. Of those in a tuple, any one will do."""
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """Widths and heights by name, wide side first. With any, the form offers shape, size and seconds."""
    rate: Callable[[Mapping[str, Any], Footage | None, float], float] = lambda _fields, _video, usual: usual
    """From the form's fields, its video and the recipe's rate: that of a job which is given no `fps`."""
    settled: Callable[[Mapping[str, Any]], Collection[str]] = lambda _: ()
    """Those of "width", "height" and "frames" that follow from the form's fields, and so are not offered."""
    longest_seconds: float | None = None
    """What it was trained on. For more, the page offers shots."""
    makes_images: bool = False
    examples: Sequence[Mapping[str, Any]] = ()
    """Fields to fill the form with. An empty stage shows each one's first text."""
    small_print: str = ""
    as_asked: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda _: {}
    """From a filled-in request, the form's fields that filling it in has turned into others."""
