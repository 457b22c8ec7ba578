"""YuE2's token half. It reads a prompt many tokens at a time, and writes one token a step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from backends.adapters.components.qwen_layer import Attention, feed_forward, text_rotary
from backends.adapters.yue2.config import LAST_NORM, TOKEN_HALF, TOKEN_TABLE
from backends.adapters.yue2.estimates import READING_TOKENS, span_rows
from backends.adapters.yue2.protocol import VOCABULARIES
from backends.adapters.yue2.stages import Written
from backends.adapters.yue2.weights import Model
from backends.engine.decoding.cache import Cursor, KeyValueCache
from backends.engine.decoding.checkpoint import TokenCheckpoint
from backends.engine.decoding.sampler import Rules, Sampler
from backends.engine.kernels.attention.sdpa import attend_causally
from backends.engine.kernels.choice import token_kernels
from backends.engine.kernels.headroom import stream_eps, to_stream_
from backends.engine.planning.demand import chunks
from backends.engine.runtime import Phase
from backends.engine.sampling import solver
from backends.engine.sampling.saver import Saver
from backends.engine.streaming.block import Block
from backends.engine.streaming.store import BlockStore
from backends.engine.weights.host import TYPE_NAMES
from backends.errors import DeadEnd

LOOK_EVERY = 16
"""Recorded steps run this many at a time before the host looks for the end token."""


@contextmanager
def load_writer(phase: Phase, model: Model, capacities: Sequence[int], is_8_bit: bool) -> Iterator["Writer"]:
    config = model.config
    with phase.blocks(model.blocks(TOKEN_HALF, TYPE_NAMES[phase.dtype])) as store:
        sizes = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
        cache = KeyValueCache(*sizes, capacities, torch.int8 if is_8_bit else phase.dtype, phase.device.torch)
        yield Writer(phase, model, store, cache)


@dataclass(frozen=True)
class Writer:
    phase: Phase
    model: Model
    store: BlockStore
    cache: KeyValueCache

    def read(
        self, ids: Sequence[int], known: int = 0, branch: int = 0, report: Callable[[float], None] | None = None
    ) -> Tensor:
        """Adds to the cache all but the first `known` tokens, which it holds, and returns their last hidden states."""
        phase, config, start = self.phase, self.model.config, self.cache.starts[branch]
        x = to_stream_(phase.rows(self.model.weights[TOKEN_TABLE], ids[known:], phase.dtype))
        rotary, parts = text_rotary(config, known, len(ids)).to(x.device), chunks(0, len(x), READING_TOKENS)
        for cache, (done, block) in zip(self.cache.layers, self.store.sweep(), strict=True):
            attention = Attention(block, config, phase.layers)
            for part in parts:
                normed, stop = attention.normed(x[part]), start + known + part.stop
                cache.write(slice(start + known + part.start, stop), attention.keys_and_values(normed, rotary[part]))
                keys, values = cache.read(slice(start, stop), phase.dtype)
                queries = attention.queries(normed, rotary[part])
                attention.add_to(x[part], attend_causally(queries, keys, values, config.num_key_value_heads))
                del keys, values
            del attention
            feed_forward(block, [x[part] for part in parts], config, phase.layers)
            if report:
                report(done)
        return x

    def token_checkpoint(self, folder: Path, prompts: Sequence[Sequence[int]]) -> TokenCheckpoint:
        return TokenCheckpoint(folder, self.cache, [len(prompt) for prompt in prompts], self.phase.aside)

    def write(
        self, stage: str, prompts: Sequence[list[int]], rules: Rules, seed: int, report: Callable[[int], None],
        folder: Path,
    ) -> Written:  # fmt: skip
        """Goes on from prompts that are in the cache but for their last token, which is the same in each.

        What it writes is saved in `folder`, and it starts after what it finds there.
        """
        phase, first_id, token_checkpoint = (
            self.phase,
            VOCABULARIES[stage].ids.start,
            self.token_checkpoint(folder, prompts),
        )
        step = _Step(self, stage, prompts, Sampler(rules, len(VOCABULARIES[stage].ids), seed, phase.device.torch))
        rows = token_checkpoint.restore(rules.max_tokens)
        step.skip(rows)
        step.take(first_id + rows[-1] if rows else prompts[0][-1])
        with phase.repeating(self.store, step.run_block) as run_step, Saver(solver.SAVE_EVERY_SECONDS) as saver:
            for count in range(len(rows) + 1, rules.max_tokens + 1):
                if step.widen_spans(count):
                    run_step.forget()
                run_step()
                if run_step.is_recorded and step.has_table and count % LOOK_EVERY and count < rules.max_tokens:
                    continue
                new = step.sampler.tokens(len(rows), count)
                if not math.isfinite(step.sampler.checksum):
                    raise DeadEnd(
                        f"The token model gave NaN by token {count}. The usual causes are an overflow in float16 (try "
                        "--dtype bfloat16) and a damaged weight file."
                    )
                rows += new[: new.index(rules.end)] if rules.end in new else new
                saver.offer(partial(token_checkpoint.save, rows, len(rows)))
                if rules.end in new:
                    break
                if not step.has_table:
                    step.take(first_id + rows[-1])
                report(count)
            if stage == "abc":
                saver.withdraw()  # The score's whole cache is saved next.
        return Written([first_id + row for row in rows], is_truncated=len(rows) == rules.max_tokens)


class _Step:
    """One token through every layer, the head and the sampler, leaving the next token's embedding in its place."""

    def __init__(self, writer: Writer, stage: str, prompts: Sequence[list[int]], sampler: Sampler) -> None:
        phase, model, device = writer.phase, writer.model, writer.phase.device.torch
        self._writer, self.sampler, self._lengths = writer, sampler, [len(prompt) for prompt in prompts]
        self._kernels, type_name = token_kernels(phase.kernels, phase.device), TYPE_NAMES[phase.dtype]
        phase.device.release_cached_memory()  # What reading the prompts left would stay under the tables.
        self.has_table = bool(phase.settings["table_on_card"])
        self._table = to_stream_(phase.tensor(model.table(stage, type_name), phase.dtype)) if self.has_table else None
        self._head = phase.load(model.head(stage, type_name)).packed("head", phase.dtype)
        self._last_norm = phase.tensor(model.weights[LAST_NORM], phase.dtype)
        self._x = torch.empty(len(prompts), model.config.hidden_size, dtype=phase.dtype, device=device)
        rotary = text_rotary(model.config, 0, max(self._lengths) + sampler.rules.max_tokens).to(device)
        starts, lengths = (torch.tensor(values, device=device) for values in (writer.cache.starts, self._lengths))
        self._cursor = Cursor(starts, lengths - 1, rotary, [])

    def skip(self, tokens: Sequence[int]) -> None:
        """Past those that an earlier run wrote."""
        self.sampler.recall(tokens)
        self._cursor.positions += len(tokens)

    def take(self, token: int) -> None:
        """Reads the next token's embedding from the file."""
        self._x[:] = to_stream_(
            self._writer.phase.rows(self._writer.model.weights[TOKEN_TABLE], [token], self._x.dtype)
        )

    def widen_spans(self, count: int) -> bool:
        """Returns whether the step's shapes changed."""
        branches = zip(self._writer.cache.starts, self._lengths, strict=True)
        spans = [slice(start, start + span_rows(length, count)) for start, length in branches]
        has_changed, self._cursor.spans = spans != self._cursor.spans, spans
        return has_changed and self._kernels.needs_spans

    def run_block(self, layer: int, block: Block) -> None:
        kernels, x, caches = self._kernels, self._x, self._writer.cache.layers
        head_eps = self._writer.model.config.rms_norm_eps
        eps = stream_eps(head_eps, x.dtype)
        epsilons = {"norm1": eps, "norm2": eps, "norm_q": head_eps, "norm_k": head_eps}
        norms = {name: (block.tensor(f"{name}.weight", x.dtype), each) for name, each in epsilons.items()}
        qkv = kernels.project(x, norms["norm1"], [block.packed(name, x.dtype) for name in "qkv"], x.dtype)
        attended = kernels.attend(qkv, norms["norm_q"], norms["norm_k"], caches[layer], self._cursor)
        kernels.add_matvec_(x, to_stream_(attended), block.packed("out", x.dtype))
        hidden = kernels.gated(x, norms["norm2"], block.packed("gate", x.dtype), block.packed("up", x.dtype))
        kernels.add_matvec_(x, hidden, block.packed("down", x.dtype))
        if layer == len(caches) - 1:
            token = self.sampler.choose(kernels.project(x, (self._last_norm, eps), [self._head], torch.float32))
            self._cursor.positions += 1
            if self._table is not None:
                torch.index_select(self._table, 0, token.expand(len(x)), out=x)
