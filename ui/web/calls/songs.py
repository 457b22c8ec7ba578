"""A song's waveform, its score, and going on from a moment in it."""

from functools import lru_cache
from pathlib import Path

from backends.errors import BadInput
from backends.jobs.queue.showing import output_of
from backends.jobs.queue.studio import Studio
from backends.media.audio import waveform_peaks
from backends.media.score import read_abc
from backends.units import clock_time
from ui.web.calls.reuse import settings_of
from ui.web.forms.restoring import draft_of
from ui.web.forms.state import Json, Settings
from ui.web.results import FOLLOW_UPS, SCORE_FILE, found, sequel, text_of

TAB = "music"
WAVEFORM_BARS = 160
IN_THE_SCORE = ("cover", "abc_path", "midi_track", "transpose", "continue_from", "keep_seconds")
"""A job's score already has what these fields did."""


def waveform(studio: Studio, job: int) -> Json:
    """A song's length, and how loud each part of it is."""
    song = output_of(studio.history, found(studio, job), 0)
    seconds, peaks = _peaks(song, song.stat().st_mtime_ns)
    return {"seconds": seconds, "peaks": peaks}


@lru_cache(maxsize=64)
def _peaks(song: Path, _changed: int) -> tuple[float, list[float]]:
    return waveform_peaks(song, WAVEFORM_BARS)


def check_score(_studio: Studio, text: str) -> Json:
    """Its faults by bar, and its notes for the player."""
    reading = read_abc(text)
    score = reading.score
    return {
        "faults": reading.faults,
        "remarks": reading.remarks,
        "facts": f"{len(score.bars)} bars · {clock_time(score.seconds)} · {score.tempo} BPM" if score else "",
        "notes": score.timed_notes() if score else [],
    }


def redo_from(studio: Studio, job: int, seconds: float) -> Json:
    """The form that keeps a song up to that moment, and samples the rest with a new seed."""
    known = found(studio, job)
    sequels = (sequel(studio, known, each, {}) for each in FOLLOW_UPS if each.tab == TAB)
    fields = next(filter(None, sequels), None)
    if fields is None:
        raise BadInput("This take's files have been moved or deleted, so it cannot go on.")
    return {"draft": draft_of(fields | {"keep_seconds": round(seconds, 1)}, TAB).model_dump(), "settings": {}}


def score_into(studio: Studio, job: int) -> Json:
    """The changes to a form that make it sing this job's score."""
    known = found(studio, job)
    score = text_of(studio.history.outputs(known), SCORE_FILE)
    if score is None:
        raise BadInput("This take's score has been moved or deleted.")
    kind = known.full_request["cot"]
    return dict.fromkeys(IN_THE_SCORE, "") | {"abc": score} | ({} if kind == "full" else {"cot": kind})


def score_of(studio: Studio, job: int, settings: Settings) -> Json:
    """The take's own form, with its score in it."""
    answer = settings_of(studio, job, settings)
    fields = answer["draft"]["fields"] | score_into(studio, job)
    answer["draft"]["fields"] = {name: value for name, value in fields.items() if value != ""}
    return answer


CALLS = (waveform, check_score, redo_from, score_into, score_of)
