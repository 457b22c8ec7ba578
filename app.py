"""Shoehorn's entry point. In a fresh checkout it first sets up an environment of its own."""

import sys


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Shoehorn needs Python 3.11 or later. Install one from python.org and start it with that.")
    from ui.cli.environment import run_in_environment

    return run_in_environment(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
