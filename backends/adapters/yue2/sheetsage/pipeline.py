"""A transcription from top to bottom: samples, frames, tokens, score."""

from functools import partial

import torch
from torch import Tensor

from backends.adapters.components.component import Component
from backends.adapters.yue2.sheetsage.config import SheetSageConfig, working_dtype
from backends.adapters.yue2.sheetsage.decoder import Decoder
from backends.adapters.yue2.sheetsage.encoder import Encoder
from backends.adapters.yue2.sheetsage.events import Transcript
from backends.adapters.yue2.sheetsage.recording import Recording, Window
from backends.engine.runtime import Phase, Run
from backends.engine.weights.host import TYPE_NAMES
from backends.units import clock_time


def listen(run: Run, model: Component[SheetSageConfig], recording: Recording) -> list[Tensor]:
    """Each window's frames, on the host."""
    dtype = getattr(torch, working_dtype(run.plan.dtype))
    windows = recording.windows()

    def report(number: int, done: float) -> None:
        phase.report((number + done) / len(windows))

    with (
        run.phase("listen") as phase,
        phase.blocks(model.config.encoder_blocks(model.weights, TYPE_NAMES[dtype])) as store,
    ):
        encoder = Encoder(phase, model, store, dtype)
        return [
            encoder.encode(torch.from_numpy(recording.heard_in(window)), partial(report, number), window is windows[-1])
            for number, window in enumerate(windows)
        ]


def transcribe(run: Run, model: Component[SheetSageConfig], recording: Recording, heard: list[Tensor]) -> Transcript:
    """From what `listen` returned."""
    dtype = getattr(torch, working_dtype(run.plan.dtype))
    transcript = Transcript(recording.seconds, model.config.max_tokens)
    with (
        run.phase("transcribe") as phase,
        phase.blocks(model.config.decoder_blocks(model.weights, TYPE_NAMES[dtype])) as store,
    ):
        decoder = Decoder(phase, model, store, dtype)
        for window, frames in zip(recording.windows(), heard, strict=True):
            report = partial(_report, phase, window, recording.seconds)
            transcript.add(
                window, decoder.write(frames, transcript.opening(window), window.stop - window.start, report)
            )
    return transcript


def _report(phase: Phase, window: Window, total: float, seconds: float) -> None:
    seconds += window.start
    phase.report(seconds / total, f"{clock_time(seconds)} of {clock_time(total)}")
