"""The step that brings a clip to another frame rate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from backends.adapters.steps import MadeClip, Media
from backends.adapters.video.finishing.methods import Method, network_dtype
from backends.adapters.video.finishing.rife_config import RifeConfig, rife_setup
from backends.adapters.video.finishing.step import FinishingStep, Frames, Turn, pixels_of
from backends.adapters.video.finishing.timeline import Span, Timeline, spans
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.modules import module_estimate
from backends.engine.planning.work import Work
from backends.engine.weights.stored import TYPE_OF_DTYPE
from backends.media.cuts import find_cuts
from backends.media.flow import Motion, working_size
from backends.media.video import Frame
from backends.threads import THREADS, mapped

CUT_SEARCH_COST = 15_000
"""For a frame, in the unit of `Work.host_pixels`."""
MATCHING_COST = 4.0
WARPING_COST = 0.4
"""Optical flow's, for a pixel of its working size and of the frame, in the unit of `Work.saved_pixels`."""
MATCHING_BYTES = 160
WARPING_BYTES = 56
"""For such a pixel, on each thread."""


@dataclass(frozen=True, kw_only=True)
class Interpolate(FinishingStep):
    """Frames that fall on one of the source's are that frame. No frame is a blend of two scenes."""

    name: ClassVar[str] = "interpolate"
    timeline: Timeline
    method: Method[RifeConfig]
    follows_upscale: bool = False

    @cached_property
    def made(self) -> Media:
        cuts = tuple(map(self.timeline.first_from, self.source.cuts))
        return replace(self.source, frames=self.timeline.frames, fps=self.timeline.fps, cuts=cuts)

    def estimate(self, dtype: str) -> PhaseDemand:
        """RIFE's on the device, or optical flow's on the host's threads."""
        new_frames = self.timeline.new_frames
        searching = Work(host_pixels=CUT_SEARCH_COST * self.source.frames)
        if network := self.method.network:
            type_name = TYPE_OF_DTYPE[network_dtype(dtype)]
            setup = rife_setup(network.config, self.source.size, new_frames, type_name)
            return module_estimate(self.name, network.weights, type_name, [replace(setup, work=setup.work + searching)])
        width, height = working_size(self.source.size)
        cost = MATCHING_COST * width * height + WARPING_COST * pixels_of(self.source)
        ram_bytes = THREADS * (MATCHING_BYTES * width * height + WARPING_BYTES * pixels_of(self.source))
        work = searching + Work(saved_pixels=cost * new_frames)
        return PhaseDemand(self.name, (Setup(0, ram_bytes=ram_bytes, work=work),))

    def frames(self, turn: Turn) -> Frames:
        """Looks through the whole clip for cuts first."""
        cuts = set(self.source.cuts)
        if self.timeline.new_frames:
            cuts |= set(find_cuts(self._searched(turn)))
            turn.facts["held_at_cuts"] = sorted(cuts)
        pairs = spans(self.timeline.intervals(cuts, turn.first), turn.given.source.store)
        if self.method.network is None:
            yield from _by_flow(pairs)
            return
        from backends.adapters.video.finishing.networks import interpolated  # Imports torch.

        yield from interpolated(turn.phase, self.method.network, pairs)

    def _searched(self, turn: Turn) -> Iterator[Frame]:
        """The same frames are quicker to read from before they were upscaled."""
        clip: MadeClip = turn.given.earlier[-2 if self.follows_upscale else -1]
        for frame in clip.frames():
            turn.phase.report(turn.first / self.media.frames, "looking for cuts")
            yield frame


def _by_flow(pairs: Iterable[Span]) -> Iterator[Frame]:
    """In two stages of threads, so that few frames wait however many lie between two of the source's."""

    def with_motion(span: Span) -> tuple[Span, Motion | None]:
        return span, None if span.second is None else Motion.between(span.first, span.second)

    def frame_at(due: tuple[Span, Motion | None, float]) -> Frame:
        span, motion, moment = due
        return motion.at(moment) if motion and moment else span.first

    motions = mapped(with_motion, pairs)
    return mapped(frame_at, ((span, motion, moment) for span, motion in motions for moment in span.moments))
