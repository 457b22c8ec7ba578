"""Fits a sound file to a clip."""

from dataclasses import replace
from pathlib import Path

from backends.adapters.steps import Media
from backends.adapters.video.finishing.looping import CLICK_SECONDS
from backends.adapters.video.finishing.request import Finish
from backends.errors import BadInput
from backends.media.sound import Sound, playable_seconds

FIELD = "finish.audio"
FADE_SECONDS = 2.0
UNHEARD_SECONDS = 0.1
"""A track that falls short by less is not worth a notice."""


def fit_soundtrack(path: Path, finish: Finish, media: Media) -> tuple[Sound, list[str]]:
    """Cut to the clip's length and faded out, or followed by silence. Refuses a file that does not play."""
    part = Sound(path, finish.audio_start, media.seconds)
    heard = min(playable_seconds(part, FIELD), media.seconds)
    if heard <= 0 and finish.audio_start:
        message = f'{path} ends before {finish.audio_start:g} s. Lower "finish.audio_start".'
        raise BadInput(message, field="finish.audio_start")
    if heard <= 0:
        raise BadInput(f'{path} holds no sound. Give another file as "{FIELD}".', field=FIELD)

    notices = []
    is_short = heard < media.seconds - UNHEARD_SECONDS
    if is_short:
        notices.append(f"The soundtrack ends after {heard:.1f} s, and the video is silent until {media.seconds:.1f} s.")
    if media.has_sound:
        notices.append("The soundtrack takes the place of the clip's own sound.")
    fade = finish.audio_fade
    if fade is None:  # A loop should not fall silent each time round, and a short track has its own ending.
        fade = CLICK_SECONDS if finish.loop or is_short else min(FADE_SECONDS, heard / 4)
    fade_in = CLICK_SECONDS if finish.audio_start or finish.loop else 0.0
    fitted = replace(part, seconds=heard, fade_in=fade_in, fade_out=min(fade, heard), padded_to=media.seconds)
    return fitted, notices
