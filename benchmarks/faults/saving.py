"""The share of a job's time for which saving holds it up: in long tiny jobs, and with full-size state."""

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
from benchmarks.faults.cases import Cases
from benchmarks.faults.harness import running
from benchmarks.faults.meddling import time_saving

SONG = {"abc": {"max_tokens": 32}, "semantic": {"min_tokens": 1500, "max_tokens": 1500}, "ode_steps": 8}
LONG = {
    "wan22-t2v-a14b": {"steps": 400},
    "cosmos3-nano": {"steps": 800},
    "cosmos-transfer25": {"steps": 100},
    "yue2-3b": {"config": SONG, "max_minutes": None},
}
STEP_SECONDS, STEPS = 1.0, 30
TOKENS_A_SECOND, TOKENS = 100, 3000


def measure(root: Path, cases: Cases) -> dict[str, Any]:
    shares = {}
    with running(root / "saving", meddling="time_saving") as harness:
        for model, fields in LONG.items():
            job = harness.done(harness.add(cases.request(model, 0, **fields)))
            shares[model] = _share(harness.home.root, sum(job.result["seconds"].values()))
    time_saving(root)
    for name, work in (("full-size solver", _solve), ("full-size song", _write_song)):
        start = time.perf_counter()
        work(root / name)
        shares[name] = _share(root, time.perf_counter() - start)
    return shares


def _share(folder: Path, seconds: float) -> dict[str, float]:
    log = folder / "saving.txt"
    waited = sum(map(float, log.read_text().split()))
    log.write_text("")
    return {"seconds": round(seconds, 1), "percent": round(100 * waited / seconds, 2)}


def _solve(folder: Path) -> None:
    """The 5B's 1280x704x121, with a pause in place of the model."""
    noise = torch.randn(Clip(1280, 704, 121).latent_shape(VARIANTS["wan22-ti2v-5b"].vae))
    solver, quiet = Solver(make_schedule("unipc", STEPS, 5.0, None), noise), SimpleNamespace(report=lambda *_: None)
    solver.keep_in(folder)
    solver.advance(quiet, range(STEPS), lambda *_: time.sleep(STEP_SECONDS) or [noise], 1, lambda _: None)


def _write_song(folder: Path) -> None:
    """YuE2's cache, likewise."""
    config, tokens = TransformerConfig(), [0] * TOKENS
    sizes = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    token_checkpoint = TokenCheckpoint(
        folder, KeyValueCache(*sizes, [TOKENS], torch.bfloat16, torch.device("cpu")), [1], nullcontext
    )
    with Saver(SAVE_EVERY_SECONDS) as saver:
        for count in range(16, TOKENS, 16):
            time.sleep(16 / TOKENS_A_SECOND)
            saver.offer(partial(token_checkpoint.save, tokens, count))
