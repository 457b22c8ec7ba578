"""A video model's attention to its own tokens. A model written on `VideoAttention` runs at every speed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from backends.engine.devices.device import Device
from backends.engine.kernels.attention.sparse import Centroids, SparseBackend, SparseKeys
from backends.engine.kernels.attention.token_order import Grid, token_order
from backends.engine.kernels.low_precision import AttentionOver
from backends.engine.planning.attention import ERROR_BOUND, SAMPLE_BLOCKS, SparseOverrides
from backends.engine.planning.demand import chunks

SAMPLE_ROWS = 128
"""The most that are checked of one block."""
CAREFUL_NOISE = 0.925
"""Above this the composition is settled. Sparse VideoGen runs those steps and the first layer dense; we halve the
bound there."""

Attend = Callable[[Tensor, slice], Tensor]
"""From one of `VideoAttention.chunks` and its queries, to their result. Both are [tokens, heads * head_dim]."""


@dataclass(frozen=True)
class Site:
    """Where in a job attention is asked for."""

    layer: int
    noise: float
    """The step's share of noise, from 1 down to 0."""
    queries_at: Callable[[Tensor], Tensor]
    """Computes the queries of some rows of the last grid."""


class VideoAttention:
    """Dense, with the tokens in the model's own order."""

    def __init__(self, dense: AttentionOver) -> None:
        self._dense = dense

    def arranged(self, x: Tensor) -> Tensor:
        """Rows in the order that the blocks are to hold their tokens in. Rows past the grids stay where they are."""
        return x

    def restored(self, x: Tensor) -> Tensor:
        """Undoes `arranged`."""
        return x

    def chunks(self, start: int, stop: int, size: int) -> list[slice]:
        """Parts of about `size` queries. `start` and `stop` lie where a grid begins or ends, or past the grids."""
        return chunks(start, stop, size)

    def over(self, key: Tensor, value: Tensor, key_heads: int, site: Site) -> Attend:
        """Keys and values are the grids' tokens, then any others."""
        attend = self._dense(key, value, key_heads)
        return lambda query, _: attend(query)


@dataclass
class SparsityTally:
    """Sums over each head in each call."""

    heads: int = 0
    kept: float = 0.0
    error: float = 0.0
    largest_error: float = 0.0

    def add(self, kept: float, error: float) -> None:
        self.heads += 1
        self.kept += kept
        self.error += error
        self.largest_error = max(self.largest_error, error)


def sparsity_facts(tallies: Sequence[SparsityTally]) -> dict[str, Any]:
    """For `result.json`. Nothing if attention was never checked."""
    heads = sum(tally.heads for tally in tallies)
    if not heads:
        return {}
    facts = {
        "kept_share": sum(tally.kept for tally in tallies) / heads,
        "mean_error": sum(tally.error for tally in tallies) / heads,
        "largest_error": max(tally.largest_error for tally in tallies),
    }
    return {"sparse_attention": {name: round(value, 4) for name, value in facts.items()}}


