"""Results as a browser needs them: thumbnails, clips that play, telling names, and archives."""

import re
import threading
import zipfile
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from backends.errors import BadInput
from backends.files import replacing
from backends.jobs.queue.database import Job
from backends.jobs.queue.history import History, files_of
from backends.media.audio import ENCODINGS, convert_sound
from backends.media.footage import FOLDER_FPS, STILL_SUFFIXES, files_in, open_footage
from backends.media.images import is_picture, open_image
from backends.media.sound import Sound
from backends.media.tags import result_fps
from backends.media.video import write_frames
from backends.media.video_input import end_frames

THUMBNAIL_SIDE = 384
NAME_CHARACTERS = 60
_converting = threading.Lock()
"""A browser asks for one clip several times at once."""


def output_of(history: History, job: Job, index: int) -> Path:
    """One of a job's outputs, which must still be there."""
    outputs = history.outputs(job)
    if not 0 <= index < len(outputs) or not files_of(outputs[index]):
        raise BadInput("This result's file has been moved or deleted.")
    return outputs[index]


def first_picture(path: Path) -> Image.Image:
    """Of a picture, a video or a folder of frames, at a thumbnail's size."""
    if path.is_dir():
        path = next(iter(files_in(path, STILL_SUFFIXES)), path)
    picture = open_image(path) if is_picture(path) else end_frames(path, 1, "first", "video")[0].copy()
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return picture


def thumbnail(history: History, job: Job) -> Path:
    """A JPEG of the main output's first frame."""
    path = history.copies_of(job.id) / f"{job.finished}.jpg"  # A new queue may give the number to another job.
    if not path.exists():
        picture = first_picture(output_of(history, job, 0))
        with replacing(path) as partial:
            picture.save(partial, "JPEG", quality=85)
    return path


def shot_thumbnail(history: History, job: Job, shot: int) -> Path:
    """A JPEG of one of a film's shots."""
    shots = (job.result or {}).get("shots") or ()
    name = shots[shot].get("thumbnail") if shot < len(shots) else None
    path = name and history.outputs(job)[0].parent / name
    return path if path and path.is_file() else thumbnail(history, job)


def playable(history: History, job: Job, index: int) -> Path:
    """The output itself if every browser plays it, or else an H.264 copy."""
    output = output_of(history, job, index)
    request = job.full_request
    if output.is_dir() and len(frames := files_of(output)) == 1:
        return frames[0]
    if not output.is_dir() and (output.suffix != ".mp4" or request.get("format") != "h265"):
        return output
    folder = history.copies_of(job.id)
    name = f"{job.finished}-{index}"
    with _converting:
        if not (folder / f"{name}.mp4").exists():
            footage = open_footage(output, "video")
            fps = footage.rate or result_fps(request) or FOLDER_FPS
            tracks = [output] if footage.has_sound else [path for path in history.outputs(job) if path.suffix == ".wav"]
            sound = Sound(tracks[0]) if tracks and tracks[0].is_file() else None
            folder.mkdir(parents=True, exist_ok=True)
            write_frames(footage.frames(range(len(footage))), folder, "h264", fps, sound, name)
    return folder / f"{name}.mp4"


def song_as(history: History, job: Job, sound_format: str) -> Path:
    """A song in another format, without making it again."""
    song = output_of(history, job, 0)
    suffix = f".{sound_format}"
    if song.suffix not in ENCODINGS or suffix not in ENCODINGS:
        raise BadInput("Only a song can be had in another format: FLAC, WAV or MP3.")
    if song.suffix == suffix:
        return song
    copy = history.copies_of(job.id) / f"{job.finished}{suffix}"
    with _converting:
        return copy if copy.exists() else convert_sound(song, copy)


def download_name(job: Job, output: Path, is_main: bool) -> str:
    """Such as "a-red-fox-runs-12.mp4": the prompt's first words and the job's number."""
    title = job.memo.label or job.title or job.request["model"]
    words = "-".join(re.findall(r"[^\W_]+", title.lower()[: 4 * NAME_CHARACTERS]))[:NAME_CHARACTERS].strip("-")
    parts = [words, str(job.id)] if is_main else [words, str(job.id), output.stem]
    return "-".join(filter(None, parts)) + output.suffix


def write_archive(named: Iterable[tuple[str, Path]], path: Path) -> None:
    """A zip of files and folders under the given names. Media is compressed already."""
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for name, output in named:
            for file in files_of(output):
                archive.write(file, f"{name}/{file.name}" if output.is_dir() else name)
