"""Our 8-bit matrix products at A14B's shapes, beside torch's bfloat16 one.

python -m benchmarks.matmul
"""

from functools import partial

import torch

from backends.adapters.wan.variants import VARIANTS
from backends.engine.calibration import seconds_each
from backends.engine.devices.device import open_device
from backends.engine.kernels.fused import FusedKernels
from backends.engine.kernels.matmul.fused import TILES, FusedMatmul
from backends.engine.kernels.matmul.plain import Finish
from benchmarks.measure import recorded, relative_error

TOKENS = 32760
"""Of 832x480x81."""
SECONDS = 0.5


def measure(rows: int, columns: int) -> None:
    device = open_device()
    noise = partial(torch.randn, device=device.torch, dtype=torch.bfloat16)
    x, weight, bias, out = noise(TOKENS, columns), noise(rows, columns) / columns**0.5, noise(rows), noise(TOKENS, rows)
    usual = seconds_each(device, partial(torch.addmm, bias, x, weight.T, out=out), SECONDS)
    expected = out.clone()
    for kind, tile in (("int8", TILES[0]), ("int8", TILES[1]), ("fp8", TILES[0])):
        with recorded(weight=f"{rows}x{columns}", kind=kind, tile=TILES.index(tile), bf16_ms=1e3 * usual) as row:
            products = FusedMatmul(kind, FusedKernels(), device, tile)
            rounded = products.round(x), products.round(weight)
            alone = seconds_each(device, partial(products.multiply, *rounded, out, Finish(bias)), SECONDS)
            whole = seconds_each(
                device, lambda p=products: p.multiply(p.round(x), p.round(weight), out, Finish(bias)), SECONDS
            )
            row |= {"over_bf16": round(alone / usual, 3), "with_rounding_both": round(whole / usual, 3)}
            row["error"] = relative_error(out, expected)


def main() -> None:
    config = VARIANTS["wan22-t2v-a14b"].transformer
    width, wide = config.hidden_size, config.ffn_dim
    for shape in ((width, width), (wide, width), (width, wide)):
        measure(*shape)


if __name__ == "__main__":
    main()
