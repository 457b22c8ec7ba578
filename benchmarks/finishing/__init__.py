"""Finishing: its speed and memory at full size, and the quality of its frames."""
