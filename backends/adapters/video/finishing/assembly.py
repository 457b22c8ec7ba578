"""From a request's `finish` field to the steps that follow its clip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from backends.adapters.chain import Chain, extended
from backends.adapters.contract import Context
from backends.adapters.steps import Media, Step
from backends.adapters.video.finishing import looping
from backends.adapters.video.finishing.interpolation import Interpolate
from backends.adapters.video.finishing.methods import INTERPOLATOR, UPSCALER, Method
from backends.adapters.video.finishing.request import Finish
from backends.adapters.video.finishing.soundtrack import fit_soundtrack
from backends.adapters.video.finishing.step import FinishingStep, pixels_of
from backends.adapters.video.finishing.timeline import Timeline, even_times
from backends.adapters.video.finishing.upscaling import Upscale
from backends.errors import BadInput
from backends.media.decoding import MAX_PIXELS
from backends.media.video import CODECS
from backends.units import GIB

STARTER = "starter"
"""The model that is there to be tried with no download."""
MAX_FRAMES = 100_000
MAX_WIDTH = 16_384
STORED_BYTES = 1.6
"""For a pixel of a typical frame, as a quickly compressed PNG."""
NOTABLE_DISK_BYTES = 8 * GIB
NEEDS = {
    "interpolator": "fps",
    "upscaler": "height",
    "audio_start": "audio",
    "audio_fade": "audio",
    "loop_style": "loop",
}
"""Each of these fields does nothing without the other."""


class _Generating(Step, Protocol):
    @property
    def request(self) -> Any: ...


Generating = TypeVar("Generating", bound=_Generating | Chain)


@dataclass(frozen=True)
class Finishing:
    """No steps if the clip is as it was asked for."""

    finish: Finish
    """With the methods that were chosen."""
    steps: tuple[FinishingStep, ...]
    notices: tuple[str, ...]


def finished(task: Generating, context: Context) -> Generating | Chain:
    """A video model's task, followed by the steps that its request's `finish` asks for, if it asks for any.

    The request needs `finish`, `format` and `model`. A clip of one frame is saved as an image.
    """
    request: Any = task.request
    if request.finish is None or request.finish == Finish():
        return task
    video_format = None if task.media.frames == 1 else request.format
    finishing = plan_finishing(request.finish, task.media, video_format, context, request.model != STARTER)
    request = request.model_copy(update={"finish": finishing.finish})
    chain = extended(task, finishing.steps, request, video_format)
    return replace(chain, own_notices=(*chain.own_notices, *finishing.notices))


def plan_finishing(
    finish: Finish,
    media: Media,
    video_format: str | None,
    context: Context,
    may_download: bool = True,
    times: Sequence[float] | None = None,
) -> Finishing:
    """Checks `finish` against the clip, and orders the steps. `times` are those of a clip whose rate varies."""
    _check_applies(finish, media, video_format)
    notices = [
        f'"finish.{name}" does nothing without "finish.{needed}".'
        for name, needed in NEEDS.items()
        if getattr(finish, name) != getattr(Finish(), name) and not getattr(finish, needed)
    ]
    makers: list[Callable[..., FinishingStep]] = []

    timeline = _timeline(finish, media, times, notices)
    if timeline:
        asked = finish.interpolator or (None if timeline.new_frames else INTERPOLATOR.plain)
        interpolator = INTERPOLATOR.made(asked, context, may_download)
        finish = finish.model_copy(update={"interpolator": interpolator.value})
        makers.append(partial(Interpolate, timeline=timeline, method=interpolator))
    if finish.loop:
        makers.append(looping.BounceLoop if finish.loop_style == "bounce" else looping.FadeLoop)

    if size := _size(finish, media, video_format, notices):
        is_larger = size[1] > media.height
        upscaler: Method[Any] = UPSCALER.made(finish.upscaler if is_larger else UPSCALER.plain, context, may_download)
        if finish.upscaler not in (None, upscaler.value):
            notices.append("The clip is made smaller, which Lanczos does without an upscaler.")
        finish = finish.model_copy(update={"upscaler": upscaler.value})
        # A network costs far more a frame than anything else, so it gets the fewest. Other steps get small frames.
        drops_frames = bool(timeline and timeline.frames < media.frames)
        place = len(makers) if is_larger and not upscaler.network else int(drops_frames)
        makers.insert(place, partial(Upscale, size=size, method=upscaler))

    steps = _linked(makers, media)
    if steps or finish.audio:
        steps = _ended(steps, finish, media, video_format, notices)
    return Finishing(finish, tuple(steps), (*notices, *_disk_notices(steps)))


def _check_applies(finish: Finish, media: Media, video_format: str | None) -> None:
    for name in ("fps", "audio", "loop"):
        if getattr(finish, name) and media.frames == 1 and (video_format is None or name != "fps"):
            message = f'"finish.{name}" needs a video, and this is one picture. Leave it out.'
            raise BadInput(message, field=f"finish.{name}")


def _timeline(finish: Finish, media: Media, times: Sequence[float] | None, notices: list[str]) -> Timeline | None:
    if not finish.fps:
        return None
    if finish.fps == media.fps and times is None:
        notices.append(f"The clip already has {media.fps:g} frames a second.")
        return None
    timeline = Timeline(times or even_times(media.frames, media.fps), finish.fps, holds_end=not finish.loop)
    _check_length(timeline.frames)
    return timeline


def _size(finish: Finish, media: Media, video_format: str | None, notices: list[str]) -> tuple[int, int] | None:
    if not finish.height:
        return None
    height = finish.height
    if height % 2 and video_format in CODECS:
        height += 1
        notices.append(f"The height is {height}, not {finish.height}: an MP4 needs even sides.")
    if height == media.height:
        notices.append(f"The clip is already {height} pixels high.")
        return None
    width = 2 * max(1, round(media.width * height / media.height / 2))
    if width * height > MAX_PIXELS or width > MAX_WIDTH:
        raise BadInput(
            f"The result would be {width}x{height}, over the limit of {MAX_PIXELS // 10**6} megapixels or "
            f'{MAX_WIDTH:,} pixels across. Lower "finish.height".',
            field="finish.height",
        )
    return width, height


def _linked(makers: Sequence[Callable[..., FinishingStep]], media: Media) -> list[FinishingStep]:
    steps: list[FinishingStep] = []
    for make in makers:
        step = make(source=media)
        if isinstance(step, Interpolate) and steps:
            step = replace(step, follows_upscale=True)
        if step.name == "loop" and media.frames < looping.LEAST_FRAMES:
            message = f"A loop needs {looping.LEAST_FRAMES} frames, and the clip has {media.frames}. Use a longer one."
            raise BadInput(message, field="finish.loop")
        steps.append(step)
        media = step.media
    _check_length(media.frames)
    return steps


def _ended(
    steps: Sequence[FinishingStep], finish: Finish, source: Media, video_format: str | None, notices: list[str]
) -> list[FinishingStep]:
    """The last step encodes as it goes and saves nothing, so a learned upscaler, which is slow, is never last."""
    media = steps[-1].media if steps else source
    if not steps or (isinstance(steps[-1], Upscale) and steps[-1].method.network):
        steps = [*steps, FinishingStep(source=media)]
    soundtrack = None
    if finish.audio:
        soundtrack, said = fit_soundtrack(finish.audio, finish, replace(media, has_sound=source.has_sound))
        notices += said
    return [*steps[:-1], replace(steps[-1], soundtrack=soundtrack, encodes=video_format)]


def _check_length(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise BadInput(
            f"The result would have {frames:,} frames, over the limit of {MAX_FRAMES:,}. "
            'Cut the clip into parts, or lower "finish.fps".'
        )


def _disk_notices(steps: Sequence[FinishingStep]) -> list[str]:
    nbytes = sum(STORED_BYTES * pixels_of(step.media) * step.media.frames for step in steps[:-1])
    if nbytes < NOTABLE_DISK_BYTES:
        return []
    return [f"Until it is done, finishing keeps about {nbytes / GIB:.0f} GiB of frames in the output folder."]
