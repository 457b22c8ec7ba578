"""A Linux container's memory limit. The system's own figures inside one are those of the whole machine."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the folder under GROUPS, the files of the limits and of the use, and the statistics' prefix.
VERSIONS = {
    "": ("", ("memory.max", "memory.high"), "memory.current", ""),
    "memory": ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def limits() -> Iterator[tuple[int, int]]:
    """The total and the available bytes of this process's group, and of each above it, that has a limit."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        for controller in VERSIONS.keys() & controllers.split(","):
            mount, limit_files, use_file, prefix = VERSIONS[controller]
            group = PurePosixPath(name.lstrip("/"))
            # A container may see only its own group, at the top, though `name` is its place on the host.
            for folder in (GROUPS / mount / each for each in (group, *group.parents)):
                if found := [int(text) for file in limit_files if (text := _read(folder / file)).isdigit()]:
                    statistics = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                    cached = sum(int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
                    yield min(found), max(0, min(found) - int(_read(folder / use_file) or 0) + cached)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
