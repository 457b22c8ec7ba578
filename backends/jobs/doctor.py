"""What this machine has of what Shoehorn needs, and how to mend what it lacks."""

import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from backends.adapters.components import guardrail
from backends.engine.devices import torch_build
from backends.engine.devices.ram import total_and_available_bytes
from backends.engine.devices.survey import driver_version, installed_build, read_gpu
from backends.engine.kernels.wanted import wants_triton
from backends.errors import BadInput
from backends.files import disk_free_bytes
from backends.media.video import ffmpeg_path
from backends.store.home import Home
from backends.store.versions import own_version
from backends.units import GIB

PIP = f'"{sys.executable}" -m pip install'
LEAST_FREE_BYTES = 10 * GIB


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    fix: str = ""
    is_optional: bool = False

    @property
    def is_problem(self) -> bool:
        return bool(self.fix) and not self.is_optional


def examine(home: Home, device_name: str | None) -> Iterator[Finding]:
    yield Finding("Shoehorn", own_version())
    yield Finding("System", f"{platform.platform(terse=True)}, Python {platform.python_version()}")
    total, available = total_and_available_bytes()
    yield Finding("RAM", f"{available / GIB:.1f} of {total / GIB:.1f} GiB free")
    free = disk_free_bytes(home.root)
    yield Finding(
        "Disk",
        f"{free / GIB:.0f} GiB free for {home.root}",
        "Free some space, or pass --home DIR." * (free < LEAST_FREE_BYTES),
    )
    if reading := read_gpu(device_name):
        yield Finding(
            "Driver", f"NVIDIA {driver_version()}, for a {reading.name} with {reading.used_bytes / GIB:.1f} GiB in use"
        )
    yield from _torch(device_name)
    yield _ffmpeg()
    if shutil.which("ffmpeg") and not shutil.which("ffprobe"):
        fix = f"Take {Path(str(shutil.which('ffmpeg'))).parent} off PATH, or put ffprobe there too."
        yield Finding("ffprobe", "missing beside the ffmpeg on PATH, which stops the page from playing results", fix)
    is_there = find_spec("cosmos_guardrail") is not None
    state = "installed" if is_there else "not installed; the Cosmos models need it"
    yield Finding("Guardrail", state, "" if is_there else guardrail.how_to_get(), is_optional=True)


def _torch(device_name: str | None) -> Iterator[Finding]:
    reinstall = f"Run: {PIP} --force-reinstall {torch_build.TORCH} --index-url {torch_build.PYTORCH_INDEX}/"
    try:
        import torch

        from backends.engine.devices.device import open_device
        from backends.engine.kernels.attention.sdpa import SLICED, fastest_backend
        from backends.engine.kernels.choice import choose_kernels

        device = open_device(device_name)
        card = device.card()
        torch.ones(8, device=device.torch).sum().item()  # A build without this card's kernels fails only here.
    except BadInput:
        raise
    except Exception as error:  # A broken install raises almost anything.
        yield Finding("torch", f"does not work: {str(error).strip()[:300]}", reinstall + torch_build.suitable_build())
        return
    wants_gpu = not device.is_gpu and device_name is None and torch_build.suitable_build() != "cpu"
    fix = torch_build.mismatch_notice(installed_build()) or "Update the card's driver, and restart the machine."
    yield Finding("torch", torch.__version__ + ", which cannot use the card" * wants_gpu, fix * wants_gpu)
    if not device.is_gpu:
        yield Finding("GPU", "none in use; jobs run on the CPU, which suits only tiny models")
        return
    yield Finding("GPU", f"{card.name}, {card.usable_bytes / GIB:.1f} of {card.total_bytes / GIB:.1f} GiB usable")
    with tempfile.TemporaryDirectory() as folder:
        backend = fastest_backend(device, torch.bfloat16 if card.has_bfloat16 else torch.float16, 128, Path(folder))
    slow = "no fused backend works, so a much slower one is used"
    yield Finding(
        "Attention",
        slow if backend == SLICED else backend,
        (reinstall + torch_build.suitable_build()) * (backend == SLICED),
    )
    if device.runs_triton:
        kernels, notices = choose_kernels(device)
        yield _triton(kernels.name == "triton", notices)


def _triton(works: bool, notices: list[str]) -> Finding:
    if works:
        return Finding("Triton", "works")
    if find_spec("triton") and not wants_triton():
        return Finding("Triton", "switched off by SHOEHORN_KERNELS")
    if sys.platform == "win32":
        fix = f"Run: {PIP} triton-windows, in the version that its README gives for this torch."
    else:
        fix = "Run: sudo apt install gcc python3-dev" if notices else f"Run: {PIP} triton"
    return Finding(
        "Triton", " ".join(notices) or "not installed, so slower plain kernels are used", fix, is_optional=True
    )


def _ffmpeg() -> Finding:
    fix = f"Run: {PIP} --force-reinstall imageio-ffmpeg, and unset IMAGEIO_FFMPEG_EXE."
    try:
        done = subprocess.run(
            [ffmpeg_path(), "-encoders"], capture_output=True, text=True, errors="replace", timeout=30
        )
    except (BadInput, OSError, subprocess.TimeoutExpired):
        return Finding("ffmpeg", "missing, so no video can be read or written", fix)
    missing = [name for name in ("libx264", "libx265", "aac") if f" {name} " not in done.stdout]
    version = done.stderr.partition(" Copyright")[0][:80]
    return Finding("ffmpeg", f"lacks {', '.join(missing)}" if missing else version, fix * bool(missing))