class SparseVideoAttention(VideoAttention):
    """Each head keeps the smallest share of its blocks that agrees with dense attention on a sample of its rows.

    Nothing is remembered between calls, and blocks lie at the same places however the queries are cut into chunks. So
    neither a resume nor another memory budget changes a choice.
    """

    def __init__(
        self,
        dense: AttentionOver,
        backend: SparseBackend,
        grids: Sequence[Grid],
        device: Device,
        tally: SparsityTally,
    ) -> None:
        super().__init__(dense)
        self._backend = backend
        self._device = device
        self._block = backend.blocks.queries
        self._tally = tally
        self._forced_share = SparseOverrides.from_environment().share
        self._order = torch.from_numpy(token_order(tuple(grids), backend.blocks.group)).to(device.torch)
        self._tokens = len(self._order)
        first = self._tokens - math.prod(grids[-1])
        self._sampled_blocks = range(-(-first // self._block), self._tokens // self._block)

    def arranged(self, x: Tensor) -> Tensor:
        out = x.clone()
        torch.index_select(x, 0, self._order, out=out[: self._tokens])
        return out

    def restored(self, x: Tensor) -> Tensor:
        return x.clone().index_copy_(0, self._order, x[: self._tokens])

    def chunks(self, start: int, stop: int, size: int) -> list[slice]:
        end = max(start, min(stop, self._tokens))
        aligned = min(start + -start % self._block, end)
        whole_blocks = max(size // self._block, 1) * self._block
        return [*chunks(start, aligned, self._block), *chunks(aligned, end, whole_blocks), *chunks(end, stop, size)]

    def over(self, key: Tensor, value: Tensor, key_heads: int, site: Site) -> Attend:
        if not self._sampled_blocks or self._tokens <= self._backend.blocks.keys:
            return super().over(key, value, key_heads, site)
        centroids = Centroids(key, value, key_heads, self._backend.blocks, self._tokens)
        keys = self._backend.over(key, value, centroids)
        checked_counts = cache(self._start_check(keys, centroids, site))

        def attend(query: Tensor, part: slice) -> Tensor:
            counts = checked_counts()
            if min(counts) == centroids.choosable or part.start >= self._tokens:
                return keys.attend(query)
            return keys.attend_sparsely(query, self._block, centroids.rank(query, self._block), [counts])[0]

        return attend

    def _start_check(self, keys: SparseKeys, centroids: Centroids, site: Site) -> Callable[[], list[int]]:
        """Returns what waits for each head's count of blocks. Meanwhile the card can compute the first queries."""
        forced = [self._forced_share] if self._forced_share else []
        shares = sorted({*self._backend.shares, *forced})
        ladder = [math.ceil(share * centroids.choosable) for share in shares] + [centroids.choosable]
        errors = self._sampled_errors(keys, centroids, site, ladder)
        if errors.is_meta:  # A rehearsal, which takes the way that needs most.
            return lambda: [ladder[-2]] * len(errors)
        on_host = self._device.start_to_host(errors)
        arrival = self._device.mark()
        is_careful = site.layer == 0 or site.noise > CAREFUL_NOISE
        bound = ERROR_BOUND / 2 if is_careful else ERROR_BOUND

        def choose_counts() -> list[int]:
            self._device.wait_on_host(arrival)
            counts = []
            for of_head in on_host.tolist():
                passing = (rung for rung, error in enumerate(of_head) if error <= bound)
                rung = shares.index(forced[0]) if forced else next(passing, len(shares))
                counts.append(ladder[rung])
                self._tally.add(ladder[rung] / centroids.choosable, [*of_head, 0.0][rung])
            return counts

        return choose_counts

    def _sampled_errors(self, keys: SparseKeys, centroids: Centroids, site: Site, ladder: Sequence[int]) -> Tensor:
        """[heads, rungs but the last], against the last.

        They are relative to the result less the mean value, which is what a head would give if it attended to nothing.
        """
        blocks = self._sampled_blocks
        count = min(SAMPLE_BLOCKS, len(blocks))
        sampled = [blocks[(number * len(blocks) // count + site.layer) % len(blocks)] for number in range(count)]
        within_block = torch.arange(0, self._block, max(1, self._block // SAMPLE_ROWS))
        rows = (torch.tensor(sampled)[:, None] * self._block + within_block).flatten()
        query = site.queries_at(rows.to(self._order.device, non_blocking=True))

        ranking = centroids.rank(query, len(within_block))
        heads = len(ranking)
        longest_first = [[count] * heads for count in reversed(ladder)]  # The short ones then fill the gaps.
        results = keys.attend_sparsely(query, len(within_block), ranking, longest_first)
        results = results.unflatten(2, (heads, -1))  # [rungs, rows, heads, head_dim]
        mean_value = centroids.value.mean(0).view(centroids.key_heads, -1)
        signal = results[0] - mean_value.repeat_interleave(heads // centroids.key_heads, dim=0)
        errors = torch.linalg.vector_norm(results[1:] - results[0], dim=(1, 3), dtype=torch.float32).flip(0)
        return torch.div(errors, torch.linalg.vector_norm(signal, dim=(0, 2), dtype=torch.float32).add_(1e-30)).T
