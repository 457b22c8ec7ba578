"""Words for the ways in which the system, and not the request, ends a job."""

import errno
import re
import sys

from backends.errors import is_out_of_ram
from backends.units import MIB, gib

if sys.platform != "win32":
    import resource

NO_ROOM = re.compile(
    r"failed to map segment|cannot map zero-fill|cannot allocate memory|can't start new thread|bad_alloc"
    r"|paging file is too small",
    re.IGNORECASE,
)
"""How the loader, the threads and C++ say that they got no memory. Only these words tell it."""
_reserve = [bytes(4 * MIB)]
"""Given up when memory runs out, so that there is room to say so."""


def explained(error: BaseException) -> str | None:
    """The cause and the cure. None for what is neither an `OSError` nor a lack of memory, and so is a bug."""
    _reserve.clear()
    if _lacks_memory(error):
        return _memory_advice()
    if not isinstance(error, OSError):
        return None
    if not error.strerror:
        return str(error)
    text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"{text} Check that your account may read and write there."
    return f"{text} Free some space and try again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else text


def _lacks_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    says_so = isinstance(error, ImportError | OSError | RuntimeError) and NO_ROOM.search(str(error))
    return is_out_of_ram(error) or bool(says_so) or _lacks_memory(error.__cause__)


def _memory_advice() -> str:
    if sys.platform != "win32" and (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        return (
            f"This process may use only {gib(limit):.1f} GiB of address space, which is too little. "
            "Lift the limit, as with `ulimit -v unlimited`."
        )
    return "The system has no memory left for this. Close other programs, or enlarge the page file or swap."
