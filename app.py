"""Shoehorn's entry point. In a fresh checkout it first sets up an environment of its own."""

import sys

from ui.cli import pythons


def main() -> int:
    """Each import waits until this Python is known to have what it needs."""
    if sys.version_info < pythons.OLDEST:
        sys.exit(f"error: {pythons.problem()}")
    from ui.cli import environment
    from ui.cli.arguments import parse_arguments

    arguments = parse_arguments(sys.argv[1:])
    lists = environment.requirement_lists(for_tests=arguments.command == "test")
    if not environment.is_ready(lists):
        return environment.run_in_own_environment(sys.argv[1:], lists)
    from ui.cli import commands

    return commands.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
