"""Cosmos 3's generation tower, which makes video, sound and actions together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components.qwen_config import QUERY_CHUNKS
from backends.adapters.components.qwen_layer import Attention, feed_forward
from backends.adapters.cosmos3.conditions import Conditions, StateLayout
from backends.adapters.cosmos3.config import FREQ_DIM, GENERATION, PATCH, TransformerConfig
from backends.adapters.cosmos3.estimates import tower_blocks
from backends.adapters.cosmos3.sequence import Branch, TokenSequence
from backends.engine.embeddings import timestep_embedding
from backends.engine.kernels.headroom import stream_eps, to_stream_
from backends.engine.runtime import Phase
from backends.engine.sampling.schedule import TRAIN_STEPS
from backends.engine.streaming.block import Block
from backends.engine.streaming.repeat import RepeatedPass
from backends.engine.video_attention import VideoAttention
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import Weights


@contextmanager
def load_generation_tower(
    phase: Phase, config: TransformerConfig, weights: Weights, conditions: Conditions
) -> Iterator["GenerationTower"]:
    """The tower set up for one clip or chunk, with its blocks placed as the plan says."""
    tower = GenerationTower(phase, config, weights, conditions)
    blocks = tower_blocks(config, weights, GENERATION, TYPE_NAMES[phase.dtype])
    with phase.blocks(blocks) as store, phase.repeating(store, tower.run_block) as tower.run_blocks:
        yield tower


def rehearse_pass(
    phase: Phase, config: TransformerConfig, weights: Weights, sequence: TokenSequence, lengths: Sequence[int]
) -> None:
    """For `PhaseDemand.rehearse`, with prompts of these lengths."""
    layout = StateLayout(sequence.latent_shape, (config.sound_dim, sequence.sound_frames), (sequence.actions, 1))
    layers = config.num_hidden_layers
    texts = [torch.empty(layers, 2, length, config.kv_dim, dtype=phase.dtype) for length in lengths]
    controls = [torch.empty(sequence.latent_shape)] * sequence.controls
    conditions = Conditions(sequence, layout, 0, config.base_fps, [500.0], texts, controls)
    with load_generation_tower(phase, config, weights, conditions) as tower:
        tower.predict(torch.empty(sum(layout.sizes)), 0, phase.report, is_last=True)


@dataclass(frozen=True)
class _Pass:
    """A branch on the device."""

    branch: Branch
    x: Tensor
    """[tokens, hidden size], with the patches in the order that `attention` wants."""
    order: Tensor
    """For each of those, its number among the patches of all controls and of the video."""
    attention: VideoAttention
    rotary: Tensor
    """For the tokens of one call of attention."""
    text: Tensor


class _ActionHeads:
    """One domain's, cut down to its width: the model pads an action with zeros."""

    def __init__(self, phase: Phase, config: TransformerConfig, weights: Weights, domain: int, width: int) -> None:
        def row(name: str) -> Tensor:
            return phase.rows(weights[f"action_proj_{name}.weight"], [domain], phase.dtype)[0]

        self._in = row("in.fc").view(config.action_dim, -1)[:width], row("in.bias")
        self._out = row("out.fc").view(-1, config.action_dim)[:, :width], row("out.bias")[:width]
        self._mark = phase.tensor(weights["action_modality_embed"], phase.dtype)

    def embed(self, actions: Tensor) -> Tensor:
        matrix, bias = self._in
        return actions @ matrix + bias + self._mark

    def velocity(self, x: Tensor) -> Tensor:
        matrix, bias = self._out
        return x @ matrix + bias


