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
from backends.engine.decoding.matmuls import StepMatmuls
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
    """With an empty cache of so many rows for each branch."""
    with phase.blocks(model.blocks(TOKEN_HALF, TYPE_NAMES[phase.dtype])) as store:
        yield Writer(phase, model, store, empty_cache(phase, model, capacities, is_8_bit))


def empty_cache(phase: Phase, model: Model, capacities: Sequence[int], is_8_bit: bool) -> KeyValueCache:
    """With so many rows for each branch."""
    config = model.config
    sizes = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    return KeyValueCache(*sizes, capacities, torch.int8 if is_8_bit else phase.dtype, phase.device.torch)


def rehearse_step(phase: Phase, model: Model, is_8_bit: bool, stage: str, prompts: Sequence[int], rules: Rules) -> None:
    """For `PhaseDemand.rehearse`: the last token after prompts of these lengths."""
    with load_writer(phase, model, [span_rows(prompt, rules.max_tokens) for prompt in prompts], is_8_bit) as writer:
        step = _Step(writer, stage, prompts, rules, seed=0)
        step.widen_spans(rules.max_tokens)
        with phase.repeating(writer.store, step.run_block) as run_step:
            run_step(phase.report, is_last=True)


@dataclass(frozen=True)
class Assignment:
    """What one stage is to write."""

    stage: str
    prompts: Sequence[list[int]]
    """One for each branch. They end with the same token."""
    rules: Rules
    seed: int
    folder: Path
    """What is written is saved here, and writing starts after what is found here."""
    opening: Sequence[int] = ()
    """Tokens that count as written already: the penalty sees them, and they use up their random draws."""

    @property
    def known(self) -> list[list[int]]:
        """Each branch up to the first token that is to be written."""
        return [[*prompt, *self.opening] for prompt in self.prompts]


@dataclass(frozen=True)
class Writer:
    """The token half on the device, with its cache."""

    phase: Phase
    model: Model
    store: BlockStore
    cache: KeyValueCache

    def read(
        self, ids: Sequence[int], known: int = 0, branch: int = 0, report: Callable[[float], None] | None = None
    ) -> Tensor:
        """Adds to the cache all but the first `known` tokens, which it holds, and returns their last hidden states."""
        phase = self.phase
        config = self.model.config
        start = self.cache.starts[branch]
        x = to_stream_(phase.rows(self.model.weights[TOKEN_TABLE], ids[known:], phase.dtype))  # [tokens, hidden_size]
        rope = text_rotary(config, known, len(ids)).to(x.device)
        parts = chunks(0, len(x), READING_TOKENS)
        for cache, (done, block) in zip(self.cache.layers, self.store.sweep(), strict=True):
            attention = Attention(block, config, phase.layers)
            for part in parts:
                normed = attention.normed(x[part])
                stop = start + known + part.stop
                cache.write(slice(start + known + part.start, stop), attention.keys_and_values(normed, rope[part]))
                keys, values = cache.read(slice(start, stop), phase.dtype)
                queries = attention.queries(normed, rope[part])
                attention.add_to(x[part], attend_causally(queries, keys, values, config.num_key_value_heads))
                del keys, values
            del attention
            feed_forward(block, [x[part] for part in parts], config, phase.layers)
            if report:
                report(done)
        return x

    def token_checkpoint(self, folder: Path, prompts: Sequence[Sequence[int]]) -> TokenCheckpoint:
        """For the tokens that follow these prompts."""
        return TokenCheckpoint(folder, self.cache, [len(prompt) for prompt in prompts], self.phase.aside)

    def write(self, assignment: Assignment, report: Callable[[int], None]) -> Written:
        """The opening and what follows it. The cache must hold all that is known, but for its last token."""
        rules = assignment.rules
        ids = VOCABULARIES[assignment.stage].ids
        opened = len(assignment.opening)
        checkpoint = self.token_checkpoint(assignment.folder, assignment.known)
        step = _Step(self, assignment.stage, [len(prompt) for prompt in assignment.prompts], rules, assignment.seed)
        rows = [token - ids.start for token in assignment.opening] + checkpoint.restore(rules.max_tokens - opened)
        step.skip(rows)
        step.take(ids[rows[-1]] if rows else assignment.prompts[0][-1])
        with self.phase.repeating(self.store, step.run_block) as run_step, Saver(solver.SAVE_EVERY_SECONDS) as saver:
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
                saver.offer(partial(checkpoint.save, rows[opened:]))
                if rules.end in new:
                    break
                if not step.has_table:
                    step.take(ids[rows[-1]])
                report(count)
            if assignment.stage == "abc":
                saver.withdraw()  # The score's whole cache is saved next.
        return Written([ids[row] for row in rows], is_truncated=len(rows) == rules.max_tokens)


