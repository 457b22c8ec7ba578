"""YuE2's acoustic half: a velocity field over a chunk's latents, which attends to the token half's cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components.qwen_layer import Attention, feed_forward, text_rotary
from backends.adapters.yue2.config import ACOUSTIC_HALF, FREQ_DIM, LAST_NORM, PLACES
from backends.adapters.yue2.weights import Model
from backends.adapters.yue2.writer import empty_cache
from backends.engine.decoding.cache import KeyValueCache
from backends.engine.embeddings import timestep_embedding
from backends.engine.kernels.headroom import stream_eps, to_stream_
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block
from backends.engine.streaming.repeat import RepeatedPass
from backends.engine.weights.host import TYPE_NAMES

NEAREST_TO_ONE = 1 / (1 + math.exp(-20))
"""The model takes its time as a logit that is clamped to 20."""


def midpoint_times(steps: int) -> list[float]:
    """The start and the middle of each step, from 1 down."""
    return [1 - half / (2 * steps) for half in range(2 * steps)]


@contextmanager
def load_field(
    phase: Phase, model: Model, cache: KeyValueCache, prefix_tokens: int, frames: int, times: Sequence[float]
) -> Iterator["Field"]:
    """For so many frames, after the cache's first `prefix_tokens` rows."""
    field = Field(phase, model, cache, prefix_tokens, frames, times)
    with (
        phase.blocks(model.blocks(ACOUSTIC_HALF, TYPE_NAMES[phase.dtype])) as store,
        phase.repeating(store, field.run_block) as field.run_pass,
    ):
        yield field


def rehearse_pass(phase: Phase, model: Model, cache_rows: int, is_8_bit: bool, prompt_tokens: int, frames: int) -> None:
    """For `PhaseDemand.rehearse`."""
    cache = empty_cache(phase, model, [cache_rows], is_8_bit)
    with load_field(phase, model, cache, prompt_tokens + frames + 1, frames, midpoint_times(1)) as field:
        latents = torch.empty(frames, model.config.latent_dim, device=phase.device.torch)
        field.midpoint_step(latents, 0, phase.report, held=latents[:0])


class Field:
    """Its rows are the chunk's frames, with a row of zeros before and after.

    A pass reads and writes the same tensors every time, so that it can be recorded. The quantized kernels are many
    and short, and launched one by one they would leave a fast card waiting for the host.
    """

    run_pass: RepeatedPass

    def __init__(
        self, phase: Phase, model: Model, cache: KeyValueCache, prefix_tokens: int, frames: int, times: Sequence[float]
    ) -> None:
        config = model.config
        weights = model.weights
        device = phase.device.torch
        dtype = phase.dtype
        rows = frames + 2
        self._phase = phase
        self._config = config
        self._cache = cache
        self._prefix = slice(prefix_tokens)
        self._chunk_tokens = phase.settings["chunk_tokens"]
        self._attention = phase.long_attention(config.head_dim)

        shift = config.timestep_shift
        clamped = (min(time, NEAREST_TO_ONE) for time in times)
        embedded = timestep_embedding([shift * time / (1 + (shift - 1) * time) for time in clamped], FREQ_DIM)
        hidden = F.silu(phase.linear(weights, "time_embedder.mlp.0", torch.float32)(embedded.to(device)))
        self._times = phase.linear(weights, "time_embedder.mlp.2", torch.float32)(hidden).to(dtype)
        self._enter = phase.linear(weights, "vae2llm", dtype)
        self._leave = phase.linear(weights, "llm2vae", dtype)
        self._last_norm = phase.tensor(weights[LAST_NORM], dtype)
        self._places = phase.tensor(weights[PLACES].rows(0, min(rows, config.max_latent_frames)), dtype)
        self._rope = text_rotary(config, prefix_tokens, prefix_tokens + rows).to(device)

        self._latents = torch.zeros(rows, config.latent_dim, dtype=dtype, device=device)
        self._velocity = torch.empty_like(self._latents)
        self._x = torch.empty(rows, config.hidden_size, dtype=dtype, device=device)
        self._memory = torch.empty(2, rows + prefix_tokens, config.kv_dim, dtype=dtype, device=device)
        """One layer's keys and values: the rows' own, and then the prefix's."""

    def velocity(self, latents: Tensor, time: int, report: Callable[[float], None], is_last: bool = False) -> Tensor:
        """For float32 [frames, channels] on the device, at the time with that index."""
        self._latents[1:-1] = latents
        x = self._enter(self._latents, out=self._x).add_(self._times[time])
        x[: len(self._places)] += self._places
        x[len(self._places) :] += self._places[-1]
        to_stream_(x)
        self.run_pass(report, is_last)
        return self._velocity[1:-1].to(torch.float32, copy=True)

    def run_block(self, layer: int, block: Block) -> None:
        """One layer of a pass. The last leaves the velocity."""
        phase = self._phase
        x = self._x
        parts = x.split(self._chunk_tokens)
        self._cache.layers[layer].read(self._prefix, phase.dtype, out=self._memory[:, len(x) :])
        attention = Attention(block, self._config, phase.layers)
        attention.attend_unmasked(x, self._rope, self._memory, self._chunk_tokens, self._attention)
        del attention
        feed_forward(block, parts, self._config, phase.layers)
        if layer == len(self._cache.layers) - 1:
            eps = stream_eps(self._config.rms_norm_eps, x.dtype)
            for part, out in zip(parts, self._velocity.split(self._chunk_tokens), strict=True):
                self._leave(F.rms_norm(part, x.shape[1:], self._last_norm, eps), out=out)

    def midpoint_step(self, latents: Tensor, step: int, report: Callable[[float], None], held: Tensor) -> Tensor:
        """For a field that was given `midpoint_times`.

        `held` is the velocity of the first frames, which takes them straight from their noise to given latents.
        """
        steps = len(self._times) // 2
        slope = self.velocity(latents, 2 * step, lambda done: report(done / 2))
        slope[: len(held)] = held
        middle = latents - slope / (2 * steps)
        slope = self.velocity(middle, 2 * step + 1, lambda done: report((1 + done) / 2), is_last=step == steps - 1)
        slope[: len(held)] = held
        return latents - slope / steps
