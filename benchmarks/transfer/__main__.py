"""One pass beside stock, a whole job with four controls, ten chunks against one, and the estimators' memory.

python -m benchmarks.transfer [pass draft job chunks estimators torch] [--scratch DIR | --folder DIR] [--write-only]
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import AS_ON_WINDOWS, call_in_own_process, in_own_process, one_of
from benchmarks.transfer import folder, shoehorn
from benchmarks.transfer.cases import FULL, SMALL

PARTS = ("pass", "draft", "job", "chunks", "estimators", "torch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[part for part in PARTS if part != "draft"], type=one_of(PARTS))
    parser.add_argument("--scratch", help="a folder with 30 GB free")
    parser.add_argument("--folder", type=Path, help="keeps the weights and the home there, for later runs")
    parser.add_argument("--write-only", action="store_true", help="stops once the weights are written")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        root = (arguments.folder or Path(name)).absolute()
        if not (root / "general/tokenizer/chat_template.jinja").exists():  # It is written last.
            in_own_process(folder.write_folders, root)
        if arguments.write_only:
            return
        if "draft" in arguments.parts:  # Only that row of "pass".
            in_own_process(shoehorn.passes, root, [(FULL, "draft-forced")])
            call_in_own_process("benchmarks.transfer.reference:passes", root, False)
        if "pass" in arguments.parts:
            in_own_process(shoehorn.passes, root)
            if "torch" in arguments.parts:
                in_own_process(shoehorn.passes, root, environment=AS_ON_WINDOWS)
            call_in_own_process("benchmarks.transfer.reference:passes", root)
        if "job" in arguments.parts:
            supplied = {"video": folder.write_footage(root, FULL)}
            fields = {"steps": 1, "controls": {"edge": {}, "vis": {}, "depth": supplied, "seg": supplied}}
            in_own_process(shoehorn.job, root, "four controls", FULL, fields)
        for chunks in (1, 10) if "chunks" in arguments.parts else ():
            # After "job", both find the prompts cached and the kernels compiled, so neither has a one-time cost.
            shutil.rmtree(root / "home/cache/controls", ignore_errors=True)
            clip = replace(SMALL, frames=1 + chunks * (SMALL.frames - 1))
            in_own_process(shoehorn.job, root, f"{chunks} chunks", clip, {"steps": 2})
        if "estimators" in arguments.parts:
            call_in_own_process("benchmarks.transfer.estimators:measure", root)


if __name__ == "__main__":
    main()
