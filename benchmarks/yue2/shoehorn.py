"""Whole songs through the product's runner, under a cap. The benchmark's tokenizer makes one token of each byte."""

import itertools
import json
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from backends.adapters import parse_request
from backends.adapters.yue2.config import OobleckConfig, TransformerConfig, stored_vae_name
from backends.engine.planning.options import MemoryOptions
from backends.engine.progress import Progress
from backends.jobs.demo.parts import write_tiktoken
from backends.jobs.runner import Runner
from backends.store.home import Home
from benchmarks.measure import Silent, recorded
from benchmarks.weights import write_safetensors

PROMPT, PREFIX, CONTEXT, FRAMES, TIMED_TOKENS = 500, 3000, 4500, 9000, 256
"""The song has `PREFIX` tokens of prompt and score. A token is timed around `CONTEXT`."""
FIXED_TOKENS = 135
"""Of the instruction, the headings and the style."""


def write_folders(root: Path) -> None:
    for name, config in (("YuE2-3B", TransformerConfig()), ("YuE2-Vae", OobleckConfig())):
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config.model_dump()))
    write_tiktoken(root / "YuE2-3B/qwen.tiktoken")
    write_safetensors(root / "YuE2-3B/model.safetensors", TransformerConfig().shapes(), str)
    write_safetensors(root / "YuE2-Vae/model.safetensors", OobleckConfig().decoder().shapes(), stored_vae_name)


class Clock(Silent):
    def __init__(self) -> None:
        self.heard: dict[str, list[tuple[Progress, float]]] = defaultdict(list)

    def progress(self, progress: Progress) -> None:
        self.heard[progress.phase].append((progress, time.perf_counter()))

    def token_ms(self, tokens: int, around: int) -> float:
        """The host's own time, over all that lies between two tokens: sampling, looks and new recordings."""
        shares, times = np.array([(progress.fraction, at) for progress, at in self.heard["tokens"]]).T
        counts = (shares - shares[0]) / (shares[-1] - shares[0]) * tokens
        start, stop = np.interp([around - TIMED_TOKENS / 2, around + TIMED_TOKENS / 2], counts, times)
        return round(1000 * (stop - start) / TIMED_TOKENS, 3)

    def pass_seconds(self) -> float:
        ends = {progress.detail: at for progress, at in self.heard["solve"] if progress.detail}.values()
        return round(statistics.median(later - earlier for earlier, later in itertools.pairwise(ends)) / 2, 4)


def song_fields(prefix: int, frames: int, writes_score: bool, steps: int, **fields: Any) -> dict[str, Any]:
    """A request of exactly these lengths."""
    score = prefix - PROMPT - 2
    lengths = {
        stage: {"min_tokens": count, "max_tokens": count} for stage, count in (("abc", score), ("semantic", frames))
    }
    fields |= {"style": "folk", "lyrics": "a" * (PROMPT - FIXED_TOKENS), "abc": None if writes_score else "z" * score}
    return fields | {"check_score": False, "config": lengths | {"ode_steps": steps}}


def _run(runner: Runner, root: Path, label: str, fields: dict[str, Any], quantization: str, budget: float) -> None:
    clock, request = Clock(), parse_request(fields | {"checkpoint": str(root / "YuE2-3B")}, root)
    labels = {"song": label, "contender": f"shoehorn, {runner.engine.kernels.name}", "weights": quantization}
    with recorded(**labels, cache=fields.get("kv_cache"), guidance=fields.get("cfg_scale"), budget=budget) as row:
        result = runner.run(request, MemoryOptions(quantization=quantization, budget_gib=budget), root / "out", clock)
        frames = fields["config"]["semantic"]["max_tokens"]
        plan = result["plan"]
        if "tokens" in clock.heard:
            row["token_ms"] = clock.token_ms(frames, CONTEXT - PREFIX if frames == FRAMES else frames // 2)
        if frames == FRAMES:
            row |= {"pass": clock.pass_seconds(), "chunk": plan["phases"][-2]["settings"], "offload": plan["offload"]}
        row |= {"phases": result["seconds"], "torch_gib": result["peak_vram_gib"], "replayed": plan["replayed"]}
        row |= {"phase_gib": list(result["phase_peak_vram_gib"].values())}
        row |= {"planned_gib": [phase["peak_vram_gib"] for phase in plan["phases"]]}


def tokens(root: Path, cases: list[tuple[str, float, str]]) -> None:
    """Short songs after a long supplied score."""
    runner, frames = Runner(Home(root / "home")), 3 * TIMED_TOKENS // 2
    for quantization, guidance, cache in cases:
        song = song_fields(
            CONTEXT - frames // 2, frames, False, 1, cfg_scale=guidance, kv_cache=cache, seed=time.time_ns()
        )
        _run(runner, root, "short", song, quantization, 7)


def songs(root: Path, cases: list[tuple[str, float, str, float, str]], steps: int) -> None:
    runner = Runner(Home(root / "home"))
    for quantization, guidance, cache, budget, speed in cases:
        for kept in ("songs", "score-memories"):
            shutil.rmtree(runner.engine.cache / kept, ignore_errors=True)
        song = song_fields(PREFIX, FRAMES, True, steps, cfg_scale=guidance, kv_cache=cache, speed=speed)
        _run(runner, root, f"six minutes, {speed}", song, quantization, budget)
