"""Our 8-bit matmuls at A14B's shapes, beside torch's bfloat16 one.

python -m benchmarks.matmul
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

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
CONFIGS = (("int8", 0), ("int8", 1), ("fp8", 0))
"""Each is a kind, and a place in `TILES`."""


def measure(rows: int, columns: int, configs: Sequence[tuple[str, int]] = CONFIGS) -> None:
    """Prints a row for each config, with a weight of this shape."""
    device = open_device()
    noise = partial(torch.randn, device=device.torch, dtype=torch.bfloat16)
    x = noise(TOKENS, columns)
    weight = noise(rows, columns) / columns**0.5
    bias = noise(rows)
    out = noise(TOKENS, rows)
    usual = seconds_each(device, partial(torch.addmm, bias, x, weight.T, out=out), SECONDS)
    expected = out.clone()

    def quantize_and_multiply(matmul: FusedMatmul) -> Tensor:
        return matmul.multiply(matmul.quantize(x), matmul.quantize(weight), out, Finish(bias))

    for kind, tile in configs:
        with recorded(weight=f"{rows}x{columns}", kind=kind, tile=tile, bf16_ms=1e3 * usual) as row:
            matmul = FusedMatmul(kind, FusedKernels(), device, TILES[tile])
            operands = matmul.quantize(x), matmul.quantize(weight)
            alone = seconds_each(device, partial(matmul.multiply, *operands, out, Finish(bias)), SECONDS)
            whole = seconds_each(device, partial(quantize_and_multiply, matmul), SECONDS)
            row |= {"over_bf16": round(alone / usual, 3), "with_quantizing_both": round(whole / usual, 3)}
            row["error"] = relative_error(out, expected)


def main() -> None:
    config = VARIANTS["wan22-t2v-a14b"].transformer
    measure(config.hidden_size, config.hidden_size)
    measure(config.ffn_dim, config.hidden_size)
    measure(config.hidden_size, config.ffn_dim)


if __name__ == "__main__":
    main()
