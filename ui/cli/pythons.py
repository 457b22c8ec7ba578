"""Which Pythons can install Shoehorn. Any Python 3 can read this file. `start.bat` runs it, for its exit status."""

import platform
import sys
import sysconfig

OLDEST = (3, 11)
NEWEST = (3, 14)
"""The last that our torch has builds for."""


def problem() -> str:
    """What is wrong with the running Python and how to get a right one, or ""."""
    name = f"Python {platform.python_version()}"
    if sys.maxsize < 2**32:
        name = f"a 32-bit {name}"
    elif sysconfig.get_config_var("Py_GIL_DISABLED"):
        name = f"a free-threaded {name}"
    elif OLDEST <= sys.version_info[:2] <= NEWEST:
        return ""
    return (
        f"Shoehorn needs a 64-bit Python from {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this is {name}. "
        "Install Python 3.13 from python.org/downloads, beside this one, and start Shoehorn with that."
    )


if __name__ == "__main__":
    sys.exit(problem() or 0)
