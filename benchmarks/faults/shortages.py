"""Memory runs out once in the middle of each phase of each kind of job, with the errors of each library in turn."""

import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image

from benchmarks.faults.cases import Cases, Fields
from benchmarks.faults.harness import phase_seconds, running


def measure(root: Path, cases: Cases) -> dict[str, Any]:
    jobs: list[tuple[Fields, Fields]] = [
        (cases.request(model, 1) | ({} if model == "yue2-3b" else {"format": "png"}), {"quantization": "int8"})
        for model in cases.kinds
    ]
    if cases.counts.models is None:
        jobs.append((cases.with_estimators(1), {"quantization": "none"}))
    tally: Counter[str] = Counter()
    tried: dict[str, list[str]] = defaultdict(list)
    apart = {"pixels": 0.0, "samples": 0.0}
    with running(root / "short", meddling="run_short") as harness:

        def run(request: Fields, options: Fields, keep: tuple[str, ...] = ()) -> Any:
            for folder in harness.home.cache.glob("*"):
                if folder.name not in ("worker", "attention", *keep):
                    shutil.rmtree(folder)
            return harness.ended(harness.add(request, **options))

        def inject(request: Fields, options: Fields, keep: tuple[str, ...] = ()) -> None:
            expected = harness.done(run(request, options, keep).id)
            model = request["model"]
            reports = Counter((harness.home.root / "reports.txt").read_text().splitlines())
            for phase in [phase for phase in phase_seconds(expected) if phase not in tried[model]]:
                for path in harness.home.cache.glob("songs/*.safetensors"):
                    path.unlink()
                fault = {"phase": phase, "report": reports[f"{expected.id} {phase}"] // 2, "error": tally["injected"]}
                (harness.home.root / "fault.json").write_text(json.dumps(fault))
                job = run(request, options, keep)
                tried[model].append(phase)
                is_told = bool(job.result) and any("ran out of memory" in each for each in job.result["warnings"])
                is_equal = harness.hashes(job) == harness.hashes(expected)
                tally.update(injected=1, done=job.status == "done", told=is_told, equal=is_equal)
                if job.result and not is_equal:
                    _note_distance(harness.files(job), harness.files(expected), apart)

        for request, options in jobs:
            inject(request, options)
            if request["model"] == "yue2-3b":  # With its tokens kept, a song is read again for the solver.
                inject(request | {"config": request["config"] | {"ode_steps": 3}}, options, keep=("songs",))
    return {**tally, "largest_difference": apart, "phases": tried}


def _note_distance(found: dict[str, Path], expected: dict[str, Path], apart: dict[str, float]) -> None:
    """In levels of 255, and in shares of a sound's full scale."""
    for name, path in expected.items():
        if path.suffix == ".png":
            kind = "pixels"
            first, second = (np.array(Image.open(each), float) for each in (path, found[name]))
        elif path.suffix in (".wav", ".flac"):
            kind = "samples"
            first, second = (soundfile.read(each)[0] for each in (path, found[name]))
        else:
            continue
        apart[kind] = max(apart[kind], float(abs(first - second).max()))
