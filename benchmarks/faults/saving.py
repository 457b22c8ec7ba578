"""The share of a job's time for which saving holds it up: in long tiny jobs, and with full-size state."""

import math
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from backends.adapters.video.clip import Clip
from backends.adapters.wan.variants import VARIANTS
from backends.adapters.yue2.config import TransformerConfig
from backends.engine.decoding.cache import KeyValueCache
from backends.engine.decoding.checkpoint import TokenCheckpoint
from backends.engine.sampling.saver import Saver
from backends.engine.sampling.schedule import make_schedule
from backends.engine.sampling.solver import SAVE_EVERY_SECONDS, Solver
from benchmarks.faults.cases import Cases, Fields
from benchmarks.faults.harness import phase_seconds, running
from benchmarks.faults.meddling import time_saving

LONG_STEPS = {"wan22-t2v-a14b": 400, "cosmos3-nano": 800, "cosmos-transfer25": 100}
LONG_SONG_TOKENS = 1500
STEP_SECONDS = 1.0
STEPS = 30
TOKENS_A_SECOND = 100
TOKENS = 3000


def measure(root: Path, cases: Cases) -> dict[str, Any]:
    length = cases.counts.length
    shares = {}
    with running(root / "saving", meddling="time_saving") as harness:
        for model, fields in _long_jobs(length).items():
            if model in cases.kinds:
                job = harness.done(harness.add(cases.request(model, 0, **fields)))
                shares[model] = _share(harness.home.root, sum(phase_seconds(job).values()))
    for name, work, count in (("full-size solver", _solve, STEPS), ("full-size song", _write_song, TOKENS)):
        start = time.perf_counter()
        with time_saving(root):
            work(root / name, math.ceil(length * count))
        shares[name] = _share(root, time.perf_counter() - start)
    return shares


def _long_jobs(length: float) -> dict[str, Fields]:
    tokens = math.ceil(length * LONG_SONG_TOKENS)
    song = {"abc": {"max_tokens": 32}, "semantic": {"min_tokens": tokens, "max_tokens": tokens}, "ode_steps": 8}
    jobs: dict[str, Fields] = {model: {"steps": math.ceil(length * steps)} for model, steps in LONG_STEPS.items()}
    return jobs | {"yue2-3b": {"config": song, "max_minutes": None}}


def _share(folder: Path, seconds: float) -> dict[str, float]:
    log = folder / "saving.txt"
    waited = sum(map(float, log.read_text().split()))
    log.write_text("")
    return {"seconds": round(seconds, 1), "percent": round(100 * waited / seconds, 2)}


def _solve(folder: Path, steps: int) -> None:
    """The 5B's 1280x704x121, with a pause in place of the model."""
    noise = torch.randn(Clip(1280, 704, 121).latent_shape(VARIANTS["wan22-ti2v-5b"].vae))
    solver = Solver(make_schedule("unipc", steps, 5.0, None), noise)
    quiet: Any = SimpleNamespace(report=lambda *_: None)

    def predict(*_: object) -> list[torch.Tensor]:
        time.sleep(STEP_SECONDS)
        return [noise]

    solver.keep_in(folder)
    solver.advance(quiet, range(steps), predict, 1, lambda _: None)


def _write_song(folder: Path, tokens: int) -> None:
    """YuE2's cache, likewise."""
    config = TransformerConfig()
    sizes = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    token_checkpoint = TokenCheckpoint(
        folder, KeyValueCache(*sizes, [tokens], torch.bfloat16, torch.device("cpu")), [1], nullcontext
    )
    with Saver(SAVE_EVERY_SECONDS) as saver:
        for count in range(16, tokens, 16):
            time.sleep(16 / TOKENS_A_SECOND)
            saver.offer(partial(token_checkpoint.save, [0] * count))
