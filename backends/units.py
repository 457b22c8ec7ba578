"""Sizes and times, and how they are shown to people."""

MIB = 1 << 20
GIB = 1 << 30


def gib(nbytes: float) -> float:
    return round(nbytes / GIB, 3)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    if seconds < 90 * 60:
        return f"{round(seconds / 60)} min"
    return f"{seconds / 3600:.1f} h"


def clock_time(seconds: float) -> str:
    return "{}:{:02d}".format(*divmod(int(seconds), 60))
