"""A six-minute cover in a song's least memory, its last quarter redone, and the solver at each speed.

PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python -m benchmarks.yue2.editing FOLDER [--home DIR] [--write-only]
"""

import argparse
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

from backends.adapters import parse_request
from backends.adapters.request import Request
from backends.adapters.yue2.config import ACOUSTIC_HALF, TOKEN_HALF, TransformerConfig
from backends.adapters.yue2.protocol import CODES, FIRST_CODE, FRAMES_PER_SECOND
from backends.adapters.yue2.request import MODEL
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
from benchmarks.predictions.files import write_weights
from benchmarks.weights import random_weight, write_safetensors
from benchmarks.yue2.shoehorn import FRAMES, PREFIX, PROMPT, TIMED_TOKENS, Clock, song_fields

SONG_GIB = 4.5
LORA_RANK = 32
TIMED_STEPS = 8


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


def measure(root: Path, home: Home, lengths: Lengths) -> None:
    """All in one process, after a short song has calibrated the card and compiled the kernels."""
    with tempfile.TemporaryDirectory(dir=root) as out:
        bench = _Bench(root, home, Path(out))
        bench.forget_songs()
        bench.run("warm-up", song_fields(PROMPT + 34, 32, False, 1), SONG_GIB)
        _cover_and_redo(bench, lengths)
        _speeds(bench, lengths)
        song = song_fields(lengths.prefix, lengths.lora_frames, False, 1)
        _, clock = bench.run("with a LoRA", song | {"loras": [{"path": "lora.safetensors", "strength": 0.1}]}, 7)
        with recorded(song="a token with a LoRA") as row:
            row["token_ms"] = clock.token_ms(lengths.lora_frames, lengths.lora_frames // 2)


class _Bench:
    def __init__(self, root: Path, home: Home, out: Path) -> None:
        self.root = root
        self.home = home
        self.out = out
        self.runner = Runner(home)

    def run(self, label: str, fields: dict[str, Any], budget: float) -> tuple[dict[str, Any], Clock]:
        """Prints the job's row, and returns it with the times of its reports."""
        request = self._request(fields)
        options = MemoryOptions(quantization="none", budget_gib=budget)
        clock = Clock()
        result: dict[str, Any] = {}
        with recorded(song=label, budget=budget, kernels=self.runner.engine.kernels.name) as row:
            self.runner.machine(options, request.speed, Silent())  # The card's one autotuning is no part of a job.
            row["seconds"] = seconds_of(
                lambda: result.update(self.runner.run(request, options, self.out / label, clock))
            )
            plan = result["plan"]
            row |= {"phases": result["seconds"], "torch_gib": result["peak_vram_gib"], "replayed": plan["replayed"]}
            row["phase_gib"] = result["phase_peak_vram_gib"]
            row["planned"] = {each["name"]: (each["peak_vram_gib"], each["seconds"]) for each in plan["phases"]}
            row["streamed"] = [each["blocks"]["streamed"] for each in plan["phases"]]
            row["ran_out"] = [warning for warning in result["warnings"] if "ran out" in warning]
        return row, clock

    def forget_songs(self) -> None:
        shutil.rmtree(self.home.cache / "songs", ignore_errors=True)

    def keep_random_tokens(self, fields: dict[str, Any]) -> None:
        """As if the song's tokens had been written, so that its job starts with the solver."""
        options = MemoryOptions(quantization="none")
        task = prepare(self._request(fields), options, self.home)
        assert isinstance(task, SongTask)
        codes = FIRST_CODE + np.random.default_rng(0).integers(CODES, size=fields["config"]["semantic"]["max_tokens"])
        save_written(task.stages("none", self.runner.machine(options).dtype).codes, Written(codes.tolist()))

    def _request(self, fields: dict[str, Any]) -> Request:
        return parse_request(fields | {"checkpoint": str(self.root / "YuE2-3B")}, self.root)


def _cover_and_redo(bench: _Bench, lengths: Lengths) -> None:
    """The recording is handed over as samples, so that the machine needs no ffmpeg."""
    song = song_fields(lengths.prefix, lengths.frames, True, lengths.steps)
    del song["config"]["abc"]
    samples = np.random.default_rng(0).random(lengths.frames * SAMPLE_RATE // FRAMES_PER_SECOND, np.float32) - 0.5
    (bench.out / "recording.wav").touch()
    covering = {"cover": str(bench.out / "recording.wav"), "files": {"transcriber": "sheetsage2.safetensors"}}
    with mock.patch.object(recording, "read_mono", return_value=samples):
        whole, _ = bench.run("cover", song | covering, SONG_GIB)
    if "failed" in whole:  # A song from a score can still be redone.
        whole, _ = bench.run("cover", song_fields(lengths.prefix, lengths.frames, False, lengths.steps), SONG_GIB)
    kept = {"continue_from": str(bench.out / "cover"), "keep_seconds": 0.75 * lengths.frames / FRAMES_PER_SECOND}
    redo, _ = bench.run("last quarter again", song | kept | {"seed": 1}, SONG_GIB)
    with recorded(song="the redo over the whole song") as row:
        transcribing = sum(whole["phases"].get(phase, 0) for phase in ("listen", "transcribe"))
        row["ratio"] = round(redo["seconds"] / whole["seconds"], 3)
        row["ratio_without_making_a_score"] = round(redo["seconds"] / (whole["seconds"] - transcribing), 3)


def _speeds(bench: _Bench, lengths: Lengths) -> None:
    """A song of half the length, whose shorter passes are the likeliest to wait for the host."""
    clocks = {}
    for speed in ("exact", "fastest"):
        song = song_fields(2 * lengths.prefix // 3, lengths.frames // 2, False, TIMED_STEPS, speed=speed)
        bench.keep_random_tokens(song)
        _, clocks[speed] = bench.run(f"solver, {speed}", song, 7)
    with recorded(song="a solver pass") as row:
        row |= {speed: clock.pass_seconds() for speed, clock in clocks.items()}
        row["ratio"] = round(row["fastest"] / row["exact"], 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the weights are, or are to be written: 10 GB")
    parser.add_argument("--home", type=Path, help="one that is calibrated already; FOLDER/home by default")
    parser.add_argument("--write-only", action="store_true")
    arguments = parser.parse_args()
    root = arguments.folder.absolute()
    if not (root / "lora.safetensors").exists():
        write_weights(root, [MODEL])
        write_files(root, SheetSageConfig(), TransformerConfig())
        torch.cuda.empty_cache()
    if not arguments.write_only:
        measure(root, Home(arguments.home or root / "home"), Lengths())


if __name__ == "__main__":
    main()
