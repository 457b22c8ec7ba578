"""Block-sparse attention: its token order, its arithmetic against a masked float64 softmax, and its check."""

import math
import random

import numpy as np
import pytest
import torch

from backends.engine.devices.device import Device, open_device
from backends.engine.kernels.attention import sparse
from backends.engine.kernels.attention.sdpa import SLICED
from backends.engine.kernels.attention.sparse import Centroids, PlainSparse, disagreement
from backends.engine.kernels.attention.token_order import token_order
from backends.engine.kernels.low_precision import usual_attention
from backends.engine.planning.attention import ERROR_BOUND
from backends.engine.video_attention import Site, SparseVideoAttention, SparsityTally, sparsity_facts
from benchmarks.attention import smooth_field
from tests.support.jobs import error

DEVICE = open_device()
GRID = (6, 14, 18)


@pytest.mark.parametrize("seed", range(6))
def test_any_grids_are_ordered_among_themselves(seed):
    chance = random.Random(seed)
    rows, columns = chance.randint(1, 30), chance.randint(1, 30)
    grids = ((chance.randint(0, 2), rows, columns), (chance.randint(1, 9), rows, columns))
    order, first = token_order(grids, 8), math.prod(grids[0])
    assert sorted(order[:first]) == list(range(first))
    assert sorted(order[first:]) == list(range(first, first + math.prod(grids[1])))


@pytest.mark.parametrize("block", [32, 128, 1024])
@pytest.mark.parametrize("clean", [0, 1])
def test_blocks_of_every_size_are_compact(block, clean):
    order = token_order(((clean, 22, 40), (31 - clean, 22, 40)), 32)
    positions = np.stack(np.unravel_index(order[: len(order) // block * block], (31, 22, 40)), axis=1)
    sides = np.ptp(positions.reshape(-1, block, 3), axis=1) + 1
    assert np.median(sides.max(axis=1)) <= 2 * block ** (1 / 3)


def masked_softmax(query, key, value, centroids, ranking, counts):
    """Every skipped key and value is replaced by its group's mean, one token at a time."""
    blocks, heads = centroids.blocks, len(ranking)
    q = query.double().unflatten(1, (heads, -1))
    out = torch.empty_like(q)
    for head, number in np.ndindex(*ranking.shape[:2]):
        k, v = (each.double().unflatten(1, (2, -1))[:, head * 2 // heads].clone() for each in (key, value))
        for skipped in ranking[head, number, counts[head] :].tolist():
            for tensor in (k, v):
                groups = tensor[skipped * blocks.keys : (skipped + 1) * blocks.keys].unflatten(0, (-1, blocks.group))
                groups.copy_(groups.mean(1, keepdim=True).clone())
        rows = slice(number * blocks.queries, (number + 1) * blocks.queries)
        out[rows, head] = (q[rows, head] @ k.T / k.shape[1] ** 0.5).softmax(1) @ v
    return out.flatten(1)


@pytest.mark.parametrize("backend", ["flash", SLICED])
@pytest.mark.parametrize(("queries", "keys", "grid_tokens"), [(37, 150, 131), (5, 128, 128), (16, 65, 64)])
def test_the_plain_path_equals_its_definition(backend, queries, keys, grid_tokens, monkeypatch):
    monkeypatch.setattr(sparse, "GATHERED_BYTES", 100_000)  # Several batches.
    generator = torch.Generator().manual_seed(keys)
    query, (key, value) = (
        2 * torch.randn(queries, 64, generator=generator),
        torch.randn(2, keys, 32, generator=generator),
    )
    plain = PlainSparse(backend, keys, block=8)
    centroids = Centroids(key, value, 2, plain.blocks, grid_tokens)
    ranking, counts = centroids.rank(query, 8), [1, 3, centroids.choosable, 3]
    found = plain.over(key, value, centroids).attend_sparsely(query, 8, ranking, [counts])[0]
    assert error(found, masked_softmax(query, key, value, centroids, ranking, counts)) < 1e-5


@pytest.mark.skipif(not DEVICE.is_gpu, reason="needs a GPU: Triton's interpreter cannot run the kernel's loop")
@pytest.mark.parametrize(("tile", "head_dim"), [(0, 128), (1, 32), (2, 64), (3, 128)])
def test_the_kernel_equals_the_plain_path(tile, head_dim):
    from backends.engine.kernels.attention.sparse_int8 import FusedSparse
    from backends.engine.kernels.attention.tiles import TILES

    assert disagreement(FusedSparse(TILES[tile]), SLICED, torch.bfloat16, head_dim, DEVICE.torch) < 0.05


@pytest.mark.skipif(not DEVICE.is_gpu, reason="needs a GPU for cuDNN")
def test_cudnns_two_parts_equal_one_softmax():
    assert disagreement(PlainSparse("cudnn", 2403), SLICED, torch.bfloat16, 128, DEVICE.torch) < 0.01


def attended(query, key, value, chunk=512, noise=0.5):
    """The grid's tokens, then the others. Returns the result, dense attention's, and the result's facts."""
    tally, dense = SparsityTally(), usual_attention("flash")
    attention = SparseVideoAttention(dense, PlainSparse("flash", len(key), 16), [GRID], Device(), tally)
    q, k, v = map(attention.arranged, (query, key, value))
    attend = attention.over(k, v, 2, Site(1, noise, lambda rows: q[rows]))
    found = torch.cat([attend(q[part], part) for part in attention.chunks(0, len(q), chunk)])
    return attention.restored(found), dense(key, value, 2)(query), sparsity_facts([tally])["sparse_attention"]


@pytest.fixture(scope="module")
def field():
    return smooth_field(GRID, 2, 128, torch.float32, "cpu")


def test_smooth_attention_skips_blocks_within_the_bound_however_it_is_chunked(field):
    found, expected, facts = attended(*field)
    assert facts["kept_share"] < 0.51
    assert 0.5 * facts["mean_error"] < error(found, expected) < ERROR_BOUND
    assert error(attended(*field, chunk=100)[0], found) < 1e-6
    assert attended(*field, noise=1.0)[2]["kept_share"] > facts["kept_share"]


def test_a_head_with_no_structure_stays_dense_beside_one_that_does_not(field):
    query, key, value = (tensor.clone() for tensor in field)
    for tensor in (query, key, value):
        tensor[:, 128:].normal_(generator=torch.Generator().manual_seed(int(tensor.sum().abs())))
    value[:, 128:] += 10  # An offset must not hide the error.
    found, expected, _ = attended(query, key, value)
    assert error(found[:, 128:] - 10, expected[:, 128:] - 10) < 1e-3 < error(found[:, :128], expected[:, :128])


def test_tokens_past_the_grid_attend_and_are_attended_to_exactly(field):
    extra = torch.randn(3, 40, 256, generator=torch.Generator().manual_seed(0))
    found, expected, _ = attended(*(torch.cat(both) for both in zip(field, extra, strict=True)))
    assert error(found[-40:], expected[-40:]) < 1e-5 < error(found, expected) < ERROR_BOUND
