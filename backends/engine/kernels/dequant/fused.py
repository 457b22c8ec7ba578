"""The encodings of `plain`, each as one Triton launch."""

import torch
from torch import Tensor
from triton import cdiv

from backends.engine.kernels.dequant import triton_dequant
from backends.engine.kernels.dequant.plain import Dequant
from backends.engine.kernels.launch import launch
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.stored import GGML_TYPES

RUNS = 128
"""Runs of 16 weights that one program expands."""


class FusedDequant(Dequant):
    def expand_ggml(self, packed: Tensor, type_name: str, out: Tensor) -> None:
        values, nbytes = GGML_TYPES[type_name]
        runs = out.numel() // 16
        launch(
            triton_dequant.ggml,
            (cdiv(runs, RUNS),),
            packed,
            out,
            runs,
            TYPE=type_name,
            VALUES=values,
            BYTES=nbytes,
            RUNS=RUNS,
        )

    def expand_scaled(self, data: Tensor, scale: Tensor, out: Tensor) -> None:
        if data.element_size() > 1:
            super().expand_scaled(data, scale, out)
            return
        rows, columns = data.shape
        launch(
            triton_dequant.scaled,
            (rows, cdiv(columns, 1024)),
            data.view(torch.uint8),
            scale.contiguous(),
            out,
            columns,
            TYPE=TYPE_NAMES[data.dtype],
            BLOCK=1024,
        )

    def nested_scales(self, codes: Tensor, codebook: Tensor, groups: Tensor, group_size: int, offset: float) -> Tensor:
        out = codebook.new_empty(len(codes))
        launch(
            triton_dequant.nested_scales,
            (cdiv(len(codes), 1024),),
            codes,
            codebook,
            groups,
            out,
            len(codes),
            offset,
            GROUP=group_size,
            BLOCK=1024,
        )
        return out

    def expand_nf4(self, packed: Tensor, codebook: Tensor, absmax: Tensor, block_size: int, out: Tensor) -> None:
        if out.numel() % 16:
            super().expand_nf4(packed, codebook, absmax, block_size, out)
            return
        runs = out.numel() // 16
        launch(
            triton_dequant.nf4,
            (cdiv(runs, RUNS),),
            packed,
            codebook,
            absmax,
            out,
            runs,
            BLOCK_SIZE=block_size,
            RUNS=RUNS,
        )
