"""Finds and watches the machine's GPU without importing torch, so that the page never owns it."""

import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

from backends.engine.devices.card import CONTEXT_BYTES, MARGIN_BYTES, Card, cpu_card, parse_device
from backends.errors import BadInput


@dataclass(frozen=True)
class Reading:
    """A figure that the driver will not give is None."""

    name: str
    total_bytes: int
    used_bytes: int
    utilization_percent: int | None = None
    temperature_celsius: int | None = None


@cache
def _nvml_starts() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _handle(device: str | None) -> Any | None:
    kind, index = parse_device(device or "cuda")
    if kind != "cuda" or not _nvml_starts():
        return None
    # NVML ignores CUDA_VISIBLE_DEVICES, which may hold numbers or UUIDs.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        entry = str(index) if visible is None else visible.split(",")[index].strip()
        if entry.isdigit():
            return pynvml.nvmlDeviceGetHandleByIndex(int(entry))
        return pynvml.nvmlDeviceGetHandleByUUID(entry)
    except (pynvml.NVMLError, IndexError):
        return None


def _optional(read: Callable[[], int]) -> int | None:
    try:
        return read()
    except pynvml.NVMLError:
        return None


def read_gpu(device: str | None = None) -> Reading | None:
    """The whole card's figures now, or None where NVML has none."""
    handle = _handle(device)
    if handle is None:
        return None
    try:
        memory, name = pynvml.nvmlDeviceGetMemoryInfo(handle), pynvml.nvmlDeviceGetName(handle)
    except pynvml.NVMLError:
        return None
    return Reading(
        name,
        memory.total,
        memory.total - memory.free,
        _optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        _optional(lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)),
    )


def driver_version() -> str:
    return str(pynvml.nvmlSystemGetDriverVersion())


def installed_build() -> str:
    try:
        return importlib.metadata.version("torch").partition("+")[2]
    except importlib.metadata.PackageNotFoundError:
        return ""


def survey(device: str | None = None) -> Card | None:
    """The card that a job would get, or None where only torch can tell, as on Arc."""
    kind, index = parse_device(device) if device else (None, 0)
    if kind == "cpu" or (kind is None and installed_build() == "cpu"):
        return cpu_card()
    if kind == "xpu" or (kind is None and installed_build() == "xpu"):
        return None
    reading = read_gpu(device)
    if reading is None:
        if kind:
            raise BadInput(f"--device {device} was not found. Leave it out, or plan for a class with --preset.")
        return cpu_card()
    major = _optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(_handle(device))[0])
    usable = reading.total_bytes - reading.used_bytes - CONTEXT_BYTES - MARGIN_BYTES
    return Card(f"cuda:{index}", reading.name, reading.total_bytes, max(0, usable), (major or 8) >= 8)


def worker_environments() -> list[dict[str, str]]:
    """For each GPU, the variables under which a process sees that card alone."""
    if installed_build() == "xpu":
        import torch  # Only torch can count Arcs.

        name, count = "ZE_AFFINITY_MASK", torch.xpu.device_count()
    else:
        name = "CUDA_VISIBLE_DEVICES"
        count = pynvml.nvmlDeviceGetCount() if installed_build() != "cpu" and _nvml_starts() else 0
    visible = os.environ[name].split(",") if name in os.environ else map(str, range(count))
    return [{name: entry.strip()} for entry in visible if entry.strip() not in ("", "-1")][:count]
