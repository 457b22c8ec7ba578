"""The chain that finishes a clip on disk. Its steps are those that any video model's `finish` adds."""

from backends.adapters.chain import Chain, Link
from backends.adapters.contract import Context
from backends.adapters.finish.job import open_source
from backends.adapters.finish.request import FinishRequest
from backends.adapters.request import Request
from backends.adapters.video.finishing.assembly import plan_finishing
from backends.adapters.video.finishing.step import FinishingStep
from backends.errors import BadInput
from backends.media.video import check_format


def prepare(request: Request, context: Context) -> Chain:
    """Checks the clip and the request, and fills in the methods that it will use."""
    assert isinstance(request, FinishRequest)
    finish = request.finish
    if not (finish.fps or finish.height or finish.audio or finish.loop):
        raise BadInput(
            'There is nothing to do yet. Set "finish.fps", "finish.height", "finish.audio" or "finish.loop".',
            field="finish",
        )
    source = open_source(request)
    media = source.clip.media
    video_format = None if media.frames == 1 and not finish.fps else request.format
    check_format(video_format)
    finishing = plan_finishing(finish, media, video_format, context, times=source.times)
    steps = finishing.steps or (FinishingStep(source=media, encodes=video_format),)
    notices = [*source.notices, *finishing.notices]
    if request.checkpoint:
        notices.append(
            'Finishing has no "checkpoint". Name your own file in "finish.upscaler" or "finish.interpolator".'
        )
    filled = {"finish": finishing.finish, "fps": media.fps if request.video.is_dir() else request.fps}
    return Chain(request.model_copy(update=filled), tuple(map(Link, steps)), video_format, source.clip, notices)
