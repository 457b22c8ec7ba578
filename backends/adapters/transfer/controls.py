"""The names that the page's Video to Video tab imports."""

from backends.adapters.video.controls.frames import plain_frames, source_frames

__all__ = ["plain_frames", "source_frames"]
