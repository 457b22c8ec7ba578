"""Wan's transformer, written to hold three activations and one stage's weights at a time.

Once a block has every token's key and value, the rest of it is local to each token, so it runs in
chunks and in place. Modulation is kept once per distinct timestep, not per token.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.wan.config import PATCH, TEXT_TOKENS, TransformerConfig
from backends.adapters.wan.estimates import held_for_compute, transformer_blocks
from backends.engine.embeddings import timestep_embedding
from backends.engine.kernels.attention.sdpa import attend
from backends.engine.kernels.headroom import stream_eps
from backends.engine.layers import Operand
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block
from backends.engine.streaming.store import BlockStore
from backends.engine.video_attention import Site
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import Weights

ROTARY_THETA = 10000.0
NOISY = 0
CLEAN = 1
"""Rows of the modulation."""


@dataclass(frozen=True)
class Conditions:
    """What one expert is asked for, known before its blocks load."""

    grid: tuple[int, int, int]
    """Latent frames, rows and columns."""
    timesteps: Sequence[float]
    prompts: Sequence[Tensor]
    """One [tokens, text width] for each guidance branch."""
    clean_frames: int = 0
    """Latent frames at the start that are given, at timestep 0, as the 5B takes its image."""


@contextmanager
def load_transformer(
    phase: Phase, config: TransformerConfig, weights: Weights, conditions: Conditions
) -> Iterator["Transformer"]:
    """One expert, ready to predict, with its blocks placed as the plan says."""
    weights = held_for_compute(weights, TYPE_NAMES[phase.dtype])
    transformer = Transformer(phase, config, weights, conditions)
    with phase.blocks(transformer_blocks(weights, config.layers)) as transformer.store:
        yield transformer


def rehearse_pass(
    phase: Phase, config: TransformerConfig, weights: Weights, grid: tuple[int, int, int], branches: int
) -> None:
    """For `PhaseDemand.rehearse`. `grid` is as in `Conditions`."""
    conditions = Conditions(grid, [500.0], [torch.zeros(1, config.text_dim)] * branches)
    with load_transformer(phase, config, weights, conditions) as model:
        model.predict(torch.empty(config.in_channels, *grid), 0, phase.report, is_last=True)


class Transformer:
    store: BlockStore

    def __init__(self, phase: Phase, config: TransformerConfig, weights: Weights, conditions: Conditions) -> None:
        self._config = config
        self._kernels = phase.kernels
        self._layers = phase.layers
        self._dtype = phase.dtype
        self._device = phase.device.torch
        self._to_host = phase.device.to_host
        self._together = phase.settings["branches_together"]
        self._eps = stream_eps(config.eps, phase.dtype)
        self._timesteps = conditions.timesteps
        self._cross_backend = phase.attention_backend(config.head_dim)

        def project(name: str, x: Tensor, dtype: torch.dtype = phase.dtype) -> Tensor:
            return phase.linear(weights, f"condition_embedder.{name}", dtype)(x.to(dtype).to(self._device))

        # The embedders are large and needed once, so they come and go before the blocks arrive.
        embedded = timestep_embedding([*conditions.timesteps, 0.0], config.freq_dim)
        time = project("time_embedder.linear_1", embedded, torch.float32)
        time = project("time_embedder.linear_2", F.silu(time), torch.float32)
        self._block_time = project("time_proj", F.silu(time)).unflatten(1, (6, -1)).cpu().float()
        self._head_time = (time[:, None] + phase.tensor(weights["scale_shift_table"])).cpu()
        # The model attends to the padding after a prompt, so all its rows stay.
        text = torch.cat([F.pad(prompt, (0, 0, 0, TEXT_TOKENS - len(prompt))) for prompt in conditions.prompts])
        text = self._kernels.gelu_(project("text_embedder.linear_1", text))
        self._prompts = project("text_embedder.linear_2", text).split(TEXT_TOKENS)
        self._enter = phase.linear(weights, "patch_embedding", phase.dtype).into_stream()
        self._leave = phase.linear(weights, "proj_out", phase.dtype)

        frames = conditions.grid[0]
        rows, columns = (side // PATCH for side in conditions.grid[1:])
        self._grid = frames, rows, columns
        grids = [(conditions.clean_frames, rows, columns), (frames - conditions.clean_frames, rows, columns)]
        self._attention = phase.video_attention(config.head_dim, grids)
        self._rotary = self._attention.arranged(rope_cos_sin(self._grid, config.head_dim).to(self._device))
        clean = math.prod(grids[0])
        size = phase.settings["chunk_tokens"]
        # Each chunk with its row of the modulation: the step's timestep, or the clean frames'.
        self._chunks = [(part, CLEAN) for part in self._attention.chunks(0, clean, size)]
        self._chunks += [(part, NOISY) for part in self._attention.chunks(clean, len(self._rotary), size)]

    def predict(
        self, latents: Tensor, step: int, report: Callable[[float], None], is_last: bool, is_guided: bool = True
    ) -> list[Tensor]:
        """Each branch's velocity for [channels, frames, rows, columns] latents, on the host in float32."""
        frames, rows, columns = self._grid
        patches = latents.to(self._device).to(self._dtype).view(-1, frames, rows, PATCH, columns, PATCH)
        patches = self._attention.arranged(patches.permute(1, 2, 4, 0, 3, 5).reshape(frames * rows * columns, -1))
        noise = self._timesteps[step] / 1000
        time, head_time = (table[[step, -1]].to(self._device) for table in (self._block_time, self._head_time))
        branches = self._prompts if is_guided else self._prompts[:1]
        groups = [branches[at : at + self._together] for at in range(0, len(branches), self._together)]
        velocities: list[Tensor] = []
        for number, prompts in enumerate(groups):
            states = [self._enter(patches) for _ in prompts]
            memory = torch.empty_like(states[0]), torch.empty_like(states[0])
            for layer, (done, block) in enumerate(self.store.sweep(is_last and number == len(groups) - 1)):
                modulation = block.tensor("scale_shift_table", torch.float32) + time
                modulation[:, 1::3] += 1  # Rows 1 and 4 are scales, stored less one.
                self._self_attention(block, states, memory, modulation[:, :3], layer, noise)
                self._cross_attention(block, states, prompts)
                self._feed_forward(block, states, modulation[:, 3:])
                report((number + done) / len(groups))
            del memory
            velocities += [self._head(states.pop(0), head_time) for _ in prompts]
        return velocities

    def _self_attention(
        self,
        block: Block,
        states: list[Tensor],
        memory: tuple[Tensor, Tensor],
        modulation: Tensor,
        layer: int,
        noise: float,
    ) -> None:
        """`modulation` is [(noisy, clean), (shift, scale, gate), hidden]."""
        kernels = self._kernels
        layers = self._layers
        keys, values = memory
        to_q, to_k, to_v = (layers.linear(block, f"attn1.to_{name}") for name in "qkv")
        to_out = layers.linear(block, "attn1.to_out.0", into_stream=True)
        norm_q, norm_k = (block.tensor(f"attn1.norm_{name}.weight", torch.float32) for name in "qk")

        def normed(x: Tensor, row: int) -> Operand:
            shift, scale, _ = modulation[row]
            return layers.norm_modulate(x, scale, shift, self._eps)

        def queries(hidden: Operand, rows: slice | Tensor) -> Tensor:
            return kernels.rms_rotate_(to_q(hidden), norm_q, self._config.eps, self._rotary[rows])

        def queries_at(x: Tensor, rows: Tensor) -> Tensor:
            return queries(normed(x[rows], NOISY), rows)

        for x in states:
            for part, row in self._chunks:
                hidden = None
                hidden = normed(x[part], row)
                to_k(hidden, out=keys[part])
                to_v(hidden, out=values[part])
                kernels.rms_rotate_(keys[part], norm_k, self._config.eps, self._rotary[part])
            site = Site(layer, noise, partial(queries_at, x))
            attend_to_all = self._attention.over(keys, values, self._config.heads, site)
            # Backwards, to reuse the last chunk's norm. Norming the others again saves a fourth whole activation.
            for part, row in reversed(self._chunks):
                hidden = queries(normed(x[part], row) if hidden is None else hidden, part)
                hidden = attend_to_all(hidden, part)
                layers.add_gated_(x[part], to_out, hidden, modulation[row, 2])
                hidden = None
            del attend_to_all

    def _cross_attention(self, block: Block, states: list[Tensor], prompts: Sequence[Tensor]) -> None:
        kernels = self._kernels
        layers = self._layers
        eps = self._config.eps
        to_q = layers.linear(block, "attn2.to_q")
        to_out = layers.linear(block, "attn2.to_out.0", into_stream=True)
        to_k, to_v = (block.linear(f"attn2.to_{name}", self._dtype) for name in "kv")  # Too few to quantize for.
        norm_q, norm_k = (block.tensor(f"attn2.norm_{name}.weight", torch.float32) for name in "qk")
        scale, shift = (block.tensor(f"norm2.{name}", torch.float32) for name in ("weight", "bias"))
        for x, prompt in zip(states, prompts, strict=True):
            keys = kernels.rms_rotate_(to_k(prompt), norm_k, eps)
            values = to_v(prompt)
            for part, _ in self._chunks:
                hidden = kernels.rms_rotate_(to_q(layers.norm_modulate(x[part], scale, shift, self._eps)), norm_q, eps)
                hidden = attend(self._cross_backend, hidden, keys, values, self._config.heads)
                to_out.add_to(x[part], hidden)
                del hidden

    def _feed_forward(self, block: Block, states: list[Tensor], modulation: Tensor) -> None:
        layers = self._layers
        widen = layers.linear(block, "ffn.net.0.proj")
        narrow = layers.linear(block, "ffn.net.2", into_stream=True)
        for x in states:
            for part, row in self._chunks:
                shift, scale, gate = modulation[row]
                hidden = layers.gelu_(widen(layers.norm_modulate(x[part], scale, shift, self._eps)), "tanh")
                layers.add_gated_(x[part], narrow, hidden, gate)
                del hidden

    def _head(self, x: Tensor, modulation: Tensor) -> Tensor:
        patches = x.new_empty(len(x), PATCH**2 * self._config.out_channels)
        for part, row in self._chunks:
            shift, scale = modulation[row]
            self._leave(self._kernels.norm_modulate(x[part], scale + 1, shift, self._eps), out=patches[part])
        frames, rows, columns = self._grid
        patches = self._attention.restored(patches)
        cells = patches.view(frames, rows, columns, PATCH, PATCH, -1).permute(5, 0, 1, 3, 2, 4)
        return self._to_host(cells.reshape(-1, frames, rows * PATCH, columns * PATCH).float())


def rope_cos_sin(grid: tuple[int, int, int], head_dim: int) -> Tensor:
    """[tokens, pairs, (cos, sin)]. Made on the host, as some Arc cards have no float64."""
    spatial = head_dim // 6
    axes = []
    for axis, pairs in enumerate((head_dim // 2 - 2 * spatial, spatial, spatial)):
        rates = ROTARY_THETA ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
        angles = torch.arange(grid[axis])[:, None] * rates
        cos_sin = torch.stack([angles.cos(), angles.sin()], dim=-1).float()
        along_axis = [side if index == axis else 1 for index, side in enumerate(grid)]
        axes.append(cos_sin.view(*along_axis, pairs, 2).expand(*grid, pairs, 2))
    return torch.cat(axes, dim=3).flatten(0, 2)
