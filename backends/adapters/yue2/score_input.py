"""Reads and checks the score that a request brings: as text, or as an ABC or MIDI file."""

import hashlib
from contextlib import suppress
from pathlib import Path

from backends.adapters.yue2.protocol import FRAMES_PER_SECOND
from backends.adapters.yue2.request import MAX_CHARACTERS, SongRequest
from backends.adapters.yue2.stages import authorship_path
from backends.errors import BadInput
from backends.files import noting_reads, read_bytes, read_json_object, read_text
from backends.media.score import Score, read_abc, read_midi, without_chords, write_abc
from backends.media.score.midi_reader import is_midi
from backends.media.sound import SOUND_SUFFIXES
from backends.units import clock_time

MAX_FILE_BYTES = 4 * MAX_CHARACTERS
MIDI_SUFFIXES = (".mid", ".midi", ".kar", ".rmi")
NOTATION_SUFFIXES = (".musicxml", ".mxl", ".mscz", ".mscx", ".sib", ".gp", ".gp5")
RECORDING_MARKS = (b"fLaC", b"OggS", b"ID3", b"RIFF")
SHOWN_FAULTS = 3


def with_score_text(request: SongRequest, cache: Path) -> tuple[SongRequest, list[str]]:
    """The request with its score file as `abc`, and what was changed or guessed in reading it."""
    path = request.abc_path
    update: dict[str, object] = {"abc_path": None, "midi_track": None}
    if request.cover and _is_midi_file(request.cover):
        path = request.cover
        update["cover"] = None
    notices: list[str] = []
    if path and _is_midi_file(path):
        reading = read_midi(path, request.midi_track)
        score = reading.require_score()
        notices += reading.remarks
        if request.cot == "full" and not score.chords:
            update["cot"] = "melody"
            notices.append(f'{path.name} names no chords, so "cot" is melody and YuE2 chooses the harmony.')
        text: str | None = write_abc(without_chords(score) if request.cot == "melody" else score)
    elif request.midi_track is not None:
        raise BadInput('"midi_track" needs a MIDI file in "abc_path". Add one, or leave it out.', field="midi_track")
    else:
        text = _abc_in(path) if path else request.abc
    if text is not None and not text.strip():
        raise BadInput('The score is blank. Fill it in, or leave "abc" and "abc_path" out.', field="abc")
    if len(text or "") > MAX_CHARACTERS:
        raise BadInput(f"The score is over {MAX_CHARACTERS:,} characters. Shorten it.", field="abc")
    is_own = text and (authorship_path(cache, text).exists() or (path and _is_written_result(path)))
    if is_own and read_abc(text).faults:
        update["check_score"] = False  # YuE2 sings its own scores, faults and all.
    return request.model_copy(update=update | {"abc": text}), notices


def check_score(request: SongRequest, text: str) -> list[str]:
    """Refuses a faulty score, naming its bars. Returns what else is worth saying of it."""
    reading = read_abc(text)
    faults = list(reading.faults[:SHOWN_FAULTS])
    if len(reading.faults) > SHOWN_FAULTS:
        faults.append("There are more faults after these.")
    if faults and request.check_score:
        fix = 'Correct the score, or set "check_score" to false to have it sung as it is.'
        raise BadInput(" ".join([*faults, fix]), field="abc")
    if request.transpose or request.instrumental:
        reading.require_score()
    notices = [*faults, *reading.remarks]
    if reading.score and reading.score.chords and request.cot == "melody":
        notices.append('The score has chord symbols, which "cot" at melody does not expect. Set it to full.')
    if reading.score and not reading.score.chords and request.cot == "full":
        notices.append('The score has no chord symbols, which "cot" at full expects. Set it to melody.')
    return notices


def length_notices(score: Score | None, max_frames: int) -> list[str]:
    """Says so beforehand if the song will be cut off before its score ends."""
    longest = max_frames / FRAMES_PER_SECOND
    if score is None or score.seconds <= longest + 1:
        return []
    return [
        f"The score lasts {clock_time(score.seconds)}, but the song ends by {clock_time(longest)}. "
        'Raise "max_minutes" to hear all of it.'
    ]


def _first_bytes(path: Path) -> bytes:
    """Nothing if it cannot be read, which its reader then explains."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(32)
    return b""


def _is_midi_file(path: Path) -> bool:
    return is_midi(_first_bytes(path)) or path.suffix.lower() in MIDI_SUFFIXES


def _abc_in(path: Path) -> str:
    suffix = path.suffix.lower()
    if path.is_file() and (suffix in SOUND_SUFFIXES or _first_bytes(path).startswith(RECORDING_MARKS)):
        raise BadInput(
            f'{path} is a recording, not a score. Give it as "cover" to have its melody written down.', field="abc_path"
        )
    if suffix in NOTATION_SUFFIXES:
        raise BadInput(f"{path} is a notation program's file. Export it as MIDI.", field="abc_path")
    return read_text(path, MAX_FILE_BYTES)


def _is_written_result(path: Path) -> bool:
    """Whether the file is an earlier job's own score, as that job left it."""
    with noting_reads(), suppress(BadInput, KeyError, TypeError):  # The record is no source of this job.
        result = read_json_object(path.with_name("result.json"))
        is_unchanged = result["sha256"][path.name] == hashlib.sha256(read_bytes(path, MAX_FILE_BYTES)).hexdigest()
        return bool(is_unchanged and result["request"]["abc"] is None)
    return False
