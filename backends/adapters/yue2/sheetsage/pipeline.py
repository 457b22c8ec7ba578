"""A transcription from top to bottom: samples, frames, tokens, score."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from backends.adapters.components.component import Component
from backends.adapters.yue2.sheetsage.config import HOP, SAMPLE_RATE, WINDOW_SECONDS, SheetSageConfig, working_dtype
from backends.adapters.yue2.sheetsage.decoder import Decoder
from backends.adapters.yue2.sheetsage.encoder import Encoder
from backends.adapters.yue2.sheetsage.events import Transcript
from backends.adapters.yue2.sheetsage.recording import Recording, Window
from backends.engine.runtime import Phase, Run
from backends.engine.weights.host import TYPE_NAMES
from backends.units import clock_time


def listen(run: Run, model: Component[SheetSageConfig], recording: Recording) -> list[Tensor]:
    """Each window's frames, on the host."""
    windows = recording.windows()
    heard: list[Tensor] = []

    def report(done: float) -> None:
        phase.report((len(heard) + done) / len(windows))

    with run.phase("listen") as phase, _load_encoder(phase, model) as encoder:
        for window in windows:
            spectrogram = encoder.log_mel(torch.from_numpy(recording.heard_in(window)))
            heard.append(encoder.encode(spectrogram, report, is_last=window is windows[-1]))
    return heard


def rehearse_listening(phase: Phase, model: Component[SheetSageConfig]) -> None:
    """For `PhaseDemand.rehearse`."""
    with _load_encoder(phase, model) as encoder:
        spectrogram = torch.empty(WINDOW_SECONDS * SAMPLE_RATE // HOP, model.config.stage_channels[0])
        encoder.encode(spectrogram, phase.report, is_last=True)


@contextmanager
def _load_encoder(phase: Phase, model: Component[SheetSageConfig]) -> Iterator[Encoder]:
    dtype = _dtype_of(phase)
    with phase.blocks(model.config.encoder_blocks(model.weights, TYPE_NAMES[dtype])) as store:
        yield Encoder(phase, model, store, dtype)


def _dtype_of(phase: Phase) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, working_dtype(str(phase.dtype).removeprefix("torch.")))
    return dtype


def transcribe(run: Run, model: Component[SheetSageConfig], recording: Recording, heard: list[Tensor]) -> Transcript:
    """From what `listen` returned."""
    transcript = Transcript(recording.seconds, model.config.max_tokens)
    with (
        run.phase("transcribe") as phase,
        phase.blocks(model.config.decoder_blocks(model.weights, TYPE_NAMES[_dtype_of(phase)])) as store,
    ):
        decoder = Decoder(phase, model, store, _dtype_of(phase))
        for window, frames in zip(recording.windows(), heard, strict=True):
            report = partial(_report, phase, window, recording.seconds)
            transcript.add(
                window, decoder.write(frames, transcript.opening(window), window.stop - window.start, report)
            )
    return transcript


def _report(phase: Phase, window: Window, total: float, seconds: float) -> None:
    seconds += window.start
    phase.report(seconds / total, f"{clock_time(seconds)} of {clock_time(total)}")
