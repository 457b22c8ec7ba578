"""Measures a card and its host in a few seconds and a few hundred MiB, with the operations that jobs are made of."""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

from backends.engine.devices.device import Device
from backends.engine.kernels.attention.sdpa import attend
from backends.engine.planning.demand import RING_SLABS, SLAB_BYTES
from backends.engine.planning.speeds import Speeds
from backends.engine.runtime import Engine
from backends.engine.weights.layout import Layout
from backends.engine.weights.stored import StoredTensor, Weight

ARITHMETIC_SECONDS = 0.4
"""Long, since a card slows as it reaches its power limit."""
OTHER_SECONDS = 0.05
PROCESS_SECONDS = 1.0


def measure_speeds(engine: Engine, dtype_name: str, side: int = 4096) -> Speeds:
    """Every size follows from `side`, that of the matrices."""
    device = engine.device
    dtype = getattr(torch, dtype_name)
    generator = torch.Generator(device.torch).manual_seed(0)

    def noise(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device.torch)  # Zeros would draw less power.

    def rate(amount: float, work: Callable[..., object], *operands: object, seconds: float = OTHER_SECONDS) -> float:
        return amount / seconds_each(device, lambda: work(*operands), seconds * side / 4096)

    heads = max(1, side // 256)
    tokens = 2 * side
    pixels = side // 16
    channels = side // 16
    nbytes = 8 * side * side
    backend = engine.attention_backend(dtype, 128)
    long = {"seconds": ARITHMETIC_SECONDS}
    rates = {
        "products": rate(4 * side**3, F.linear, noise(2 * side, side), noise(side, side), **long),
        "attention": rate(4 * tokens**2 * heads * 128, attend, backend, *noise(3, tokens, heads * 128), heads, **long),
        "convolutions": rate(
            54 * pixels**2 * channels**2,
            lambda x, kernel: F.conv2d(x.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), padding=1),
            noise(1, pixels, pixels, 3 * channels),
            noise(channels, 3, 3, 3 * channels),
            seconds=ARITHMETIC_SECONDS / 2,
        ),
        "float32": rate(side**3 / 4, F.linear, *noise(2, side // 2, side // 2, dtype=torch.float32)),
        "launches": rate(1, F.linear, *noise(2, 64, 64)),
        "host_memory": rate(side * side * 3, torch.Tensor.add_, *torch.ones(2, side * side // 4)),
        "pixels": rate(
            side * side / 64, _compress, Image.merge("RGB", [Image.effect_noise((side // 8,) * 2, 8) for _ in "RGB"])
        ),
    }
    target = torch.empty(nbytes, dtype=torch.uint8, device=device.torch)
    rates["memory"] = rate(2 * nbytes, target.copy_, torch.empty_like(target))
    start = time.perf_counter()
    slabs = [device.pin(min(nbytes, SLAB_BYTES)) for _ in range(RING_SLABS)]
    rates["pinning"] = RING_SLABS * min(nbytes, SLAB_BYTES) / (time.perf_counter() - start)
    slab = torch.ones(min(nbytes, SLAB_BYTES), dtype=torch.uint8) if slabs[0] is None else slabs[0]
    rates["link"] = rate(len(slab), target[: len(slab)].copy_, slab, True)
    del slab, slabs, target
    rates |= _file_rates(engine, 2 * nbytes)
    with suppress(OSError, subprocess.SubprocessError):  # The rate then keeps its estimate.
        rates["process_starts"] = rate(1, _start_interpreter, seconds=PROCESS_SECONDS)
    engine.tidy()
    return Speeds(**rates)


def seconds_each(device: Device, work: Callable[[], object], seconds: float) -> float:
    """The median of three bursts, so that one hiccup does not stay in every later plan."""

    def burst(calls: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        device.synchronize()
        return time.perf_counter() - start

    work()
    calls = 1
    while burst(calls) < seconds / 6:
        calls *= 2
    return statistics.median(burst(calls) for _ in range(3)) / calls


def _compress(picture: Image.Image) -> None:
    picture.save(io.BytesIO(), "PNG", compress_level=3)


def _start_interpreter() -> None:
    """Without the installed packages, whose number would count. On Windows it could hang on the worker's input."""
    command = [sys.executable, "-I", "-S", "-c", "import asyncio, decimal, unittest"]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=30)


def _file_rates(engine: Engine, nbytes: int) -> dict[str, float]:
    """Through the uploader, as weights are read. A rate that cannot be measured here keeps its estimate."""
    buffer = torch.empty(nbytes, dtype=torch.uint8, device=engine.device.torch)

    def read(cast: str | None = None) -> float:
        start = time.perf_counter()
        layout = Layout({"": Weight((nbytes // 4,), StoredTensor(path, 0, "F32", (nbytes // 4,), cast))})
        engine.uploader.start(layout, buffer).finish(engine.device)
        engine.device.synchronize()
        return nbytes / (time.perf_counter() - start)

    rates = {}
    try:
        engine.cache.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=engine.cache) as folder,
            (path := Path(folder, "probe")).open("wb") as file,
        ):
            piece = os.urandom(nbytes // 64)
            start = time.perf_counter()
            file.writelines([piece] * 64)
            file.flush()
            os.fsync(file.fileno())
            rates["disk_writing"] = nbytes / (time.perf_counter() - start)
            rates["cached_reading"] = statistics.median(read() for _ in range(5))
            rates["casting"] = statistics.median(read("BF16") for _ in range(3))
            if hasattr(os, "posix_fadvise"):  # Windows cannot be told to forget a file.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                rates["disk_reading"] = read()
    except OSError:
        pass
    return rates
