"""A family's clip as one shot of a film: given the end of the shot before, and handing on only its new frames."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from backends.adapters.contract import Download
from backends.adapters.phases import Phases
from backends.adapters.steps import MadeClip, Media, Sink, Step, StepRun
from backends.adapters.video.colour import ColourHold
from backends.adapters.video.request import VideoRequest
from backends.media.images import load_image
from backends.media.sound import Sound
from backends.media.video import Frame


@dataclass(frozen=True)
class ShotInputs:
    """What a clip gets from its film. All frames have the clip's size."""

    carried: Sequence[Frame] = ()
    """The film's last frames so far, with which the clip opens."""
    anchor: Callable[[], Frame] | None = None
    """Reads the picture that its scene began with."""
    latents_file: Path | None = None
    """Of the shot before."""
    restyled: Callable[[], Iterator[Frame]] | None = None
    """Reads the footage that it restyles, a frame for each of its own."""


NO_INPUTS = ShotInputs()


class ClipStep(Step, Protocol):
    """A family's step for one clip. It writes all its frames, the carried ones too."""

    @property
    def request(self) -> VideoRequest:
        """With every default filled in."""

    @property
    def carried_frames(self) -> int:
        """How many it opens with. 0 unless it continues."""

    def start(self, given: StepRun, inputs: ShotInputs = NO_INPUTS) -> Any: ...


@dataclass(frozen=True)
class Scene:
    """A run of shots with no cut."""

    first_clip: int
    """Its place among the chain's clips."""
    picture: Path | None = None
    is_source: bool = False
    """Whether it begins with the request's `video`."""


@dataclass(frozen=True)
class ShotStep:
    """A `Step`."""

    clip: ClipStep
    weights: str
    """Its clip's `weights_key`, which is slow to ask for again and again."""
    kept: range
    """Those of the clip's frames that go into the film."""
    first_frame: int
    """The film's number for the first of them."""
    scene: Scene
    holds_colour: bool
    restyled: MadeClip | None = None
    """The whole film's footage."""
    own_notices: Sequence[str] = ()

    @property
    def media(self) -> Media:
        return replace(self.clip.media, frames=len(self.kept))

    @property
    def notices(self) -> Sequence[str]:
        return [*self.own_notices, *self.clip.notices]

    @property
    def downloads(self) -> Sequence[Download]:
        return self.clip.downloads

    def require_tools(self) -> None:
        """As its clip."""
        self.clip.require_tools()

    def weights_key(self) -> str:
        """As its clip."""
        return self.weights

    def lossy(self, quantization: str) -> Sequence[str]:
        """As its clip."""
        return self.clip.lossy(quantization)

    def phases(self, quantization: str, dtype: str) -> Phases[Any]:
        """As its clip."""
        return self.clip.phases(quantization, dtype)

    def start(self, given: StepRun) -> Any:
        """The clip's pipeline, writing through a sink that trims and corrects."""
        carried = _last_frames(given.earlier, self.clip.carried_frames)
        inputs = ShotInputs(
            carried,
            anchor=(lambda: self._anchor(given.earlier)) if carried else None,
            latents_file=given.source.latents_file if carried else None,
            restyled=self._footage if self.restyled else None,
        )
        return self.clip.start(replace(given, sink=_ShotSink(self, carried, given.sink), earlier=()), inputs)

    def _anchor(self, earlier: Sequence[MadeClip]) -> Frame:
        if self.scene.picture:
            return np.array(load_image(self.scene.picture, self.media.size, crop=True))
        first = earlier[self.scene.first_clip]
        # A video may hold other scenes before its last.
        [frame] = first.store.frames([first.media.frames - 1 if self.scene.is_source else 0])
        return frame

    def _footage(self) -> Iterator[Frame]:
        """Its last frame is repeated up to a length that the model takes."""
        assert self.restyled
        start = self.first_frame - self.kept.start
        last = self.restyled.media.frames - 1
        return self.restyled.store.frames([min(start + index, last) for index in range(self.clip.media.frames)])


def _last_frames(clips: Sequence[MadeClip], count: int) -> list[Frame]:
    """A short shot may have fewer than the next one needs."""
    frames: list[Frame] = []
    for clip in reversed(clips):
        if len(frames) < count:
            frames[:0] = clip.frames(max(0, clip.media.frames - count + len(frames)))
    return frames


@dataclass(frozen=True)
class _ShotSink:
    shot: ShotStep
    carried: Sequence[Frame]
    onward: Sink
    done: int = 0
    """The colour hold must see the shot from its start."""

    def write(self, frames: Iterable[Frame], sound: Sound | None = None, first: int = 0) -> list[Path]:
        if sound:
            media = self.shot.media
            sound = replace(sound, start=sound.start + self.shot.kept.start / media.fps, seconds=media.seconds)
        held = self._held(iter(frames)) if self.shot.holds_colour else frames
        # Not `islice`: the decoder must come to its end inside its phase.
        return self.onward.write((frame for index, frame in enumerate(held) if index in self.shot.kept), sound)

    def _held(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        *_, remade = itertools.islice(frames, len(self.carried))
        yield from self.carried
        yield from map(ColourHold(self.carried[-1], remade), frames)
