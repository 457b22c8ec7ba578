"""Which frames of its footage a job uses, and which frame of a supplied control or mask goes with each."""

import bisect
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from backends.adapters.request import given
from backends.adapters.video.controls.measured import holds_arrays, open_measured
from backends.adapters.video.controls.request import Control, ControlFields, Depth, Seg
from backends.errors import BadInput
from backends.files import digest, fingerprint
from backends.media.footage import Excerpt, Footage, open_footage, too_long

MAX_FRAMES = 99_999
BLACK_LEVEL = 16
"""A video codec leaves black a little above zero."""
SAME_LENGTH = 0.02
"""Two videos whose lengths in seconds differ by less than this share show the same stretch of time."""
NUMBERS_ADVICE = {
    "depth": 'If it holds distances, set "controls.depth.units".',
    "seg": 'If it holds class numbers, turn on "controls.seg.ids".',
}


@dataclass(frozen=True)
class Track:
    """Footage, and its frame for each frame of the result. A still has a single one."""

    footage: Footage
    picks: tuple[int, ...]

    @property
    def key(self) -> str:
        return digest(fingerprint([self.footage.path]), self.picks)

    def only(self, frame: int | None) -> "Track":
        """Cut down to one frame of the result, if one is named."""
        return self if frame is None or self.footage.is_still else Track(self.footage, (self.picks[frame],))


def holds_numbers(control: Control) -> bool:
    """Whether its pixels are distances or class numbers, and not colours."""
    return bool(control.units if isinstance(control, Depth) else isinstance(control, Seg) and control.ids)


def open_supplied(name: str, control: Control) -> Footage:
    """The footage of a control that the request supplies. What is transparent in it means nothing, as black does."""
    path = given(control.video)
    field = f"controls.{name}.video"
    if holds_numbers(control):
        return open_measured(path, field)
    if name in NUMBERS_ADVICE and holds_arrays(path):
        raise BadInput(f"{path} holds numbers, not pictures. {NUMBERS_ADVICE[name]}", field=field)
    return replace(open_footage(path, field), backdrop="black")


def open_source(request: ControlFields) -> Footage:
    """The source. With none, the first supplied control that moves sets the size and the length."""
    if request.video is None:
        supplied = [open_supplied(name, control) for name, control in request.used_controls.items()]
        return next((footage for footage in supplied if not footage.is_still), supplied[0])
    is_short = request.max_frames is not None and request.max_frames <= MAX_FRAMES
    excerpt = None if is_short else Excerpt(request.start, request.end, request.fps, MAX_FRAMES)
    return open_footage(request.video, "video", excerpt)


def source_track(request: ControlFields, source: Footage) -> tuple[Track, list[str]]:
    """The source trimmed and brought to the request's rate, with notices."""
    picks = tuple(source.resampled(given(request.fps), request.start, request.end)[: request.max_frames])
    if not picks:
        raise BadInput(f'{source.path} ends before the "start" of {request.start:g} seconds. Lower it.')
    if len(picks) > MAX_FRAMES:
        raise too_long(source.path, MAX_FRAMES)
    if request.frame is not None and request.frame >= len(picks):
        raise BadInput(
            f'The "frame" is {request.frame}, counted from 0, and the result has {len(picks)} frames. Lower it.'
        )
    notices = []
    span = picks[-1] - picks[0] + 1
    if picks != tuple(range(picks[0], picks[-1] + 1)):
        notices.append(f"The video is resampled to {request.fps:g} frames a second: {span} frames become {len(picks)}.")
    if request.keep_audio and source.stream and source.stream.lists_sound and not source.has_sound:
        notices.append("ffmpeg cannot convert the video's sound, so the result has none. Save it again in stereo.")
    return Track(source, picks), notices


def companion_track(footage: Footage, field: str, source: Track) -> tuple[Track, list[str]]:
    """A control's or a mask's frame for each of the result's, with notices.

    It has a frame for each of the source's, or exactly one for each of the result's, or else is matched by time.
    """
    picks = source.picks
    is_timed = bool(footage.times and source.footage.times)
    is_as_long = is_timed and abs(_seconds(footage) / _seconds(source.footage) - 1) < SAME_LENGTH
    if footage.is_still:
        return Track(footage, (0,)), []
    if len(footage) == len(source.footage):
        if is_timed and not is_as_long:
            rates = f"{footage.rate:.4g} frames a second and the source {source.footage.rate:.4g}"
            return Track(footage, picks), [f'"{field}" has {rates}, but as many frames, so they are paired by number.']
        return Track(footage, picks), []
    if len(footage) == len(picks) and not is_as_long:
        return Track(footage, tuple(range(len(picks)))), []
    if is_timed:
        return _by_time(footage, field, source)
    if len(footage) <= picks[-1]:
        raise _too_short(footage, field, source)
    counts = f"{len(footage)} frames and the source {len(source.footage)}"
    return Track(footage, picks), [f'"{field}" has {counts}. Pictures have no times, so they are paired by number.']


def _seconds(video: Footage) -> float:
    return video.times[-1] - video.times[0]


def _by_time(footage: Footage, field: str, source: Track) -> tuple[Track, list[str]]:
    slack = _seconds(footage) / len(footage) / 2  # The nearest frame, so that rounded times change nothing.
    moments = [source.footage.times[pick] - source.footage.times[0] for pick in source.picks]
    if moments[-1] > _seconds(footage) - slack / 2:
        raise _too_short(footage, field, source)
    following = (bisect.bisect_right(footage.times, footage.times[0] + moment + slack - 1e-6) for moment in moments)
    picks = tuple(min(index, len(footage)) - 1 for index in following)
    if picks == source.picks:
        return Track(footage, picks), []
    rates = f"{footage.rate:.4g} frames a second and the source {source.footage.rate:.4g}"
    return Track(footage, picks), [f'"{field}" has {rates}, so their frames are paired by time.']


def _too_short(footage: Footage, field: str, source: Track) -> BadInput:
    def length(each: Footage) -> str:
        return f" in {_seconds(each):.2f} seconds" if each.times else ""

    return BadInput(
        f"{footage.path} has {len(footage)} frames{length(footage)}, but {source.footage.path.name} has "
        f'{len(source.footage)}{length(source.footage)}. Give a "{field}" as long as the video, or shorten the job '
        'with "max_frames".'
    )


def mask_track(path: Path, field: str, source: Track) -> tuple[Track, list[str]]:
    """As `companion_track`, for a mask that lets its control through somewhere."""
    track, notices = companion_track(replace(open_footage(path, field), backdrop="black"), field, source)
    narrow = narrow_levels(track, BLACK_LEVEL)
    if narrow and narrow[1] < BLACK_LEVEL:
        raise BadInput(
            f"{path} is all black, so its control would apply nowhere. Paint white where it should, "
            f'or leave "{field}" out.'
        )
    return track, notices


def narrow_levels(track: Track, span: int) -> tuple[int, int] | None:
    """The darkest and the brightest level of all its frames, or None as soon as they lie `span` apart."""
    return _narrow_levels(track, track.key, span)


@lru_cache(maxsize=16)
def _narrow_levels(track: Track, _key: str, span: int) -> tuple[int, int] | None:
    low = 255
    high = 0
    for frame in track.footage.frames(track.picks):
        low = min(low, int(frame.min()))
        high = max(high, int(frame.max()))
        if high - low >= span:
            return None
    return low, high
