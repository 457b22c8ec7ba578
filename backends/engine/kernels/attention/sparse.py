"""Block-sparse attention in plain torch: its definition, and the path for machines without Triton.

A block of queries attends exactly to the blocks of keys that its mean scores highest. Every other group of keys is
replaced by its mean key and value, weighted by its size. Choosing by block means follows SpargeAttn (Zhang et al.,
2025); approximating the rest in place of dropping it follows Sol-Attn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.kernels.attention.sdpa import attend, attend_biased, attend_grouped
from backends.engine.planning.attention import GATHERED_BYTES, GROUP, PLAIN_QUERY_BLOCK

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
        return scores.argsort(dim=2, descending=True, stable=True)


class SparseKeys(Protocol):
    """One layer's keys and values. Queries and results are [tokens, heads * head_dim]."""

    def attend(self, query: Tensor) -> Tensor:
        """To every key."""

    def attend_sparsely(self, query: Tensor, block: int, ranking: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        """[len(counts), tokens, heads * head_dim]: one result for each list of how many blocks each head keeps."""


class SparseBackend(Protocol):
    name: str
    blocks: Blocks
    shares: tuple[float, ...]
    """Those at which it is faster than dense attention, smallest first."""

    def over(self, key: Tensor, value: Tensor, centroids: Centroids) -> SparseKeys: ...


class PlainSparse:
    name = "plain sparse"

    def __init__(self, attention_backend: str, block: int | None = None) -> None:
        self.attention_backend = attention_backend
        self.blocks = Blocks(block, block, block // 2) if block else Blocks(PLAIN_QUERY_BLOCK, 64, GROUP)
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
        self._head_dim = key.shape[1] // centroids.key_heads

    def attend(self, query: Tensor) -> Tensor:
        return attend_grouped(self._backend, query, self._key, self._value, self._key_heads)

    def attend_sparsely(self, query: Tensor, block: int, ranking: Tensor, counts: Sequence[Sequence[int]]) -> Tensor:
        tokens = len(query)
        block = min(block, tokens)
        padded = F.pad(query, (0, 0, 0, -tokens % block)) if tokens % block else query
        q = padded.view(-1, block, len(ranking), self._head_dim)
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
        blocks = self._centroids.blocks
        choosable = self._centroids.choosable
        groups = len(self._centroids.key)
        within_block = torch.arange(blocks.keys, device=q.device)
        always = torch.arange(choosable * blocks.keys, len(self._key), device=q.device)
        exact = count * blocks.keys + len(always)
        length = exact + groups + -(exact + groups) % KEY_ALIGNMENT

        def attend_batch(head: Tensor, block: Tensor) -> None:
            key_head = head * self._key_heads // q.shape[2]
            kept = ranking[head, block, :count]
            rows = kept.new_zeros(len(kept), length)  # The centroids overwrite the rows that are left at zero.
            rows[:, : count * blocks.keys] = (kept[:, :, None] * blocks.keys + within_block).flatten(1)
            rows[:, count * blocks.keys : exact] = always
            rows.mul_(self._key_heads).add_(key_head[:, None])

            def gathered(tokens: Tensor, centroids: Tensor) -> Tensor:
                batch = tokens.view(-1, self._head_dim).index_select(0, rows.flatten()).view(*rows.shape, -1)
                batch[:, exact : exact + groups] = centroids.view(groups, self._key_heads, -1).transpose(0, 1)[key_head]
                return batch

            weights = q.new_full((len(kept), choosable), math.log(blocks.group)).scatter_(1, kept, -math.inf)
            bias = q.new_zeros(rows.shape)
            bias[:, exact : exact + groups].unflatten(1, (choosable, -1)).copy_(weights[:, :, None])
            bias[:, exact + groups :] = -math.inf
            key = gathered(self._key, self._centroids.key)
            value = gathered(self._value, self._centroids.value)
            out[block, :, head] = attend_biased(self._backend, q[block, :, head], key, value, bias)

        pairs = torch.cartesian_prod(torch.tensor(heads), torch.arange(len(q))).to(q.device)
        pair_bytes = (2 * length + groups + 2 * q.shape[1]) * self._head_dim * q.element_size() + 18 * length
        for batch in pairs.split(max(1, GATHERED_BYTES // pair_bytes)):
            attend_batch(*batch.T)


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
