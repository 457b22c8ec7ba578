"""Compiles every Triton kernel, at the models' widths, for a GeForce that need not be here.

python -m tests.support.compile_for_card CAPABILITY    prints each launch's shared memory as a line of JSON

It needs a process of its own, since the other tests run Triton in its interpreter.
"""

import json
import sys

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from backends.engine.decoding.cache import Cursor, KeyValueCache
from backends.engine.devices.device import Device
from backends.engine.kernels.attention import tiles as attention
from backends.engine.kernels.attention.sparse import Centroids
from backends.engine.kernels.attention.sparse_int8 import FusedSparse
from backends.engine.kernels.conv.fused import FusedConv
from backends.engine.kernels.decode_step.fused import FusedTokenKernels
from backends.engine.kernels.dequant.packed import Packed
from backends.engine.kernels.fused import FusedKernels
from backends.engine.kernels.launch import noting_launches
from backends.engine.kernels.low_precision import fused_configs
from backends.engine.kernels.matmul import fused as matmul
from backends.engine.kernels.matmul.plain import Finish

TOKENS = 4096
HIDDEN = 5120
HEAD_DIM = 128


class AbsentCard:
    """As much of Triton's driver as compiling asks for."""

    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def norms(kernels, dtype):
    x = empty(TOKENS, HIDDEN, dtype=dtype)
    row = empty(HIDDEN)
    rotary = empty(TOKENS, HEAD_DIM // 2, 2)
    kernels.norm_modulate(x, row, row, 1e-6)
    kernels.rms_rotate_(x, row, 1e-6, rotary)
    kernels.head_rotate_(x, empty(HEAD_DIM), 1e-6, rotary)
    kernels.silu_gate_(x, x)
    kernels.add_gated_(x, x, row)
    kernels.gelu_(x)
    kernels.rms_silu(empty(TOKENS, 384, dtype=dtype), empty(384, dtype=dtype))
    kernels.add_bias(x, row.to(dtype), x, x)


def dequantizers(kernels, dtype):
    out = empty(256, HIDDEN, dtype=dtype)
    packed = empty(out.numel(), dtype=torch.uint8)
    kernels.expand_ggml(packed, "Q4_K", out)
    kernels.expand_scaled(empty(*out.shape, dtype=torch.float8_e4m3fn), empty(len(out)), out)
    scales = kernels.nested_scales(packed[: out.numel() // 64], empty(256), empty(80), 256, 0.1)
    kernels.expand_nf4(packed, empty(16), scales, 64, out)


def decode_step(kernels, dtype):
    tokens = FusedTokenKernels(kernels, True)
    x = empty(2, 2048, dtype=dtype)
    norm = (x[0], 1e-6)
    matrix = Packed(2048, 2048, "NF4", empty(1 << 21, dtype=torch.uint8), empty(1 << 16), empty(16), None)
    tokens.project(x, norm, [matrix] * 3, dtype)
    tokens.gated(x, norm, matrix, matrix)
    tokens.add_matvec_(x, x, matrix)
    cache = KeyValueCache(1, 8, HEAD_DIM, [TOKENS] * 2, dtype, x.device)
    places = empty(2, dtype=torch.int64)
    cursor = Cursor(places, places, empty(TOKENS, HEAD_DIM // 2, 2), [])
    head_norm = (x[0, :HEAD_DIM], 1e-6)
    tokens.attend(empty(2, 32 * HEAD_DIM, dtype=dtype), head_norm, head_norm, cache.layers[0], cursor)


def product(kernels, dtype, kind, tile):
    """With a LoRA, which takes the most shared memory."""
    products = matmul.FusedMatmul(kind, kernels, Device(), tile)
    x = empty(TOKENS, HIDDEN, dtype=dtype)
    lora = empty(TOKENS, 64, dtype=dtype), empty(HIDDEN, 64, dtype=dtype)
    operands = products.quantize(x), products.quantize(empty(HIDDEN, HIDDEN, dtype=dtype))
    products.multiply(*operands, x, Finish(x[0], 1.0, lora, empty(HIDDEN), adds=True))


def attention_kernels(dtype, tile):
    x = empty(TOKENS, HIDDEN, dtype=dtype)
    backend = FusedSparse(tile)
    heads = HIDDEN // HEAD_DIM
    centroids = Centroids(x, x, heads, backend.blocks, TOKENS)
    keys = backend.over(x, x, centroids)
    keys.attend(x)
    ranking = empty(heads, TOKENS // tile.queries, centroids.choosable, dtype=torch.int64)
    keys.attend_sparsely(x, tile.queries, ranking, [[1] * heads])


def convolution():
    """Real-ESRGAN's widest, which takes the most shared memory."""
    conv = torch.nn.Conv2d(192, 64, 3, device="meta", dtype=torch.float16)
    x = empty(480, 832, 192, dtype=torch.float16)
    FusedConv()(conv, x, x, scale=0.2, skip=x)


def launch_all(capability):
    """Of the tiled kernels, one config that the autotuner offers such a card."""
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    kernels = FusedKernels()
    for launches in (norms, dequantizers, decode_step):
        launches(kernels, dtype)
    if configs := fused_configs("fp8", kernels, capability) or fused_configs("int8", kernels, capability):
        product(kernels, dtype, configs[2].kind, matmul.TILES[configs[2].tile])
    tiles = [attention.TILES[config.tile] for config in fused_configs("8-bit", kernels, capability)]
    for tile in [tile for tile in tiles if not tile.has_descriptors][:1]:
        attention_kernels(dtype, tile)
    if capability >= 80:
        convolution()


def main(capability):
    launches = {}
    with noting_launches(lambda launch: launches.setdefault(launch.variant, launch)):
        launch_all(capability)
    driver.set_active(AbsentCard(capability))
    for launch in launches.values():
        print(json.dumps([launch.kernel.__name__, launch.compile().metadata.shared]), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
