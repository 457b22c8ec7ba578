"""A job's controls and masks: where each comes from, and the folder of frames that it is cached as."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from backends.adapters.request import given
from backends.adapters.transfer.request import Control, Edge, Seg, TransferRequest, Vis
from backends.adapters.transfer.timeline import Track, companion_track, mask_track
from backends.errors import BadInput
from backends.files import digest, fingerprint
from backends.units import GIB

FORMAT_VERSION = 2
CACHE_BYTES = 16 * GIB
PROMPT_WORDS = 128
ESTIMATORS_OF = {"depth": ("depth",), "seg": ("detector", "tracker"), "mask": ("detector", "tracker")}


@dataclass(frozen=True)
class Signal:
    kind: str
    """A control's name, or "mask"."""
    supplied: Track | None
    setting: str
    """A level for edge and vis, and what to look for in seg and a mask."""
    folder: Path

    @property
    def estimators(self) -> tuple[str, ...]:
        return () if self.supplied else ESTIMATORS_OF.get(self.kind, ())


@dataclass(frozen=True)
class Signals:
    controls: dict[str, Signal]
    masks: dict[str, Signal]

    def to_make(self) -> list[Signal]:
        return list({each.folder: each for each in self.all() if not each.folder.is_dir()}.values())

    def all(self) -> list[Signal]:
        return list(self.named().values())

    def named(self) -> dict[str, Signal]:
        """By the names that they are exported under."""
        controls = {f"control_{name}": signal for name, signal in self.controls.items()}
        return controls | {f"mask_{name}": signal for name, signal in self.masks.items()}


def find_signals(
    request: TransferRequest, source: Track, cache: Path, estimator: Callable[[str], Path | None]
) -> Signals:
    def signal(kind: str, supplied: Track | None, setting: str) -> Signal:
        if supplied:
            supplied = supplied.only(request.frame)
            inputs: object = supplied.key, request.recipe
        else:
            models = [fingerprint(filter(None, [estimator(name)])) for name in ESTIMATORS_OF.get(kind, ())]
            inputs = source.only(request.frame).key, request.camera, request.normalize_brightness, setting, models
        key = digest(FORMAT_VERSION, kind, inputs, request.width, request.height, request.fit)
        return Signal(kind, supplied, setting, cache / "controls" / f"{kind}-{key}")

    controls, masks = {}, {}
    for name, control in request.used_controls.items():
        supplied = companion_track(control.video, f"controls.{name}.video", source) if control.video else None
        controls[name] = signal(name, supplied, "" if supplied else _setting(control, request))
        if control.mask:
            masks[name] = signal("mask", mask_track(control.mask, f"controls.{name}.mask", source), "")
        elif control.mask_prompt:
            masks[name] = signal("mask", None, control.mask_prompt)
    return Signals(controls, masks)


def _setting(control: Control, request: TransferRequest) -> str:
    if isinstance(control, Seg):
        wanted = " ".join((control.prompt or request.prompt).split()[:PROMPT_WORDS])
        if not wanted:
            raise BadInput('The seg control needs to know what to look for. Name the objects in "prompt".')
        return wanted
    return str(
        given(control.threshold if isinstance(control, Edge) else control.strength if isinstance(control, Vis) else "")
    )