class _Step:
    """One token through every layer, the head and the sampler, leaving the next token's embedding in its place."""

    def __init__(self, writer: Writer, stage: str, prompt_lengths: Sequence[int], rules: Rules, seed: int) -> None:
        phase = writer.phase
        model = writer.model
        device = phase.device.torch
        type_name = TYPE_NAMES[phase.dtype]
        self.sampler = Sampler(rules, len(VOCABULARIES[stage].ids), seed, device)
        self.has_table = bool(phase.settings["table_on_card"])
        self._writer = writer
        self._lengths = prompt_lengths
        self._kernels = token_kernels(phase.kernels, phase.device)
        phase.device.release_cached_memory()  # What reading the prompts left would stay under the tables.
        self._table = None
        if self.has_table:
            self._table = to_stream_(phase.tensor(model.table(stage, type_name), phase.dtype))
        self._head = StepMatmuls(self._kernels, phase.load(model.head(stage, type_name)))
        self._last_norm = phase.tensor(model.weights[LAST_NORM], phase.dtype)
        self._x = torch.empty(len(self._lengths), model.config.hidden_size, dtype=phase.dtype, device=device)
        rope = text_rotary(model.config, 0, max(self._lengths) + rules.max_tokens).to(device)
        starts = torch.tensor(writer.cache.starts, device=device)
        self._cursor = Cursor(starts, torch.tensor(self._lengths, device=device) - 1, rope, [])

    def skip(self, tokens: Sequence[int]) -> None:
        """Past those that were written earlier."""
        self.sampler.recall(tokens)
        self._cursor.positions += len(tokens)

    def take(self, token: int) -> None:
        """Reads the next token's embedding from the file."""
        table = self._writer.model.weights[TOKEN_TABLE]
        self._x[:] = to_stream_(self._writer.phase.rows(table, [token], self._x.dtype))

    def widen_spans(self, count: int) -> bool:
        """Returns whether the step's shapes changed."""
        branches = zip(self._writer.cache.starts, self._lengths, strict=True)
        spans = [slice(start, start + span_rows(length, count)) for start, length in branches]
        has_changed = spans != self._cursor.spans
        self._cursor.spans = spans
        return has_changed and self._kernels.needs_spans

    def run_block(self, layer: int, block: Block) -> None:
        x = self._x  # [branches, hidden_size]
        caches = self._writer.cache.layers
        head_eps = self._writer.model.config.rms_norm_eps
        eps = stream_eps(head_eps, x.dtype)
        epsilons = {"norm1": eps, "norm2": eps, "norm_q": head_eps, "norm_k": head_eps}
        norms = {name: (block.tensor(f"{name}.weight", x.dtype), each) for name, each in epsilons.items()}
        matmuls = StepMatmuls(self._kernels, block)
        qkv = matmuls.project(x, norms["norm1"], ("q", "k", "v"), x.dtype)
        attended = self._kernels.attend(qkv, norms["norm_q"], norms["norm_k"], caches[layer], self._cursor)
        matmuls.add_to(x, to_stream_(attended), "out")
        matmuls.add_to(x, matmuls.gated(x, norms["norm2"], "gate", "up"), "down")
        if layer == len(caches) - 1:
            token = self.sampler.choose(self._head.project(x, (self._last_norm, eps), ["head"], torch.float32))
            self._cursor.positions += 1
            if self._table is not None:
                torch.index_select(self._table, 0, token.expand(len(x)), out=x)
