"""Finishing, for any video: a loop, more frames a second, more pixels, and a soundtrack."""