class GenerationTower:
    """Every branch of a step goes through a block together, so each weight is expanded once."""

    run_blocks: RepeatedPass

    def __init__(self, phase: Phase, config: TransformerConfig, weights: Weights, conditions: Conditions) -> None:
        self._phase = phase
        self._config = config
        self._conditions = conditions
        self._sequence = conditions.sequence
        self._chunk_tokens = phase.settings["chunk_tokens"]
        self._noise = 1.0
        sequence = conditions.sequence
        device = phase.device.torch
        dtype = phase.dtype

        embedded = timestep_embedding(torch.tensor(conditions.timesteps) * config.timestep_scale, FREQ_DIM).to(device)
        time = F.silu(phase.linear(weights, "time_embedder.linear_1", torch.float32)(embedded))
        self._time = phase.linear(weights, "time_embedder.linear_2", torch.float32)(time).to(dtype)
        ends = ["proj_in", "proj_out"]
        if sequence.sound_frames:
            ends += ["audio_proj_in", "audio_proj_out"]
            self._sound_mark = phase.tensor(weights["audio_modality_embed"], dtype)
        self._ends = {name: phase.linear(weights, name, dtype) for name in ends}
        self._last_norm = phase.tensor(weights["norm_moe_gen.weight"], dtype)
        self._given_actions = None if conditions.given_actions is None else self._on_device(conditions.given_actions)
        if sequence.actions:
            width = conditions.layout.actions[1] if self._given_actions is None else self._given_actions.shape[1]
            self._heads = _ActionHeads(phase, config, weights, conditions.domain, width)
        self._control_patches = [self._patches(self._on_device(latents)) for latents in conditions.controls]

        texts = [text.to(device) for text in conditions.texts]
        branches = sequence.branches(len(texts))
        lengths = [sequence.tokens(branch.controls) for branch in branches]
        self._states = torch.empty(sum(lengths), config.hidden_size, dtype=dtype, device=device)
        self._every_pass = [
            self._set_up(branch, x, texts[branch.text])
            for branch, x in zip(branches, self._states.split(lengths), strict=True)
        ]
        self._passes = self._every_pass
        keys = max(len(each.rotary) + each.text.shape[2] for each in self._passes)
        self._memory = self._states.new_empty(2, keys, config.kv_dim)
        self._mixing = self._states.new_empty(sequence.mixing_rows, config.hidden_size)

    def predict(
        self, latents: Tensor, step: int, report: Callable[[float], None], is_last: bool, is_guided: bool = True
    ) -> list[Tensor]:
        """The velocity for each prompt, on the host in float32. Control guidance is already in the first."""
        passes = [each for each in self._every_pass if is_guided or each.branch.text == 0]
        if len(passes) != len(self._passes):
            self._passes = passes
            self.run_blocks.forget()
        self._noise = self._conditions.timesteps[step] / TRAIN_STEPS
        self._embed(*self._conditions.layout.split(self._on_device(latents)), step=step)
        self.run_blocks(report, is_last)
        velocities = [self._velocity(each).view(latents.shape) for each in self._passes]
        if self._sequence.control_guidance != 1:
            uncontrolled = velocities.pop(1)
            velocities[0] = uncontrolled.lerp_(velocities[0], self._sequence.control_guidance)
        return velocities

    def run_block(self, layer: int, block: Block) -> None:
        """Attention is each branch's own, as their prompts differ in length. The feed-forward takes them together."""
        attention = Attention(block, self._config, self._phase.layers)
        for each in self._passes:
            if each.branch.controls > self._sequence.controls_at_once(each.branch):
                self._attend_to_each_control(attention, each, layer)
            else:
                self._attend(attention, each, each.x, layer)
        del attention
        rows = [self._states[: sum(len(each.x) for each in self._passes)]]
        if self._drops_controls(layer):
            rows = [each.x[-self._sequence.video_tokens :] for each in self._passes]
        parts = [part for each in rows for part in each.split(self._chunk_tokens)]
        feed_forward(block, parts, self._config, self._phase.layers)

    def _drops_controls(self, layer: int) -> bool:
        """Nothing reads what the last layer would make of them."""
        return bool(self._sequence.controls) and layer == self._config.num_hidden_layers - 1

    def _set_up(self, branch: Branch, x: Tensor, text: Tensor) -> _Pass:
        sequence = self._sequence
        device = self._phase.device.torch
        frames, rows, columns = sequence.grid
        given = self._conditions.given_frames
        at_once = sequence.controls_at_once(branch)
        grids = [sequence.grid] * at_once + [(given, rows, columns), (frames - given, rows, columns)]
        attention = self._phase.video_attention(self._config.head_dim, grids)
        rotary = attention.arranged(self._conditions.rotary(self._config, text.shape[2], at_once).to(device))

        size = sequence.video_tokens
        *of_controls, of_video = (attention.arranged(torch.arange((at_once + 1) * size, device=device)) % size).split(
            size
        )
        orders = [of_controls[number % at_once] + number * size for number in range(branch.controls)]
        order = torch.cat([*orders, of_video + sequence.controls * size])
        return _Pass(branch, x, order, attention, rotary, text)

    def _on_device(self, values: Tensor) -> Tensor:
        return values.to(self._phase.device.torch).to(self._phase.dtype)

    def _patches(self, latents: Tensor) -> Tensor:
        """[tokens, patch area * channels]. An odd side is padded."""
        frames, rows, columns = self._sequence.grid
        padded = F.pad(latents, (0, columns * PATCH - latents.shape[3], 0, rows * PATCH - latents.shape[2]))
        patches = padded.reshape(-1, frames, rows, PATCH, columns, PATCH).permute(1, 2, 4, 3, 5, 0)
        return patches.reshape(frames * rows * columns, -1)

    def _embed(self, video: Tensor, sound: Tensor, actions: Tensor, *, step: int) -> None:
        """Only what is noisy is told the time."""
        sequence = self._sequence
        patches = torch.cat([*self._control_patches, self._patches(video)])
        _, rows, columns = sequence.grid
        for each in self._passes:
            x = each.x
            first_action = len(x) - sequence.actions
            self._ends["proj_in"](patches[each.order], out=x[: len(each.order)])
            if sequence.sound_frames:
                x[len(each.order) : first_action] = self._ends["audio_proj_in"](sound.T) + self._sound_mark
            if sequence.actions:
                x[first_action:] = self._heads.embed(actions if self._given_actions is None else self._given_actions)
            first_noisy = each.branch.controls * sequence.video_tokens + self._conditions.given_frames * rows * columns
            x[first_noisy : first_action + len(actions)] += self._time[step]
            to_stream_(x)

    def _attend(self, attention: Attention, each: _Pass, x: Tensor, layer: int) -> None:
        memory = self._memory[:, : len(x) + each.text.shape[2]]
        memory[:, len(x) :] = each.text[layer]  # With no mask, their place among the keys does not matter.
        first = len(x) - self._sequence.video_tokens if self._drops_controls(layer) else 0
        size = QUERY_CHUNKS * self._chunk_tokens
        parts = [*each.attention.chunks(0, first, size), *each.attention.chunks(first, len(x), size)]
        attention.attend_to_video(x, each.rotary, memory, parts, each.attention, layer, self._noise, first)

    def _attend_to_each_control(self, attention: Attention, each: _Pass, layer: int) -> None:
        """NVIDIA's way with several controls: each attends with the video alone, which takes their weighted mean."""
        size = self._sequence.video_tokens
        *controls, video = each.x.split(size)
        pair, before = self._mixing.split(2 * size)
        before.copy_(video)
        total = 0.0
        for control, weight in zip(controls, self._sequence.control_weights, strict=True):
            torch.cat([control, before], out=pair)
            self._attend(attention, each, pair, layer)
            total += weight
            control.copy_(pair[:size])
            video.lerp_(pair[size:], weight / total)

    def _velocity(self, each: _Pass) -> Tensor:
        """Flat, as the solver's state is."""
        sequence = self._sequence
        size = sequence.video_tokens
        x = each.x[each.branch.controls * size :]
        eps = stream_eps(self._config.rms_norm_eps, x.dtype)
        for part in x.split(self._chunk_tokens):
            part.copy_(F.rms_norm(part, x.shape[1:], self._last_norm, eps))

        channels, _, height, width = sequence.latent_shape
        frames, rows, columns = sequence.grid
        arranged = self._ends["proj_out"](x[:size])
        patches = torch.empty_like(arranged).index_copy_(0, each.order[-size:] % size, arranged)
        del arranged
        cells = patches.view(frames, rows, columns, PATCH, PATCH, channels).permute(5, 0, 1, 3, 2, 4)
        parts = [cells.reshape(channels, frames, rows * PATCH, -1)[:, :, :height, :width].flatten()]
        if sequence.sound_frames:
            parts.append(self._ends["audio_proj_out"](x[size : size + sequence.sound_frames]).T.flatten())
        if sequence.actions and self._given_actions is None:
            parts.append(self._heads.velocity(x[-sequence.actions :]).flatten())
        return self._phase.device.to_host(torch.cat(parts).float())
