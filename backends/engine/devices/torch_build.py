"""Which build of torch suits this machine. Standard library only: it runs before anything is installed."""

import re
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path

TORCH = "torch==2.13.0"
PYTORCH_INDEX = "https://download.pytorch.org/whl"
TRITON_BY_TORCH = {"2.11": "3.6", "2.12": "3.7", "2.13": "3.7"}
"""The series that each torch requires on Linux."""
INTEL = "0x8086"
# PCI device ids of Arc cards: the A series, then the B series.
ARC_IDS = re.compile(r"0x(56[9ab]|e2[012])[0-9a-f]")


def _output_of(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout if result.returncode == 0 else ""


def _has_arc() -> bool:
    if sys.platform == "win32":
        names = _output_of(["powershell", "-NoProfile", "-Command", "(Get-CimInstance Win32_VideoController).Name"])
        return bool(re.search(r"Intel.*\bArc\b", names))
    return any(
        vendor.read_text().strip() == INTEL and ARC_IDS.fullmatch(vendor.with_name("device").read_text().strip())
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )


def build_for(nvidia_report: str, has_arc: bool) -> str:
    """`nvidia_report` is nvidia-smi's "driver version, compute capability" for each card."""
    if match := re.search(r"(\d+)\.[\d.]+,\s*(\d+\.\d+)?", nvidia_report):
        is_recent = int(match[1]) >= 580 and float(match[2] or 0) >= 7.5
        return "cu130" if is_recent or float(match[2] or 0) >= 10 else "cu126"  # cu126 has no RTX 50 kernels.
    return "xpu" if has_arc else "cpu"


def _nvidia_report() -> str:
    return _output_of(["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"])


def suitable_build() -> str:
    """The tag of one of PyTorch's indexes."""
    report = _nvidia_report()
    return build_for(report, not report and _has_arc())


def triton_for_windows(torch_version: str) -> str | None:
    """The requirement that matches a CUDA build of torch, which on Windows comes without Triton."""
    match = re.fullmatch(r"(\d+\.\d+)\..*\+cu\d+", torch_version)
    return f"triton-windows=={TRITON_BY_TORCH[match[1]]}.*" if match and match[1] in TRITON_BY_TORCH else None


def has_card_for_triton() -> bool:
    """Turing or later."""
    return any(float(capability) >= 7.5 for capability in re.findall(r",\s*(\d+\.\d+)", _nvidia_report()))


def _is_reachable(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=10):
            return True
    except OSError:
        return False


def install_commands(say: Callable[[str], None]) -> list[list[str]]:
    """Arguments for `pip install`, to try in turn."""
    build = suitable_build()
    index = f"{PYTORCH_INDEX}/{build}"
    if _is_reachable(f"{index}/torch/"):
        say(f"Installing torch's {build} build.")
        return [[TORCH, "--index-url", index], [TORCH]]
    say(f"PyTorch's index is out of reach, so torch comes from pip's own, which may lack the {build} build.")
    return [[TORCH]]


def mismatch_notice(installed_build: str) -> str | None:
    """The command that mends a torch which cannot use the card."""
    build = suitable_build()
    # A build with no tag is CUDA's on Linux and the CPU's elsewhere.
    installed = installed_build or ("cu" if sys.platform == "linux" else "cpu")
    if build == "cpu" or installed[:2] == build[:2]:
        return None
    return (
        "This torch cannot use your GPU. To install one that can, run: "
        f'"{sys.executable}" -m pip install --force-reinstall {TORCH} --index-url {PYTORCH_INDEX}/{build}'
    )
