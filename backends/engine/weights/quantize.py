"""Quantizes a model tensor by tensor into a cache file."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from backends.engine.weights import quantized
from backends.engine.weights.layout import held_bytes
from backends.engine.weights.safetensors_file import safetensors_header
from backends.engine.weights.stored import Weight, Weights
from backends.errors import JobFailed
from backends.files import replacing
from backends.units import gib

Load = Callable[[Weight], torch.Tensor]
"""Gives a weight's values in float32, on the device that should do the work."""
# NF4 is encoded here because importing bitsandbytes 0.50 downloads and runs a kernel from the hub on
# processors with AVX-512 BF16. The tests hold the two encoders equal.
NF4_CODEBOOK = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip


def write_quantized(weights: Weights, method: str, cache: Path, load: Load) -> Iterator[float]:
    """Makes the cache file unless it is there, yielding the share done."""
    if quantized.is_cached(weights, method, cache):
        return
    path = quantized.cache_path(cache, weights, method)
    weights = {name: weight.bare() for name, weight in quantized.quantizable(weights).items()}
    parts = {name: quantized.cached_parts(weight.shape, method) for name, weight in weights.items()}
    index = {f"{name}:{part}": spec for name in parts for part, spec in parts[name].items()}
    with replacing(path) as partial, partial.open("wb") as file:
        needed = held_bytes(quantized.as_if_quantized(weights, method))
        free = shutil.disk_usage(path.parent).free
        if needed > free:
            raise JobFailed(
                f"The {method} copy needs {gib(needed)} GiB in {path.parent}, which has {gib(free)} GiB free. "
                "Free some space, choose another --home, or use --quantization none."
            )
        file.write(safetensors_header(index, {"version": str(quantized.FORMAT_VERSION), "method": method}))
        for done, (name, weight) in enumerate(weights.items()):
            yield done / len(weights)
            rows, columns = weight.shape
            step = max(1, quantized.SLICE_VALUES // columns // quantized.NF4_BLOCK) * quantized.NF4_BLOCK
            slices = [_encode(load(weight.rows(row, min(step, rows - row))), method) for row in range(0, rows, step)]
            for part in parts[name]:
                for encoded in slices[:1] if part == "codebook" else slices:
                    file.write(encoded[part].numpy().data)


def _encode(rows: torch.Tensor, method: str) -> dict[str, torch.Tensor]:
    """The cache file's parts for some rows of float32, as bytes on the host."""
    if method == "nf4":
        codebook = torch.tensor(NF4_CODEBOOK, device=rows.device)
        blocks = rows.reshape(-1, quantized.NF4_BLOCK)
        absmax = blocks.abs().amax(dim=1, keepdim=True)
        midpoints = (codebook[:-1] + codebook[1:]) / 2
        codes = torch.bucketize(blocks / absmax.clamp_min(1e-30), midpoints, out_int32=True).to(torch.uint8)
        parts = {"data": codes[:, 0::2] << 4 | codes[:, 1::2], "absmax": absmax, "codebook": codebook}
    else:
        largest = 448.0 if method == "fp8" else 127.0
        scale = rows.abs().amax(dim=1, keepdim=True).clamp_min(1e-12) / largest
        scaled = (rows / scale).clamp_(-largest, largest)
        data = scaled.to(torch.float8_e4m3fn) if method == "fp8" else scaled.round_().to(torch.int8)
        parts = {"data": data, "scale": scale}
    return {part: tensor.reshape(-1).view(torch.uint8).cpu() for part, tensor in parts.items()}
