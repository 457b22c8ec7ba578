"""Scores the starter model through Shoehorn's own runner: python -m training.evaluate"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from backends.adapters import parse_request
from backends.adapters.wan.variants import STARTER
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress
from backends.jobs.runner import Runner
from backends.store.home import Home
from training.scorer import Pixels, exam, score


class _Quiet:
    def progress(self, progress: Progress) -> None: ...

    def preview(self, picture: Image.Image) -> None: ...


def generate(
    runner: Runner, fields: dict[str, Any], options: MemoryOptions, out: Path
) -> tuple[Pixels, dict[str, Any]]:
    """The clip, and its `result.json`."""
    request = parse_request({"model": STARTER.name, "format": "png"} | fields, Path.cwd())
    result = runner.run(request, options, out, _Quiet())
    main = out / result["outputs"][0]
    paths = sorted(main.iterdir()) if main.is_dir() else [main]
    return np.stack([np.array(Image.open(path)) for path in paths]), result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--fields", type=json.loads, default={}, help='of each request: {"checkpoint": "my/folder"}')
    parser.add_argument("--memory", type=json.loads, default={}, help='memory options: {"quantization": "nf4"}')
    parser.add_argument("--device")
    parser.add_argument("--sheet", type=Path, help="where to save a contact sheet")
    arguments = parser.parse_args()
    asked = exam(arguments.prompts)
    options = MemoryOptions(**arguments.memory)
    clips = []
    seconds = []
    with tempfile.TemporaryDirectory() as root:
        runner = Runner(Home(Path(root)), arguments.device)
        for seed, scene in enumerate(asked):
            started = time.monotonic()
            fields = {"prompt": scene.prompt, "seed": seed} | arguments.fields
            clips.append(generate(runner, fields, options, Path(root, str(seed)))[0])
            seconds.append(time.monotonic() - started)
        runner.engine.close()
    marks = score(asked, clips, arguments.sheet)
    print(json.dumps(marks | {"median seconds": round(statistics.median(seconds), 2)}, indent=2))


if __name__ == "__main__":
    main()
