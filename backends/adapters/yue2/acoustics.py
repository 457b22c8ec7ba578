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
from backends.engine.decoding.cache import KeyValueCache
from backends.engine.embeddings import timestep_embedding
from backends.engine.kernels.headroom import stream_eps, to_stream_
from backends.engine.runtime import Phase
from backends.engine.streaming.store import BlockStore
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
    field = Field(phase, model, cache, prefix_tokens, frames, times)
    with phase.blocks(model.blocks(ACOUSTIC_HALF, TYPE_NAMES[phase.dtype])) as field.store:
        yield field


class Field:
    """Its rows are the chunk's frames, with a row of zeros before and after."""

    store: BlockStore

    def __init__(
        self, phase: Phase, model: Model, cache: KeyValueCache, prefix_tokens: int, frames: int, times: Sequence[float]
    ) -> None:
        self._phase, self._config, self._cache, self._prefix = phase, model.config, cache, slice(prefix_tokens)
        config, weights, device, dtype, rows = (
            model.config,
            model.weights,
            phase.device.torch,
            phase.dtype,
            frames + 2,
        )
        self._attention = phase.long_attention(config.head_dim)
        shift, clamped = config.timestep_shift, (min(time, NEAREST_TO_ONE) for time in times)
        waves = timestep_embedding([shift * time / (1 + (shift - 1) * time) for time in clamped], FREQ_DIM).to(device)
        hidden = F.silu(phase.linear(weights, "time_embedder.mlp.0", torch.float32)(waves))
        self._times = phase.linear(weights, "time_embedder.mlp.2", torch.float32)(hidden).to(dtype)
        self._enter, self._leave = (phase.linear(weights, name, dtype) for name in ("vae2llm", "llm2vae"))
        self._last_norm = phase.tensor(weights[LAST_NORM], dtype)
        self._places = phase.tensor(weights[PLACES].rows(0, min(rows, config.max_latent_frames)), dtype)
        self._rotary = text_rotary(config, prefix_tokens, prefix_tokens + rows).to(device)
        self._memory = torch.empty(2, rows + prefix_tokens, config.kv_dim, dtype=dtype, device=device)
        self._chunk_tokens = phase.settings["chunk_tokens"]

    def velocity(self, latents: Tensor, time: int, report: Callable[[float], None], is_last: bool = False) -> Tensor:
        """For float32 [frames, channels] on the device, at the time with that index."""
        phase, config = self._phase, self._config
        x = self._enter(F.pad(latents.to(phase.dtype), (0, 0, 1, 1))).add_(self._times[time])
        x[: len(self._places)] += self._places
        x[len(self._places) :] += self._places[-1]
        parts = to_stream_(x).split(self._chunk_tokens)
        for cache, (done, block) in zip(self._cache.layers, self.store.sweep(is_last), strict=True):
            cache.read(self._prefix, phase.dtype, out=self._memory[:, len(x) :])
            attention = Attention(block, config, phase.layers)
            attention.attend_unmasked(x, self._rotary, self._memory, self._chunk_tokens, self._attention)
            del attention
            feed_forward(block, parts, config, phase.layers)
            report(done)
        eps = stream_eps(config.rms_norm_eps, x.dtype)
        normed = (F.rms_norm(part, x.shape[1:], self._last_norm, eps) for part in parts)
        return torch.cat([self._leave(part) for part in normed])[1:-1].float()

    def midpoint_step(self, latents: Tensor, step: int, report: Callable[[float], None]) -> Tensor:
        """For a field that was given `midpoint_times`."""
        steps = len(self._times) // 2
        middle = latents - self.velocity(latents, 2 * step, lambda done: report(done / 2)) / (2 * steps)
        slope = self.velocity(middle, 2 * step + 1, lambda done: report((1 + done) / 2), is_last=step == steps - 1)
        return latents - slope / steps
