"""The request's `video` as a clip at the film's size and rate, to be continued or restyled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from backends.adapters.steps import MadeClip, Media
from backends.adapters.video.clip import Clip, fit_notices
from backends.media.footage import Footage
from backends.media.images import fitted
from backends.media.sound import Sound
from backends.media.video import Frame


@dataclass(frozen=True)
class _Conformed:
    footage: Footage
    shown: Sequence[int]
    """The footage's frame at each of the film's."""
    size: tuple[int, int]
    crops: bool

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        for frame in self.footage.frames([self.shown[index] for index in indices]):
            yield np.array(fitted(Image.fromarray(frame), self.size, self.crops))


def rate_for(footage: Footage, model_fps: float) -> float:
    """The footage's own, or the whole fraction of it that is nearest to the pace at which the model moves things."""
    if footage.rate is None:
        return model_fps
    return max(1.0, round(footage.rate / max(1, round(footage.rate / model_fps)), 3))


def source_clip(footage: Footage, size: tuple[int, int], fps: float, crops: bool) -> tuple[MadeClip, list[str]]:
    """With a notice for each way in which that changes it."""
    shown = footage.resampled(fps, 0, None)
    media = Media(*size, len(shown), fps, footage.has_sound)
    sound = Sound(footage.path, seconds=media.seconds) if footage.has_sound else None
    notices = fit_notices({"video": footage.size}, Clip(*size, len(shown)), "cropped" if crops else "stretched")
    if not notices and footage.size != size:
        notices.append(f'The "video" is {footage.size[0]}x{footage.size[1]} and is scaled to {size[0]}x{size[1]}.')
    if footage.rate and len(shown) != len(footage):
        notices.append(f'The "video" has {footage.rate:.4g} frames a second and is read at {fps:.4g}.')
    return MadeClip(media, _Conformed(footage, shown, size, crops), sound), notices
