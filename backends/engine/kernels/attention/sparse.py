"""Block-sparse attention in plain torch: its definition, and the path for machines without Triton.

A block of queries attends exactly to the blocks of keys that its mean scores highest. Every other group of keys is
replaced by its mean key and value, weighted by its size. Choosing by block means follows SpargeAttn (Zhang et al.,
2025); approximating the rest in place of dropping it follows Sol-Attn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.attention.sdpa import attend, attend_biased, attend_grouped
from backends.engine.planning.attention import GATHERED_BYTES, GROUP, PLAIN_KEY_BLOCK, plain_query_block
from backends.engine.planning.demand import chunks

KEY_ALIGNMENT = 128
"""torch copies a mask whose length is not a round number, once for every query."""


@dataclass(frozen=True)
class Blocks:
    """Sizes in tokens."""

    queries: int
    keys: int
    group: int


class Centroids:
    """The mean key and value of each group, in the blocks that may be skipped."""

    def __init__(self, key: Tensor, value: Tensor, key_heads: int, blocks: Blocks, grid_tokens: int) -> None:
        self.key_heads = key_heads
        self.blocks = blocks
        self.choosable = min(grid_tokens, len(key) - 1) // blocks.keys
        """Blocks. The keys after them, such as a prompt's and always the last one, are attended to exactly."""
        self.key, self.value = (
            tensor[: self.choosable * blocks.keys].unflatten(0, (-1, blocks.group)).mean(1) for tensor in (key, value)
        )
        # [key heads, head_dim, groups]
        self._scored = self.key.unflatten(1, (key_heads, -1)).permute(1, 2, 0).float()

    def rank(self, query: Tensor, block: int) -> Tensor:
        """[heads, blocks of `block` queries, choosable]: the blocks of keys, best first."""
        whole = len(query) // block * block
        means = query[:whole].unflatten(0, (whole // block, block)).mean(1, dtype=torch.float32)
        if whole < len(query):
            means = torch.cat([means, query[whole:].mean(0, keepdim=True, dtype=torch.float32)])
        head_dim = self._scored.shape[1]
        by_head = means.unflatten(1, (-1, head_dim)).transpose(0, 1).reshape(self.key_heads, -1, head_dim)
        scores = (by_head @ self._scored).view(-1, len(means), self.choosable, self.blocks.keys // self.blocks.group)
        scores = scores.amax(3)
        return torch.argsort(scores, dim=2, descending=True, stable=True)


class SparseKeys(Protocol):
    """One layer's keys and values. Queries and results are [tokens, heads * head_dim]."""

    def attend(self, query: Tensor) -> Tensor:
        """To every key."""

    def attend_sparsely(self, query: Tensor, block: int, ranking: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        """[len(counts), tokens, heads * head_dim]: one result for each list of how many blocks each head keeps."""


class SparseBackend(Protocol):
    """Attention that can leave out blocks of keys."""

    name: str
    blocks: Blocks
    shares: tuple[float, ...]
    """Those at which it is faster than dense attention, smallest first."""

    def over(self, key: Tensor, value: Tensor, centroids: Centroids) -> SparseKeys:
        """Prepares one layer's keys and values, for any number of queries."""


class PlainSparse:
    """Gathers the kept blocks, and hands them to a dense backend."""

    name = "plain sparse"

    def __init__(self, attention_backend: str, tokens: int, block: int | None = None) -> None:
        self.attention_backend = attention_backend
        self.blocks = (
            Blocks(block, block, block // 2) if block else Blocks(plain_query_block(tokens), PLAIN_KEY_BLOCK, GROUP)
        )
        self.shares: tuple[float, ...] = (1 / 8, 1 / 4, 1 / 2) if block else (1 / 8, 1 / 4)

    def over(self, key: Tensor, value: Tensor, centroids: Centroids) -> SparseKeys:
        return GatheredKeys(self.attention_backend, key, value, centroids)


class GatheredKeys:
    """Copies what each block of queries attends to into one short sequence, for torch's own attention."""

    def __init__(self, backend: str, key: Tensor, value: Tensor, centroids: Centroids) -> None:
        self._backend = backend
        self._key = key
        self._value = value
        self._centroids = centroids
        self._key_heads = centroids.key_heads
        self._head_shape = centroids.key_heads, key.shape[1] // centroids.key_heads

    def attend(self, query: Tensor) -> Tensor:
        return attend_grouped(self._backend, query, self._key, self._value, self._key_heads)

    def attend_sparsely(self, query: Tensor, block: int, ranking: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        tokens = len(query)
        block = min(block, tokens)
        padded = F.pad(query, (0, 0, 0, -tokens % block)) if tokens % block else query
        q = padded.view(-1, block, len(ranking), self._head_shape[1])
        out = q.new_empty(len(counts), *q.shape)
        for result, kept in zip(out, counts, strict=True):
            for count in sorted(set(kept)):
                heads = [head for head, each in enumerate(kept) if each == count]
                if count < self._centroids.choosable:
                    self._attend_some(q, ranking, heads, count, result)
                else:
                    self._attend_all(q.flatten(0, 1), heads, result.flatten(0, 1))
        return out.view(len(counts), -1, query.shape[1])[:, :tokens]

    def _attend_all(self, q: Tensor, heads: Sequence[int], out: Tensor) -> None:
        """`q` and `out` are [tokens, heads, head_dim]."""
        if len(heads) == q.shape[1]:
            out.copy_(self.attend(q.flatten(1)).view_as(out))
            return
        key, value = (tensor.unflatten(1, (self._key_heads, -1)) for tensor in (self._key, self._value))
        for head in heads:
            key_head = head * self._key_heads // q.shape[1]
            out[:, head] = attend(self._backend, q[:, head].contiguous(), key[:, key_head], value[:, key_head], heads=1)

    def _attend_some(self, q: Tensor, ranking: Tensor, heads: Sequence[int], count: int, out: Tensor) -> None:
        """`q` and `out` are [blocks, tokens, heads, head_dim]. A batch is of pairs of a head and a block."""
        block_keys = self._centroids.blocks.keys
        tail_keys = self._tails[0].shape[1]
        length = count * block_keys + tail_keys
        pairs = torch.cartesian_prod(torch.tensor(heads), torch.arange(len(q))).to(q.device, non_blocking=True)
        pair_heads, pair_blocks = pairs.T
        key_heads = pair_heads * self._key_heads // q.shape[2]
        kept = ranking[pair_heads, pair_blocks, :count]
        biases = self._tail_biases(kept)
        kept = F.pad(kept, (0, tail_keys // block_keys))  # The tail overwrites these further blocks.

        def gathered(tokens: Tensor, tail: Tensor, batch: slice) -> Tensor:
            blocks = tokens[: self._centroids.choosable * block_keys].view(-1, block_keys, *self._head_shape)
            rows = _wide(blocks)[kept[batch], :, key_heads[batch, None]].view(tokens.dtype).flatten(1, 2)
            _wide(rows)[:, -tail_keys:] = _wide(tail)[key_heads[batch]]
            return rows

        pair_bytes = (2 * length + tail_keys + 3 * q.shape[1]) * q.shape[3] * q.element_size()
        # A power of two, so that its tiles fill the card's processors evenly.
        size = 1 << max(1, GATHERED_BYTES // pair_bytes).bit_length() - 1
        for batch in chunks(0, len(pairs), size):
            where = pair_blocks[batch], slice(None), pair_heads[batch]
            key = gathered(self._key, self._tails[0], batch)
            value = gathered(self._value, self._tails[1], batch)
            attended = attend_biased(self._backend, _wide(q)[where].view(q.dtype), key, value, biases[batch])
            _wide(out)[where] = _wide(attended.contiguous())
            del key, value, attended

    @cached_property
    def _tails(self) -> list[Tensor]:
        """Keys and values [key heads, rows, head_dim]: the centroids, the keys that are always kept, and padding."""
        start = self._centroids.choosable * self._centroids.blocks.keys
        tails = []
        for centroids, tokens in ((self._centroids.key, self._key), (self._centroids.value, self._value)):
            rows = torch.cat([centroids, tokens[start:]])
            rows = F.pad(rows, (0, 0, 0, -len(rows) % KEY_ALIGNMENT))
            tails.append(rows.view(-1, *self._head_shape).transpose(0, 1).contiguous())
        return tails

    def _tail_biases(self, kept: Tensor) -> Tensor:
        """[pairs, rows of the tail]. A centroid counts for its whole group, or not at all if its block is kept."""
        blocks = self._centroids.blocks
        choosable = self._centroids.choosable
        groups = len(self._centroids.key)
        weights = self._key.new_full((len(kept), choosable), math.log(blocks.group)).scatter_(1, kept, -math.inf)
        biases = self._key.new_zeros(len(kept), self._tails[0].shape[1])
        biases[:, :groups].unflatten(1, (choosable, -1)).copy_(weights[:, :, None])
        biases[:, groups + len(self._key) - choosable * blocks.keys :] = -math.inf
        return biases


def _wide(x: Tensor) -> Tensor:
    """Indexing takes its time by the element, so it moves several numbers as one."""
    return x.view(torch.int64)


def disagreement(
    backend: SparseBackend, attention_backend: str, dtype: torch.dtype, head_dim: int, device: torch.device
) -> float:
    """A backend's relative error against the plain path in the same blocks, with lengths that fill no tile."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(tokens, heads * head_dim, generator=generator).to(device, dtype)
        for tokens, heads in ((251, 4), (2403, 2), (2403, 2))
    )
    centroids = Centroids(key, value, 2, backend.blocks, grid_tokens=2100)
    ranking = centroids.rank(query, backend.blocks.queries)
    found, expected = (
        keys.attend_sparsely(query, backend.blocks.queries, ranking, [[1, 4, 4, centroids.choosable]]).float()
        for keys in (backend.over(key, value, centroids), GatheredKeys(attention_backend, key, value, centroids))
    )
    return float(torch.dist(found, expected) / expected.norm())
