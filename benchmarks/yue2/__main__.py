"""A token's time, a solver pass's time, and six-minute songs under their caps.

python -m benchmarks.yue2 [tokens songs torch peers] [--scratch DIR] [--steps N]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import AS_ON_WINDOWS, call_in_own_process, in_own_process, one_of
from benchmarks.yue2 import shoehorn

PARTS = ("tokens", "songs", "torch", "peers")
# Weights, guidance, cache, and for a whole song its budget in GiB and its speed.
TOKENS = [("none", 1, "full"), ("none", 1.5, "full"), ("int8", 1, "full"), ("fp8", 1, "full"), ("nf4", 1, "full")]
SONGS = [("none", 1, "full", 4.5, "exact"), ("none", 1.5, "full", 6, "exact"), ("int8", 1, "int8", 2.75, "exact")]
SONGS += [("none", 1, "full", 7, "fastest")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, type=one_of(PARTS))
    parser.add_argument("--scratch", help="a folder with 18 GB free")
    parser.add_argument("--steps", type=int, default=32, help="of the solver; at least 2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        root = Path(name)
        in_own_process(shoehorn.write_folders, root)
        if "tokens" in arguments.parts:
            in_own_process(shoehorn.tokens, root, TOKENS)
        if "songs" in arguments.parts:
            in_own_process(shoehorn.songs, root, SONGS, arguments.steps)
        if "torch" in arguments.parts:
            in_own_process(shoehorn.tokens, root, [TOKENS[0], TOKENS[2], TOKENS[4]], environment=AS_ON_WINDOWS)
        if "peers" in arguments.parts:
            call_in_own_process("benchmarks.yue2.peers:measure")


if __name__ == "__main__":
    main()
