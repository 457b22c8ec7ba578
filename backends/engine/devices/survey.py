"""Finds and watches the machine's GPU without importing torch, so that the page never owns it."""

import importlib.metadata
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any, TypeVar

import pynvml

from backends.engine.devices.card import CONTEXT_BYTES, MARGIN_BYTES, Card, cpu_card, parse_device
from backends.errors import BadInput

Value = TypeVar("Value")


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


def _optional(read: Callable[[], Value]) -> Value | None:
    """Some drivers give WSL a name that is not UTF-8."""
    try:
        return read()
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _visible() -> list[str]:
    """The cards in torch's order, as NVML's numbers or UUIDs. NVML itself ignores CUDA_VISIBLE_DEVICES."""
    count = (_optional(pynvml.nvmlDeviceGetCount) or 0) if _nvml_starts() else 0
    if "CUDA_VISIBLE_DEVICES" not in os.environ or not count:
        return [str(index) for index in range(count)]

    def is_card(entry: str) -> bool:
        return int(entry) < count if entry.isdecimal() else entry.startswith(("GPU-", "MIG-"))

    # CUDA reads the list up to its first entry that names no card.
    return list(takewhile(is_card, map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(","))))


def _handle(device: str | None) -> Any | None:
    kind, index = parse_device(device or "cuda")
    if kind != "cuda" or index >= len(visible := _visible()):
        return None
    entry = visible[index]
    if entry.isdecimal():
        return _optional(lambda: pynvml.nvmlDeviceGetHandleByIndex(int(entry)))
    return _optional(lambda: pynvml.nvmlDeviceGetHandleByUUID(entry)) or _optional(lambda: _handle_by_prefix(entry))


def _handle_by_prefix(prefix: str) -> Any | None:
    """CUDA takes the start of a UUID, and NVML only the whole."""
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return next((handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(prefix)), None)


def read_gpu(device: str | None = None) -> Reading | None:
    """The whole card's figures now, or None where NVML has none."""
    handle = _handle(device)
    if handle is None or (memory := _optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle))) is None:
        return None
    return Reading(
        _optional(lambda: pynvml.nvmlDeviceGetName(handle)) or "NVIDIA GPU",
        memory.total,
        memory.total - memory.free,
        _optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
        _optional(lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)),
    )


def gpus() -> dict[str, Reading]:
    """The NVIDIA cards that a job could run on, by device."""
    count = len(_visible()) if installed_build() not in ("cpu", "xpu") else 0
    return {device: reading for device in map("cuda:{}".format, range(count)) if (reading := read_gpu(device))}


def driver_version() -> str:
    """NVIDIA's."""
    return str(_optional(pynvml.nvmlSystemGetDriverVersion) or "driver of unknown version")


@cache
def installed_build() -> str:
    """The tag of the installed torch, such as "cu130", or "" if it has none."""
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
        if kind and _handle(device) is None:
            raise BadInput(f"--device {device} was not found. Leave it out, or plan for a class with --preset.")
        # With a card whose memory NVML will not give, such as one that shares the RAM, torch still can.
        return None if _handle(device) is not None else cpu_card()
    major = _optional(lambda: pynvml.nvmlDeviceGetCudaComputeCapability(_handle(device))[0])
    usable = reading.total_bytes - reading.used_bytes - CONTEXT_BYTES - MARGIN_BYTES
    return Card(f"cuda:{index}", reading.name, reading.total_bytes, max(0, usable), (major or 8) >= 8)


def worker_environments() -> list[dict[str, str]]:
    """For each GPU, the variables under which a process sees that card alone."""
    if installed_build() != "xpu":
        return [{"CUDA_VISIBLE_DEVICES": entry} for entry in _visible() if installed_build() != "cpu"]
    import torch  # Only torch can count Arcs.

    name = "ZE_AFFINITY_MASK"
    count = torch.xpu.device_count()
    visible = os.environ[name].split(",") if name in os.environ else map(str, range(count))
    return [{name: entry.strip()} for entry in visible if entry.strip() not in ("", "-1")][:count]
