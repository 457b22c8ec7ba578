"""Sizes and times, and how they are shown to people."""

MIB = 1 << 20
GIB = 1 << 30


def gib(nbytes: float) -> float:
    """Bytes as GiB, to three decimals."""
    return round(nbytes / GIB, 3)


def duration(seconds: float) -> str:
    """A time in the one unit that suits it, such as "12 min"."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{round(seconds / 60)} min"
    return f"{seconds / 3600:.1f} h"


def duration_range(least: float, most: float) -> str:
    """Such as "8 to 12 min", or one time if both round to it."""
    start = duration(least)
    end = duration(most)
    if start == end:
        return end
    number, unit = start.split()
    return f"{number if end.endswith(f' {unit}') else start} to {end}"


def size_text(nbytes: float) -> str:
    """A size on disk, in decimal units."""
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{max(1, round(nbytes / 1e6))} MB"


def clock_time(seconds: float) -> str:
    """Minutes and seconds, such as "3:07"."""
    return "{}:{:02d}".format(*divmod(int(seconds), 60))
