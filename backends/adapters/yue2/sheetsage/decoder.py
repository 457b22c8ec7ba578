"""SheetSage2's decoder: a window's frames to its tokens, always the likeliest that keeps them well formed."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backends.adapters.components.component import Component
from backends.adapters.yue2.sheetsage.config import (
    FIRST_POSITION,
    HEAD_DIM,
    POSITIONS,
    SheetSageConfig,
    decoder_tables,
)
from backends.adapters.yue2.sheetsage.layers import attend_unmasked, gelu_, layer_norm, linear
from backends.adapters.yue2.sheetsage.vocabulary import (
    END,
    IDS,
    STAMPS_PER_SECOND,
    VOCABULARY_SIZE,
    kinds_after,
    value_of,
)
from backends.engine.kernels.attention.sdpa import attend_causally
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block
from backends.engine.streaming.store import BlockStore
from backends.engine.weights.host import TYPE_NAMES
from backends.errors import JobFailed

Attend = Callable[[Tensor], Tensor]
"""From a layer's input to what its heads attended to, side by side."""


class Decoder:
    """A step has the same shapes at every position, so that it can be recorded."""

    def __init__(self, phase: Phase, model: Component[SheetSageConfig], store: BlockStore, dtype: torch.dtype) -> None:
        config = model.config
        device = phase.device.torch
        self._phase = phase
        self._store = store
        self._dtype = dtype
        self._max_tokens = config.max_tokens
        self._heads = config.decoder_size // HEAD_DIM
        self._tables = phase.load(decoder_tables(model.weights, TYPE_NAMES[dtype]))
        shape = (config.decoder_layers, 2, self._heads, config.max_tokens, HEAD_DIM)
        self._written = torch.zeros(shape, dtype=dtype, device=device)
        self._heard: list[Tensor] = []
        """For each layer the frames' keys and values, as in `_written`: [2, heads, frames, head_dim]."""
        self._positions = torch.arange(config.max_tokens, device=device)
        self._cursor = torch.zeros(2, dtype=torch.long, device=device)
        """The last token, and its position."""
        self._x = torch.empty(1, config.decoder_size, dtype=dtype, device=device)
        self._masks: dict[tuple[str, ...], Tensor] = {}
        self.logits = torch.empty(VOCABULARY_SIZE, device=device)
        """Of the latest step."""

    def write(
        self, frames: Tensor, opening: Sequence[int], seconds: float, report: Callable[[float], None]
    ) -> list[int]:
        """The opening and what follows it, up to a time stamp at `seconds`. If cut off, it has no end token."""
        tokens = list(opening)
        self._read(frames.to(self._x.device), tokens[:-1])
        with self._phase.repeating(self._store, self._step_through) as step:
            while len(tokens) < self._max_tokens and tokens[-1] != END:
                self._cursor.copy_(torch.tensor([tokens[-1], len(tokens) - 1]))
                step()
                tokens.append(int((self.logits + self._mask(kinds_after(tokens))).argmax()))
                if tokens[-1] in IDS["stamp"]:
                    reached = value_of(tokens[-1]) / STAMPS_PER_SECOND
                    report(min(reached, seconds))
                    tokens += [END] if reached >= seconds else []
                elif tokens[-1] < END:  # Only NaN gets past the mask.
                    raise JobFailed("The transcriber gave NaN, so its weights are damaged. Download them again.")
        return tokens

    def _mask(self, kinds: tuple[str, ...]) -> Tensor:
        if kinds not in self._masks:
            self._masks[kinds] = torch.full_like(self.logits, -math.inf)
            for kind in kinds:
                self._masks[kinds][IDS[kind].start : IDS[kind].stop] = 0
        return self._masks[kinds]

    def _read(self, frames: Tensor, tokens: Sequence[int]) -> None:
        """Fills each layer's keys and values, of the frames and of the tokens so far."""
        x = self._embedded(torch.tensor(tokens, device=frames.device), self._positions[: len(tokens)])
        self._heard.clear()
        for layer, (_, block) in enumerate(self._store.sweep()):
            x = self._read_through(layer, block, x, frames)

    def _read_through(self, layer: int, block: Block, x: Tensor, frames: Tensor) -> Tensor:
        def attend_to_tokens(x: Tensor) -> Tensor:
            entries = _keys_and_values(block, "self_attn", x)
            self._written[layer, :, :, : len(x)] = _by_head(entries)
            return attend_causally(linear(block, "self_attn.q_proj", x), entries[0], entries[1], self._heads)

        def attend_to_frames(x: Tensor) -> Tensor:
            entries = _keys_and_values(block, "encoder_attn", frames)
            self._heard.append(_by_head(entries).contiguous())
            query = linear(block, "encoder_attn.q_proj", x)
            return attend_unmasked(self._phase, query, entries[0], entries[1])

        return _layer(block, x, attend_to_tokens, attend_to_frames)

    def _step_through(self, layer: int, block: Block) -> None:
        token, position = self._cursor.split(1)

        def attend_to_tokens(x: Tensor) -> Tensor:
            self._written[layer].index_copy_(2, position, _by_head(_keys_and_values(block, "self_attn", x)))
            return _attend_one(linear(block, "self_attn.q_proj", x), self._written[layer], self._positions > position)

        def attend_to_frames(x: Tensor) -> Tensor:
            return _attend_one(linear(block, "encoder_attn.q_proj", x), self._heard[layer], None)

        x = self._x if layer else self._embedded(token, position)
        self._x.copy_(_layer(block, x, attend_to_tokens, attend_to_frames))
        if layer == len(self._written) - 1:
            self.logits.copy_(linear(self._tables, "output_projection", self._x)[0])

    def _embedded(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self._tables.tensor("token_embedding.weight", self._dtype).index_select(0, tokens)
        x += self._tables.tensor(POSITIONS, self._dtype)[FIRST_POSITION:].index_select(0, positions)
        return layer_norm(self._tables, "decoder.layernorm_embedding", x)


def _layer(block: Block, x: Tensor, attend_to_tokens: Attend, attend_to_frames: Attend) -> Tensor:
    for name, attention in (("self_attn", attend_to_tokens), ("encoder_attn", attend_to_frames)):
        x = layer_norm(block, f"{name}_layer_norm", linear(block, f"{name}.out_proj", attention(x)).add_(x))
    return layer_norm(block, "final_layer_norm", linear(block, "fc2", gelu_(linear(block, "fc1", x))).add_(x))


def _keys_and_values(block: Block, name: str, x: Tensor) -> Tensor:
    """[2, tokens, size]."""
    return torch.stack([linear(block, f"{name}.{part}_proj", x) for part in "kv"])


def _by_head(entries: Tensor) -> Tensor:
    """From [2, tokens, size] to [2, heads, tokens, head_dim]."""
    return torch.unflatten(entries, 2, (-1, HEAD_DIM)).transpose(1, 2)


def _attend_one(query: Tensor, entries: Tensor, is_hidden: Tensor | None) -> Tensor:
    """One token's attention as two matmuls, which use the card better than a fused kernel with one query."""
    keys, values = entries.unbind()
    scores = (query.view(-1, 1, HEAD_DIM) * HEAD_DIM**-0.5) @ keys.transpose(1, 2)
    if is_hidden is not None:
        scores.masked_fill_(is_hidden, -math.inf)
    return torch.bmm(scores.softmax(2), values).view_as(query)
