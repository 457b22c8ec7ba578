"""The 8-bit kinds of `plain` in two launches: the operation before with the quantizing, then matmul and finish."""

from dataclasses import dataclass

from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from backends.engine.devices.device import Device
from backends.engine.kernels.launch import launch
from backends.engine.kernels.matmul import triton_matmul, triton_quantize
from backends.engine.kernels.matmul.plain import Finish, Matmul, Quantized
from backends.engine.kernels.plain import Kernels


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    has_descriptors: bool = False


TILES = (
    Tile(128, 256, 128, 8, 4, has_descriptors=True),
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 128, 8, 3),
    Tile(128, 128, 64, 4, 3),
)
"""All but the first fit a GeForce's 99 KiB of shared memory. The autotuner picks one."""
LARGEST_FUSED_RANK = 256
"""The LoRA's loop is unrolled."""


class FusedMatmul(Matmul):
    def __init__(self, kind: str, kernels: Kernels, device: Device, tile: Tile) -> None:
        super().__init__(kind, kernels, device)
        self._tile = tile

    def quantize(self, x: Tensor) -> Quantized:
        return self._after("none", x)

    def norm_modulate(self, x: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Quantized:
        return self._after("norm_modulate", x, scale, shift, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Quantized:
        return self._after("rms_norm", x, weight, None, eps)

    def gelu(self, x: Tensor, approximate: str) -> Quantized:
        return self._after(f"gelu_{approximate}", x)

    def silu_gate(self, gate: Tensor, x: Tensor) -> Quantized:
        return self._after("silu_gate", gate, x)

    def multiply(self, x: Quantized, weight: Quantized, out: Tensor, finish: Finish) -> Tensor:
        tile = self._tile
        tokens, width = out.shape
        low, up = finish.lora or (None, None)
        rank = 0 if low is None else low.shape[1]
        if rank > LARGEST_FUSED_RANK:
            return super().multiply(x, weight, out, finish)
        kernel = triton_matmul.through_pointers
        matrices = [x.codes, weight.codes, out]
        programs = cdiv(tokens, tile.rows) * cdiv(width, tile.columns)
        if tile.has_descriptors and out.element_size() == 2 and width % 8 == 0:
            blocks = [tile.rows, tile.step], [tile.columns, tile.step], [tile.rows, tile.columns // 2]
            kernel = triton_matmul.through_descriptors
            matrices = [*map(TensorDescriptor.from_tensor, matrices, blocks)]
            programs = min(programs, self._device.cores)
        # The LoRA's tiles take a stage's room.
        stages = tile.stages - 1 if tile.has_descriptors and rank > 0 else tile.stages
        launch(
            kernel,
            (programs,),
            *matrices,
            x.scales,
            weight.scales,
            low,
            up,
            finish.bias,
            finish.gate,
            finish.scale,
            tokens,
            WIDTH=width,
            DEPTH=x.codes.shape[1],
            RANK=rank,
            ADDS=finish.adds,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            STEP=tile.step,
            num_warps=tile.warps,
            num_stages=stages,
        )
        return out

    def _after(
        self, operation: str, x: Tensor, first: Tensor | None = None, second: Tensor | None = None, eps: float = 0.0
    ) -> Quantized:
        quantized = self._empty(x)
        block = next_power_of_2(quantized.codes.shape[1])
        launch(
            triton_quantize.quantize_rows,
            (len(x),),
            x,
            first,
            second,
            quantized.codes,
            quantized.scales,
            eps,
            OP=operation,
            LARGEST=self._largest,
            WIDTH=x.shape[1],
            PADDED=quantized.codes.shape[1],
            BLOCK=block,
            num_warps=min(max(block // 2048, 1), 16),
        )
        return quantized
