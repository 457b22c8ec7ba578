"""Makes the video files that tests read."""

import subprocess

from backends.media.video import ffmpeg_path


def ffmpeg(*arguments):
    """Returns the last argument, which is the file made."""
    subprocess.run([ffmpeg_path(), "-v", "error", "-y", *map(str, arguments)], check=True)
    return arguments[-1]
