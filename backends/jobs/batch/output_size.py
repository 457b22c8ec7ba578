"""Roughly how much disk a job's outputs take. The figures are estimates, on the high side for camera footage."""

from backends.adapters.contract import Task

BYTES_PER_PIXEL = {"png": 1.8, "h264": 0.1, "h265": 0.06}
SONG_BYTES = {"wav": 140e6, "flac": 75e6, "mp3": 15e6}
"""For six minutes, since a song's length is not known before it is written."""


def output_bytes(task: Task) -> int:
    """The clip with its exported controls and its comparison, or the song."""
    request = task.request
    file_format = getattr(request, "format", "")
    media = getattr(task, "media", None)
    if media is None:
        return int(SONG_BYTES.get(file_format, 0))
    controls = len(getattr(request, "used_controls", ()))
    clips = 1 + controls * getattr(request, "export_controls", False)
    compared = getattr(request, "compare_source", False) + controls * getattr(request, "compare_controls", False)
    per_pixel = clips * BYTES_PER_PIXEL[file_format if media.frames > 1 and file_format in BYTES_PER_PIXEL else "png"]
    if compared:
        per_pixel += (1 + compared) * BYTES_PER_PIXEL["h264"]
    return int(media.width * media.height * media.frames * per_pixel)
