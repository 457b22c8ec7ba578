"""The steps that make a clip end where it begins."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import cv2
import numpy as np

from backends.adapters.steps import Media
from backends.adapters.video.finishing.step import FinishingStep, Frames, Turn
from backends.media.frame_store import FrameStore
from backends.media.sound import Sound

LEAST_FRAMES = 4
DISSOLVE_SECONDS = 1.0
CLICK_SECONDS = 0.03
"""A fade this short is not heard, but takes the click out of a cut in sound."""


@dataclass(frozen=True, kw_only=True)
class FadeLoop(FinishingStep):
    """The first frames are taken off the start, and the last ones dissolve into them."""

    name: ClassVar[str] = "loop"

    @property
    def overlap(self) -> int:
        """In frames: a second, or a quarter of a short clip."""
        return max(1, min(round(DISSOLVE_SECONDS * self.source.fps), self.source.frames // 4))

    @property
    def made(self) -> Media:
        return replace(self.source, frames=self.source.frames - self.overlap, cuts=())

    @property
    def notices(self) -> Sequence[str]:
        seconds = self.overlap / self.source.fps
        return [f"The loop is {seconds:.2g} s shorter than the clip, whose end dissolves into its start."]

    def frames(self, turn: Turn) -> Frames:
        """Reads the start a second time, so that no frames wait in memory."""
        clip = turn.given.source
        plain = self.media.frames - self.overlap
        frames = clip.frames(self.overlap + turn.first)
        yield from itertools.islice(frames, max(0, plain - turn.first))
        numbers = range(max(0, turn.first - plain), self.overlap)
        for number, ending, starting in zip(numbers, frames, clip.store.frames(numbers), strict=True):
            share = (number + 1) / (self.overlap + 1)
            yield np.asarray(cv2.addWeighted(ending, 1 - share, starting, share, 0), np.uint8)

    def sound_from(self, own: Sound) -> Sound:
        """It stays in step with the picture."""
        seconds = self.media.seconds
        start = own.start + self.overlap / self.source.fps
        return Sound(own.path, start, seconds, CLICK_SECONDS, CLICK_SECONDS, padded_to=seconds)


@dataclass(frozen=True, kw_only=True)
class BounceLoop(FinishingStep):
    """Forwards and then backwards, with neither end shown twice."""

    name: ClassVar[str] = "loop"

    @property
    def made(self) -> Media:
        return replace(self.source, frames=2 * self.source.frames - 2, has_sound=False, cuts=())

    @property
    def notices(self) -> Sequence[str]:
        if self.source.has_sound and not self.soundtrack:
            return ['A loop that bounces leaves out the clip\'s own sound. Give "finish.audio" for a soundtrack.']
        return ()

    def frames(self, turn: Turn) -> Frames:
        """A video file cannot be read backwards, so its frames are stored first."""
        clip = turn.given.source
        store = clip.store
        if not isinstance(store, FrameStore):
            store = FrameStore(turn.given.scratch / "source")
            store.fill(lambda done: self._unpacked(turn, done))
        order = [*range(self.source.frames), *range(self.source.frames - 2, 0, -1)]
        yield from store.frames(order[turn.first :])

    def sound_from(self, own: Sound) -> None:
        """Half of it would run backwards."""

    def _unpacked(self, turn: Turn, done: int) -> Frames:
        for frame in turn.given.source.frames(done):
            turn.phase.report(0.0, "reading the clip")
            yield frame
