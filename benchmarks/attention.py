"""One layer's attention on a smooth field: torch's fastest backend, our 8-bit kernel, and both sparse paths.

python -m benchmarks.attention [--tiles TILE ...] [--profile]
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.devices.device import open_device
from backends.engine.kernels.attention.sdpa import fastest_backend
from backends.engine.kernels.attention.sparse import PlainSparse, SparseBackend
from backends.engine.kernels.attention.token_order import Grid
from backends.engine.kernels.low_precision import make_attention, usual_attention
from backends.engine.planning.low_precision import KernelConfig
from backends.engine.video_attention import Site, SparseVideoAttention, SparsityTally, VideoAttention, sparsity_facts
from benchmarks.measure import print_profile, recorded, relative_error, seconds_of

GRIDS = ((21, 30, 52), (21, 45, 80))
HEADS = 40
HEAD_DIM = 128
CHUNK_TOKENS = 32768


def smooth_field(grid: Grid, heads: int, head_dim: int, dtype: torch.dtype, device: str | torch.device) -> list[Tensor]:
    """Queries, keys and values that stand in for a trained model's: neighbours are alike.

    Each channel is normal noise of 6x6x6, enlarged to the grid. Queries and keys share one field.
    """
    generator = torch.Generator(device).manual_seed(0)

    def field() -> Tensor:
        coarse = torch.randn(1, heads * head_dim, 6, 6, 6, generator=generator, device=device)
        return F.interpolate(coarse, grid, mode="trilinear", align_corners=True)[0].flatten(1).T.contiguous()

    def noisy(x: Tensor) -> Tensor:
        x = x + 0.3 * torch.randn(x.shape, generator=generator, device=device)
        return F.rms_norm(x.unflatten(1, (heads, -1)), (head_dim,)).flatten(1).to(dtype)

    shared = field()
    return [noisy(shared), noisy(shared), noisy(field())]


def _layer(attention: VideoAttention, tensors: Sequence[Tensor], heads: int) -> Callable[[], list[Tensor]]:
    """As a model calls it. The tokens are arranged once for a whole pass, so that is not timed."""
    query, key, value = map(attention.arranged, tensors)

    def run() -> list[Tensor]:
        attend = attention.over(key, value, heads, Site(1, 0.5, lambda rows: query[rows]))
        return [attend(query[part], part) for part in attention.chunks(0, len(query), CHUNK_TOKENS)]

    return run


def compare(grid: Grid, heads: int, tiles: Sequence[int], profile: bool = False) -> None:
    """Prints a row for each contender."""
    device = open_device()
    dtype = torch.bfloat16 if device.is_gpu else torch.float32
    with tempfile.TemporaryDirectory() as cache:
        backend = fastest_backend(device, dtype, HEAD_DIM, Path(cache))
    tensors = smooth_field(grid, heads, HEAD_DIM, dtype, device.torch)
    usual = usual_attention(backend)
    reference = _layer(VideoAttention(usual), tensors, heads)
    expected = torch.cat(reference())
    reference_seconds = seconds_of(reference, 5)

    def sparse(sparse_backend: SparseBackend, tally: SparsityTally) -> VideoAttention:
        return SparseVideoAttention(usual, sparse_backend, [grid], device, tally)

    contenders: dict[str, Callable[[SparsityTally], VideoAttention]] = {}
    for tile in tiles:
        from backends.engine.kernels.attention.sparse_int8 import FusedSparse
        from backends.engine.kernels.attention.tiles import TILES

        dense = VideoAttention(make_attention(KernelConfig("8-bit", tile)))
        contenders[f"8-bit, tile {tile}"] = partial(lambda attention, _: attention, dense)
        contenders[f"sparse, tile {tile}"] = partial(sparse, FusedSparse(TILES[tile]))
    contenders["plain sparse"] = partial(sparse, PlainSparse(backend, len(expected)))
    for name, make in contenders.items():
        with recorded(tokens=len(expected), contender=name, reference=backend) as row:
            tally = SparsityTally()
            attention = make(tally)
            layer = _layer(attention, tensors, heads)
            row["error"] = relative_error(attention.restored(torch.cat(layer())), expected)
            row["seconds"] = seconds_of(layer, 5)
            row |= {"reference_seconds": reference_seconds, "ratio": round(row["seconds"] / reference_seconds, 3)}
            row |= sparsity_facts([tally])
            if profile and tally.heads:
                print_profile(layer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", nargs="*", type=int, default=[0], help="of our kernel; 0 is for an H100")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take longest")
    arguments = parser.parse_args()
    for grid in GRIDS:
        compare(grid, HEADS, arguments.tiles, arguments.profile)


if __name__ == "__main__":
    main()
