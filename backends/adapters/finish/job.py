"""A clip on disk, as the source of a chain."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from backends.adapters.finish.request import FinishRequest
from backends.adapters.steps import MadeClip, Media
from backends.media.footage import FOLDER_FPS, MAX_FPS, Footage, open_footage
from backends.media.sound import Sound
from backends.media.video import Frame

UNEVEN_FRAMES = 0.5
"""A clip's rate varies if a frame lies this far from where a constant rate would put it."""


@dataclass(frozen=True)
class Source:
    """The clip that is to be finished."""

    clip: MadeClip
    times: Sequence[float] | None = None
    """Those of its frames, if its rate varies."""
    notices: Sequence[str] = ()


@dataclass(frozen=True)
class _Picked:
    """Footage with frames repeated and left out."""

    footage: Footage
    picks: Sequence[int]

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        return self.footage.frames([self.picks[index] for index in indices])


def open_source(request: FinishRequest) -> Source:
    """Checks the whole clip. One whose rate varies is brought to a constant one, unless it is to be interpolated."""
    footage = open_footage(request.video, "video")
    if not footage.times:
        return _pictures(footage, request)
    notices = ['"fps" is only for a folder of frames. For a new rate, set "finish.fps".'] if request.fps else []
    times = [time - footage.times[0] for time in footage.times]
    sound = Sound(footage.path, footage.times[0], times[-1]) if footage.has_sound else None
    if footage.stream and footage.stream.lists_sound and not sound:
        notices.append(f"The sound of {footage.path.name} cannot be read, and is left out.")
    fps = _constant_rate(times)
    if fps or request.finish.fps:
        media = Media(*footage.size, len(footage), fps or len(footage) / times[-1], footage.has_sound)
        return Source(MadeClip(media, footage, sound), None if fps else times, notices)
    usual_gap = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    rate = max(1, round(1 / max(usual_gap, 1 / MAX_FPS)))
    picks = footage.resampled(rate, 0, None)
    notices.append(f"The frame rate of {footage.path.name} varies. The result has a constant {rate} frames a second.")
    media = Media(*footage.size, len(picks), rate, footage.has_sound)
    return Source(MadeClip(media, _Picked(footage, picks), sound), None, notices)


def _constant_rate(times: Sequence[float]) -> float | None:
    """A whole or a broadcast rate if the times allow one, since containers round them. None if it varies."""
    mean = (len(times) - 1) / times[-1]
    usual = sorted((round(mean), round(mean * 1.001) / 1.001), key=lambda rate: abs(rate - mean))
    for rate in (*(rate for rate in usual if abs(rate - mean) < 0.005 * mean), mean):
        if all(abs(time * rate - index) < UNEVEN_FRAMES for index, time in enumerate(times)):
            return rate
    return None


def _pictures(footage: Footage, request: FinishRequest) -> Source:
    fps = request.fps or footage.tagged_rate()
    notices = []
    if not fps and not footage.is_still:
        notices.append(f'The frames are taken to be {FOLDER_FPS} a second. Set "fps" if they are not.')
    return Source(MadeClip(Media(*footage.size, len(footage), fps or FOLDER_FPS), footage), None, notices)
