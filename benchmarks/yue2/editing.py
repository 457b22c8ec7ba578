"""A redo beside its whole song, a cover in the least memory of a song, and the solver at each speed."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from backends.adapters import parse_request
from backends.adapters.yue2.config import ACOUSTIC_HALF, TOKEN_HALF, TransformerConfig
from backends.adapters.yue2.protocol import CODES, FIRST_CODE, FRAMES_PER_SECOND
from backends.adapters.yue2.sheetsage import recording
from backends.adapters.yue2.sheetsage.config import FEATURES, SAMPLE_RATE, SheetSageConfig
from backends.adapters.yue2.stages import Written, save_written
from backends.adapters.yue2.task import SongTask
from backends.engine.planning.options import MemoryOptions
from backends.jobs.demo.transcriber import scripted_decoder
from backends.jobs.planning import prepare
from backends.jobs.runner import Runner
from backends.store.home import Home
from benchmarks.measure import Silent, recorded, seconds_of
from benchmarks.weights import random_weight, write_safetensors
from benchmarks.yue2.shoehorn import FRAMES, PREFIX, PROMPT, TIMED_TOKENS, Clock, song_fields

SONG_GIB = 4.5
LORA_RANK = 32


@dataclass(frozen=True)
class Lengths:
    """The defaults are the documented ones."""

    prefix: int = PREFIX
    frames: int = FRAMES
    steps: int = 32
    lora_frames: int = 3 * TIMED_TOKENS // 2


def write_files(root: Path, transcriber: SheetSageConfig, model: TransformerConfig) -> None:
    """A LoRA on every matrix of both halves, and a SheetSage2 whose decoder writes 15 tokens a second of a tune."""
    weights = {name: random_weight(name, shape).cpu() for name, shape in transcriber.shapes().items()}
    weights |= {name: torch.from_numpy(values).bfloat16() for name, values in scripted_decoder(transcriber).items()}
    weights[f"{FEATURES}mel_scale.fb"].abs_()
    weights[f"{FEATURES}mel_std"].fill_(30)
    save_file(weights, root / "sheetsage2.safetensors")

    shapes: dict[str, tuple[int, ...]] = {}
    for layer in (*model.block_names(TOKEN_HALF), *model.block_names(ACOUSTIC_HALF)):
        for role, (rows, *columns) in model.role_shapes().items():
            if columns:
                module = layer[role].removesuffix(".weight")
                shapes |= {f"{module}.lora_A": (LORA_RANK, columns[0]), f"{module}.lora_B": (rows, LORA_RANK)}
    write_safetensors(root / "lora.safetensors", shapes, str)


def measure(root: Path, lengths: Lengths) -> None:
    """All in one process, after a short song has calibrated the card and compiled the kernels."""
    bench = _Bench(root)
    bench.run("warm-up", song_fields(PROMPT + 34, 32, True, 1), SONG_GIB)
    _redo(bench, lengths)
    _cover(bench, lengths)
    with_lora = song_fields(lengths.prefix, lengths.lora_frames, False, 1)
    bench.run("with a LoRA", with_lora | {"loras": [{"path": "lora.safetensors", "strength": 0.1}]}, 7)
    _speeds(bench, lengths)


class _Bench:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.home = Home(root / "home")
        self.runner = Runner(self.home)

    def run(self, label: str, fields: dict[str, Any], budget: float, over: float = 0, phase: str = "") -> float:
        """Returns the seconds of the whole job or of one phase, and prints their ratio to `over`."""
        request = parse_request(fields | {"checkpoint": str(self.root / "YuE2-3B")}, self.root)
        options = MemoryOptions(quantization="none", budget_gib=budget)
        clock = Clock()
        result: dict[str, Any] = {}
        seconds = 0.0
        with recorded(song=label, budget=budget, kernels=self.runner.engine.kernels.name) as row:
            self.runner.machine(options, request.speed, Silent())  # The card's one autotuning is no part of a job.
            whole = seconds_of(lambda: result.update(self.runner.run(request, options, self.root / label, clock)))
            seconds = result["seconds"][phase] if phase else whole
            row |= {"seconds": seconds} | ({"ratio": round(seconds / over, 3)} if over else {})
            row |= {"phases": result["seconds"], "torch_gib": result["peak_vram_gib"]}
            row["phase_gib"] = result["phase_peak_vram_gib"]
            row["planned"] = {
                each["name"]: (each["peak_vram_gib"], each["seconds"]) for each in result["plan"]["phases"]
            }
            row["replayed"] = result["plan"]["replayed"]
            row["streamed"] = [each["blocks"]["streamed"] for each in result["plan"]["phases"]]
            row["ran_out"] = [warning for warning in result["warnings"] if "ran out" in warning]
            frames = fields["config"]["semantic"]["max_tokens"]
            if "loras" in fields and frames > TIMED_TOKENS:
                row["token_ms"] = clock.token_ms(frames, frames // 2)
        return seconds

    def keep_random_tokens(self, fields: dict[str, Any]) -> None:
        """As if the song's tokens had been written, so that its job starts with the solver."""
        shutil.rmtree(self.home.cache / "songs", ignore_errors=True)
        options = MemoryOptions(quantization="none")
        task = prepare(
            parse_request(fields | {"checkpoint": str(self.root / "YuE2-3B")}, self.root), options, self.home
        )
        assert isinstance(task, SongTask)
        codes = np.random.default_rng(0).integers(CODES, size=fields["config"]["semantic"]["max_tokens"])
        save_written(
            task.stages("none", self.runner.machine(options).dtype).codes, Written((FIRST_CODE + codes).tolist())
        )


def _redo(bench: _Bench, lengths: Lengths) -> None:
    song = song_fields(lengths.prefix, lengths.frames, True, lengths.steps)
    whole = bench.run("whole", song, SONG_GIB)
    kept = {"continue_from": "whole", "keep_seconds": 0.75 * lengths.frames / FRAMES_PER_SECOND, "seed": 1}
    bench.run("last quarter again", song | kept, SONG_GIB, over=whole)


def _cover(bench: _Bench, lengths: Lengths) -> None:
    """The recording is handed over as samples, so that the machine needs no ffmpeg."""
    song = song_fields(lengths.prefix, lengths.frames, True, 2)
    del song["config"]["abc"]
    samples = np.random.default_rng(0).random(lengths.frames * SAMPLE_RATE // FRAMES_PER_SECOND, np.float32) - 0.5
    (bench.root / "recording.wav").touch()
    with mock.patch.object(recording, "read_mono", return_value=samples):
        bench.run(
            "cover", song | {"cover": "recording.wav", "files": {"transcriber": "sheetsage2.safetensors"}}, SONG_GIB
        )


def _speeds(bench: _Bench, lengths: Lengths) -> None:
    """A song of half the length, whose shorter passes are the likeliest to wait for the host."""
    exact = 0.0
    for label, steps in (("exact", lengths.steps), ("fastest, compiling", 1), ("fastest", lengths.steps)):
        song = song_fields(2 * lengths.prefix // 3, lengths.frames // 2, False, steps, speed=label.partition(",")[0])
        bench.keep_random_tokens(song)
        seconds = bench.run(f"solver, {label}", song, 7, over=exact if label == "fastest" else 0, phase="solve")
        exact = exact or seconds
