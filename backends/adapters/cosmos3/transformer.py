"""Cosmos 3's transformer as two towers.

Text attends only to text and sees no timestep, so its tower runs once for each prompt and leaves only keys and
values. The generation tower attends to those and to its own, and is all that denoising needs.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components.qwen_layer import Attention, feed_forward, rotary_rates, rotary_table, text_rotary
from backends.adapters.cosmos3.config import FREQ_DIM, GENERATION, PATCH, TEXT, TransformerConfig
from backends.adapters.cosmos3.estimates import tower_blocks
from backends.engine.embeddings import timestep_embedding
from backends.engine.kernels.attention.sdpa import attend_causally
from backends.engine.kernels.headroom import stream_eps, to_stream_
from backends.engine.planning.demand import chunks
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block
from backends.engine.streaming.repeat import RepeatedPass
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import Weights


def _rotary_table(config: TransformerConfig, positions: Tensor) -> Tensor:
    """From [tokens, (time, row, column)]."""
    sections, rates = config.rope_axes_dim or config.rope_scaling.mrope_section, rotary_rates(config)
    axes = torch.zeros(len(rates), dtype=torch.long)  # The axes take turns until rows and columns have their share.
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return rotary_table(positions[:, axes] * rates)


def text_keys_and_values(
    phase: Phase, config: TransformerConfig, weights: Weights, prompts: Sequence[list[int]]
) -> list[Tensor]:
    """For each prompt, [layers, (keys, values), tokens, key width] on the host. One pass serves them all."""
    dtype = phase.dtype
    states = [to_stream_(phase.rows(weights["embed_tokens.weight"], ids, dtype)) for ids in prompts]
    rotary = text_rotary(config, 0, max(map(len, prompts))).to(phase.device.torch)
    results = [torch.empty(config.num_hidden_layers, 2, len(ids), config.kv_dim, dtype=dtype) for ids in prompts]
    with phase.blocks(tower_blocks(config, weights, TEXT, TYPE_NAMES[dtype])) as store:
        for layer, (done, block) in enumerate(store.sweep(is_last=True)):
            is_last = layer == config.num_hidden_layers - 1
            attention = Attention(block, config, phase.layers)
            for x, result in zip(states, results, strict=True):
                normed, turns = attention.normed(x), rotary[: len(x)]
                keys, values = result[layer] = attention.keys_and_values(normed, turns)
                if not is_last:
                    queries = attention.queries(normed, turns)
                    attention.add_to(x, attend_causally(queries, keys, values, config.num_key_value_heads))
                    del queries
                del normed, keys, values
            del attention
            if not is_last:
                feed_forward(block, states, config, phase.layers)
            phase.report(done)
    return results


@dataclass(frozen=True)
class Conditions:
    latent_shape: tuple[int, int, int, int]
    given_frames: int
    """Latent frames at the start that are clean, and stay as they are."""
    latent_fps: float
    sound_frames: int
    timesteps: Sequence[float]
    texts: Sequence[Tensor]
    """The text tower's keys and values for each guidance branch."""

    def split(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The solver steps one flat tensor: the picture's latents, then the sound's as [channels, frames]."""
        picture, sound = latents.tensor_split([math.prod(self.latent_shape)])
        return picture.view(self.latent_shape), sound.view(len(sound) // max(self.sound_frames, 1), self.sound_frames)


@contextmanager
def load_generation_tower(
    phase: Phase, config: TransformerConfig, weights: Weights, conditions: Conditions
) -> Iterator["GenerationTower"]:
    tower = GenerationTower(phase, config, weights, conditions)
    blocks = tower_blocks(config, weights, GENERATION, TYPE_NAMES[phase.dtype])
    with phase.blocks(blocks) as store, phase.repeating(store, tower.run_block) as tower.run_blocks:
        yield tower


class GenerationTower:
    """Its tokens are the picture's patches, then the sound's frames. Each weight is expanded once for both branches."""

    run_blocks: RepeatedPass

    def __init__(self, phase: Phase, config: TransformerConfig, weights: Weights, conditions: Conditions) -> None:
        self._phase, self._config, self._conditions = phase, config, conditions
        device, dtype = phase.device.torch, phase.dtype
        self._attention = phase.long_attention(config.head_dim)
        waves = timestep_embedding(torch.tensor(conditions.timesteps) * config.timestep_scale, FREQ_DIM).to(device)
        time = F.silu(phase.linear(weights, "time_embedder.linear_1", torch.float32)(waves))
        self._time = phase.linear(weights, "time_embedder.linear_2", torch.float32)(time).to(dtype)
        ends = ("proj_in", "proj_out", *("audio_proj_in", "audio_proj_out") * bool(conditions.sound_frames))
        self._ends = {name: phase.linear(weights, name, dtype) for name in ends}
        self._last_norm = phase.tensor(weights["norm_moe_gen.weight"], dtype)
        self._sound_mark = phase.tensor(weights["audio_modality_embed"], dtype) if conditions.sound_frames else None

        _, frames, rows, columns = conditions.latent_shape
        self._grid = frames, -(-rows // PATCH), -(-columns // PATCH)
        self._pictures = math.prod(self._grid)
        tokens, longest = self._pictures + conditions.sound_frames, max(text.shape[2] for text in conditions.texts)
        self._chunks = chunks(0, tokens, phase.settings["chunk_tokens"])
        self._states = torch.empty(len(conditions.texts), tokens, config.hidden_size, dtype=dtype, device=device)
        self._every_state = self._states  # An unguided step uses only the first.
        self._memory = self._states.new_empty(2, tokens + longest, config.kv_dim)
        self._texts = [text.to(device) for text in conditions.texts]
        # Time starts after the text, so the branches' angles differ.
        self._rotary = [_rotary_table(config, self._positions(text.shape[2])).to(device) for text in self._texts]

    def _positions(self, text_tokens: int) -> Tensor:
        config, conditions = self._config, self._conditions
        start = text_tokens + config.unified_3d_mrope_temporal_modality_margin
        times, rows, columns = (torch.arange(side, dtype=torch.float32) for side in self._grid)
        pictures = torch.cartesian_prod(times / conditions.latent_fps * (config.base_fps / 4) + start, rows, columns)
        sound = torch.zeros(conditions.sound_frames, 3)
        sound[:, 0] = torch.arange(conditions.sound_frames) / config.sound_latent_fps * config.base_fps + start
        return torch.cat([pictures, sound])

    def predict(
        self, latents: Tensor, step: int, report: Callable[[float], None], is_last: bool, is_guided: bool = True
    ) -> list[Tensor]:
        states = self._every_state if is_guided else self._every_state[:1]
        if len(states) != len(self._states):
            self._states = states
            self.run_blocks.forget()
        self._embed(*self._conditions.split(latents.to(self._phase.device.torch).to(self._phase.dtype)), step)
        self.run_blocks(report, is_last)
        return [self._velocity(x) for x in self._states]

    def run_block(self, layer: int, block: Block) -> None:
        """Attention is each branch's own, as their prompts differ in length. The feed-forward takes them together."""
        self._attend(block, layer)
        rows = self._states.flatten(0, 1).split(self._phase.settings["chunk_tokens"])
        feed_forward(block, rows, self._config, self._phase.layers)

    def _embed(self, picture: Tensor, sound: Tensor, step: int) -> None:
        frames, rows, columns = self._grid
        padded = F.pad(picture, (0, columns * PATCH - picture.shape[3], 0, rows * PATCH - picture.shape[2]))
        patches = padded.view(-1, frames, rows, PATCH, columns, PATCH).permute(1, 2, 4, 3, 5, 0)
        x = self._states[0]
        self._ends["proj_in"](patches.reshape(self._pictures, -1), out=x[: self._pictures])
        if self._sound_mark is not None:
            x[self._pictures :] = self._ends["audio_proj_in"](sound.T) + self._sound_mark
        x[self._conditions.given_frames * rows * columns :] += self._time[step]
        self._states[1:] = to_stream_(x)

    def _attend(self, block: Block, layer: int) -> None:
        attention = Attention(block, self._config, self._phase.layers)
        for x, text, rotary in zip(self._states, self._texts, self._rotary, strict=False):
            memory = self._memory[:, : len(x) + text.shape[2]]
            memory[:, len(x) :] = text[layer]  # With no mask, their place among the keys does not matter.
            attention.attend_unmasked(x, rotary, memory, self._phase.settings["chunk_tokens"], self._attention)

    def _velocity(self, x: Tensor) -> Tensor:
        eps = stream_eps(self._config.rms_norm_eps, x.dtype)
        for part in self._chunks:
            x[part] = F.rms_norm(x[part], x.shape[1:], self._last_norm, eps)
        (channels, _, height, width), (frames, rows, columns) = self._conditions.latent_shape, self._grid
        patches = self._ends["proj_out"](x[: self._pictures]).view(frames, rows, columns, PATCH, PATCH, channels)
        patches[: self._conditions.given_frames] = 0
        picture = patches.permute(5, 0, 1, 3, 2, 4).reshape(channels, frames, rows * PATCH, -1)[:, :, :height, :width]
        parts = [picture.flatten()]
        if self._sound_mark is not None:
            parts.append(self._ends["audio_proj_out"](x[self._pictures :]).T.flatten())
        return self._phase.device.to_host(torch.cat(parts).float())
