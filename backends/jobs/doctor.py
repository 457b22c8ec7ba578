"""What this machine has of what Shoehorn needs, and how to mend what it lacks."""

import importlib.metadata
import platform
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
from backends.jobs import guardrail_setup
from backends.media.video import ffmpeg_path
from backends.store.home import Home
from backends.store.versions import own_version
from backends.units import GIB

PIP = f'"{sys.executable}" -m pip install'
LEAST_FREE_BYTES = 10 * GIB
LIBRARY_NOT_LOADED = (126, 1114)
"""Windows' error codes for a DLL that is missing, or fails to start."""


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    subject: str
    state: str
    fix: str = ""
    is_optional: bool = False

    @property
    def is_problem(self) -> bool:
        """Whether jobs need its fix."""
        return bool(self.fix) and not self.is_optional


def examine(home: Home, device_name: str | None) -> Iterator[Finding]:
    """One finding after another, since some take seconds."""
    yield Finding("Shoehorn", own_version())
    yield Finding("System", f"{platform.platform(terse=True)}, Python {platform.python_version()}")
    total, available = total_and_available_bytes()
    yield Finding("RAM", f"{available / GIB:.1f} of {total / GIB:.1f} GiB free")
    free = disk_free_bytes(home.root)
    fix = "Free some space, or pass --home DIR." if free < LEAST_FREE_BYTES else ""
    yield Finding("Disk", f"{free / GIB:.0f} GiB free for {home.root}", fix)
    if reading := read_gpu(device_name):
        yield Finding(
            "Driver", f"NVIDIA {driver_version()}, for a {reading.name} with {reading.used_bytes / GIB:.1f} GiB in use"
        )
    yield from _torch(device_name)
    yield _ffmpeg()
    if problem := guardrail_setup.opencv_problem():
        fix = f"Run: {PIP} --force-reinstall --no-deps opencv-python-headless"
        yield Finding("OpenCV", f"cannot be imported: {problem[:300]}", fix)
    yield examine_guardrail()


def examine_guardrail() -> Finding:
    """It imports the package, in a process of its own."""
    state = guardrail_setup.state()
    fix = guardrail.HOW_TO_GET
    if state.missing_bytes:
        fix = f"Accept the terms at {guardrail_setup.TERMS_URL}. {fix}"
    if not state.is_installed:
        return Finding("Guardrail", "not installed; the Cosmos models need it", fix, is_optional=True)
    if problem := guardrail.import_problem(guardrail.PACKAGES):
        return Finding("Guardrail", f"cannot be imported: {problem[:300]}", fix, is_optional=True)
    if state.missing_bytes:
        return Finding("Guardrail", "installed, but its weights are not on disk", fix, is_optional=True)
    return Finding("Guardrail", "installed, with its weights")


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
        fix = reinstall + torch_build.suitable_build()
        if getattr(error, "winerror", None) in LIBRARY_NOT_LOADED:
            fix = f"Install Microsoft's latest Visual C++ Redistributable (x64). If that does not help: {fix}"
        yield Finding("torch", f"does not work: {str(error).strip()[:300]}", fix)
        return
    wants_gpu = not device.is_gpu and device_name is None and torch_build.suitable_build() != "cpu"
    if wants_gpu:
        fix = torch_build.mismatch_notice(installed_build()) or "Update the card's driver, and restart the machine."
        yield Finding("torch", f"{torch.__version__}, which cannot use the card", fix)
    else:
        yield Finding("torch", str(torch.__version__))
    if not device.is_gpu:
        yield Finding("GPU", "none in use; jobs run on the CPU, which suits only tiny models")
        return
    yield Finding("GPU", f"{card.name}, {card.usable_bytes / GIB:.1f} of {card.total_bytes / GIB:.1f} GiB usable")
    with tempfile.TemporaryDirectory() as folder:
        backend = fastest_backend(device, torch.bfloat16 if card.has_bfloat16 else torch.float16, 128, Path(folder))
    if backend == SLICED:
        slow = "no fused backend works, so a much slower one is used"
        yield Finding("Attention", slow, reinstall + torch_build.suitable_build())
    else:
        yield Finding("Attention", backend)
    if device.runs_triton:
        kernels, notices = choose_kernels(device)
        yield _triton(kernels.name == "triton", notices)


def _triton(works: bool, notices: list[str]) -> Finding:
    if works:
        return Finding("Triton", "works")
    if find_spec("triton") and not wants_triton():
        return Finding("Triton", "switched off by SHOEHORN_KERNELS")
    if sys.platform == "win32":
        requirement = torch_build.triton_for_windows(importlib.metadata.version("torch")) or "triton-windows"
        fix = f'Run: {PIP} "{requirement}"'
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
    if missing:
        return Finding("ffmpeg", f"lacks {', '.join(missing)}", fix)
    return Finding("ffmpeg", done.stderr.partition(" Copyright")[0][:80])
