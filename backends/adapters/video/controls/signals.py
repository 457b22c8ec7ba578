"""A job's controls and masks: where each comes from, and the folder of frames that it is cached as."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from backends.adapters.video.controls.measured import METRES, depth_range, has_deep_frames
from backends.adapters.video.controls.request import Control, ControlFields, Depth, Edge, Seg, Vis
from backends.adapters.video.controls.timeline import (
    NUMBERS_ADVICE,
    Track,
    companion_track,
    holds_numbers,
    mask_track,
    narrow_levels,
    open_supplied,
)
from backends.errors import BadInput
from backends.files import digest, fingerprint
from backends.units import GIB

FORMAT_VERSION = 2
CACHE_BYTES = 16 * GIB
PROMPT_WORDS = 128
LITTLE_RANGE = 64
"""Of 256 levels. The models were trained on controls that use them all."""
ESTIMATORS_OF = {"depth": ("depth",), "seg": ("detector", "tracker"), "mask": ("detector", "tracker")}


@dataclass(frozen=True)
class Signal:
    kind: str
    """A control's name, or "mask"."""
    supplied: Track | None
    setting: str
    """A level for edge and vis, and what to look for in seg and a mask."""
    folder: Path
    holds_numbers: bool = False
    """Whether the supplied pixels are distances or class numbers."""
    depth_range: tuple[float, float] | None = None
    """Metric depth's nearest and farthest, over the whole clip."""

    @property
    def estimators(self) -> tuple[str, ...]:
        return () if self.supplied else ESTIMATORS_OF.get(self.kind, ())

    @property
    def is_still(self) -> bool:
        return self.supplied is not None and len(self.supplied.picks) == 1


@dataclass(frozen=True)
class Signals:
    controls: dict[str, Signal] = field(default_factory=dict)
    masks: dict[str, Signal] = field(default_factory=dict)

    def to_make(self) -> list[Signal]:
        """Those that are not cached, each once."""
        return list({each.folder: each for each in self.all() if not each.folder.is_dir()}.values())

    def all(self) -> list[Signal]:
        """The controls, then the masks."""
        return list(self.named().values())

    def named(self) -> dict[str, Signal]:
        """By the names that they are exported under."""
        controls = {f"control_{name}": signal for name, signal in self.controls.items()}
        return controls | {f"mask_{name}": signal for name, signal in self.masks.items()}


def find_signals(
    request: ControlFields, source: Track, cache: Path, estimator: Callable[[str], Path | None]
) -> tuple[Signals, list[str]]:
    """Checks what the request supplies, and names each signal's place in the cache. Also returns notices."""

    def folder(kind: str, inputs: object) -> Path:
        key = digest(FORMAT_VERSION, kind, inputs, request.width, request.height, request.fit)
        return cache / "controls" / f"{kind}-{key}"

    def computed(kind: str, setting: str) -> Signal:
        models = [fingerprint(filter(None, [estimator(name)])) for name in ESTIMATORS_OF.get(kind, ())]
        inputs = [source.only(request.frame).key, request.camera, request.normalize_brightness, setting, models]
        if kind == "vis" and not request.antialiases_blur:
            inputs.append("aliased")
        return Signal(kind, None, setting, folder(kind, inputs))

    def supplied(kind: str, whole: Track, is_measured: bool = False) -> Signal:
        track = whole.only(request.frame)
        distances = depth_range(whole.footage, whole.picks) if is_measured and kind == "depth" else None
        inputs: list[object] = [track.key, request.recipe]
        if request.recipe == "diffusers":
            inputs.append(request.reference_filter)
        if is_measured:
            inputs.append(["measured", distances])
        return Signal(kind, track, "", folder(kind, inputs), is_measured, distances)

    signals = Signals()
    notices: list[str] = []
    for name, control in request.used_controls.items():
        if control.video:
            track, pairing = companion_track(open_supplied(name, control), f"controls.{name}.video", source)
            signals.controls[name] = supplied(name, track, holds_numbers(control))
            notices += pairing + _range_notices(control, signals.controls[name], track)
        else:
            signals.controls[name] = computed(name, _setting(control, request))
        if control.mask:
            track, pairing = mask_track(control.mask, f"controls.{name}.mask", source)
            signals.masks[name] = supplied("mask", track)
            notices += pairing
        elif control.mask_prompt:
            signals.masks[name] = computed("mask", control.mask_prompt)
    return signals, notices


def _range_notices(control: Control, signal: Signal, track: Track) -> list[str]:
    subject = f'"controls.{signal.kind}.video"'
    if signal.depth_range and isinstance(control, Depth) and control.units:
        nearest, farthest = (float(f"{each * METRES[control.units]:.3g}") for each in signal.depth_range)
        return [f"{subject} runs from {nearest:,g} m, which becomes white, to {farthest:,g} m. Holes count as far."]
    if signal.holds_numbers:
        return []
    advice = NUMBERS_ADVICE.get(signal.kind, "")
    if levels := narrow_levels(track, LITTLE_RANGE):
        return [
            f"{subject} uses little of its range: only levels {levels[0]} to {levels[1]} of 255. The model will hardly "
            f"follow it. {advice}".rstrip()
        ]
    if signal.kind == "depth" and has_deep_frames(track.footage, signal.folder.name):  # That name follows its files.
        return [f"{subject} has more than 8 bits, and is read as a picture in which white is near. {advice}"]
    return []


def _setting(control: Control, request: ControlFields) -> str:
    if isinstance(control, Edge):
        return control.threshold
    if isinstance(control, Vis):
        return control.strength
    if not isinstance(control, Seg):
        return ""
    wanted = " ".join((control.prompt or request.prompt).split()[:PROMPT_WORDS])
    if not wanted:
        raise BadInput('The seg control needs to know what to look for. Name the objects in "prompt".')
    return wanted
