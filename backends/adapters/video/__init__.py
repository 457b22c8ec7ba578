"""What the image and video families share."""

from backends.adapters.video.clip import passes_of

__all__ = ["passes_of"]
