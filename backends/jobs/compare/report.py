"""A comparison's facts as JSON and as Markdown. They are meant to be shared, so they name no path and no user."""

import importlib.metadata
import json
import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from backends.engine.devices.ram import total_and_available_bytes
from backends.engine.devices.survey import driver_version, read_gpu
from backends.store.versions import own_version
from backends.units import duration, gib

FORMAT_VERSION = 1
PACKAGES = ("torch", "diffusers", "transformers", "triton", "triton-windows", "sageattention")
LABELS = ("name", "sweep")
"""Fields that change no result, and are often made from a file's name."""
LOCAL = "(local)"
READING = (
    "In float32 with nothing lossy, the error should be under 0.0001. In 16 bits each side rounds in its own way and "
    "every step builds on the last, so details drift apart, and more with anything lossy. Above 40 dB the frames look "
    "the same; under 20 dB, watch both: another scene or noise on one side is a fault worth reporting."
)


def gather(
    ours: dict[str, Any], is_resumed: bool, reference_runs: Sequence[dict[str, Any]], difference: dict[str, Any] | None
) -> dict[str, Any]:
    """`ours` is a job's result."""
    return {
        "version": FORMAT_VERSION,
        "machine": {
            "card": ours["plan"]["device"],
            "card_gib": ours["card_gib"],
            "driver": driver_version() if ours["card_gib"] and read_gpu() else None,
            "ram_gib": gib(total_and_available_bytes()[0]),
            "system": platform.platform(terse=True),
            "versions": _versions(),
        },
        "request": _shareable({name: value for name, value in ours["request"].items() if name not in LABELS}),
        "shoehorn": {name: ours[name] for name in ("plan", "lossy", "peak_vram_gib", "peak_ram_gib")}
        | {"seconds": round(sum(ours["seconds"].values()), 3), "phase_seconds": ours["seconds"], "resumed": is_resumed},
        "stock": reference_runs[-1] | {"did_not_fit": [run["mode"] for run in reference_runs[:-1]]},
        "difference": difference,
    }


def _versions() -> dict[str, str]:
    versions = {"shoehorn": own_version(), "python": platform.python_version()}
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _shareable(value: Any) -> Any:
    """Without paths, which a checked request holds in full, and without the fields that are empty."""
    if isinstance(value, dict):
        fields = {name: _shareable(each) for name, each in value.items()}
        return {name: each for name, each in fields.items() if each not in (None, {}, [])}
    if isinstance(value, list):
        return list(map(_shareable, value))
    return LOCAL if isinstance(value, str) and Path(value).is_absolute() else value


def markdown(facts: dict[str, Any]) -> str:
    """The report for people, ready to paste into an issue."""
    machine = facts["machine"]
    ours = facts["shoehorn"]
    reference = facts["stock"]
    plan = ours["plan"]
    sides = (ours, reference)
    budget = f", within {plan['budget_gib']:.1f} GiB" if machine["card_gib"] else ""
    resumed = ", after going on from an interrupted run" if ours["resumed"] else ""
    card = [machine["card"], machine["card_gib"] and f"{machine['card_gib']:.1f} GiB"]
    card += [machine["driver"] and f"driver {machine['driver']}"]
    rows = {
        "Mode": (f"offload {plan['offload']}, quantization {plan['quantization']}", reference["mode"] or "-"),
        "Lossy": ("; ".join(ours["lossy"]) or "nothing", "tiled VAE" if reference["tiled_vae"] else "-"),
        "Time, with loading": [duration(side["seconds"]) if side["seconds"] is not None else "-" for side in sides],
        "Peak VRAM": [_size(side["peak_vram_gib"]) for side in sides],
        "Peak RAM": [_size(side["peak_ram_gib"]) for side in sides],
    }
    phases = ", ".join(f"{name} {duration(seconds)}" for name, seconds in ours["phase_seconds"].items())
    lines = [
        f"## Shoehorn beside stock diffusers: {facts['request']['model']}",
        "",
        f"- Card: {', '.join(filter(None, card))}",
        f"- System: {machine['system']}, {machine['ram_gib']:.0f} GiB of RAM",
        f"- Versions: {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}",
        f"- Both sides: {plan['dtype']}{budget}",
        f"- Shoehorn's plan: {plan['peak_vram_gib']:.1f} GiB and {duration(plan['seconds'])}, with {plan['kernels']} "
        f"kernels. It took: {phases}{resumed}",
        *(f"- Stock did not fit with {mode}" for mode in reference["did_not_fit"]),
        "",
        "| | Shoehorn | Stock diffusers |",
        "|---|---|---|",
        *(f"| {name} | {' | '.join(cells)} |" for name, cells in rows.items()),
        "",
        _verdict(facts["difference"], reference["problem"]),
        "",
        "    " + json.dumps(facts["request"], ensure_ascii=False),  # Indented, since a prompt could close a fence.
    ]
    return "\n".join(lines)


def _size(gibibytes: float | None) -> str:
    return f"{gibibytes:.1f} GiB" if gibibytes else "-"


def _verdict(difference: dict[str, Any] | None, problem: str | None) -> str:
    if difference is None:
        return f"**Stock diffusers gave no result.** {problem}"
    error = difference["latent_error"]
    psnr = difference["psnr_db"]
    latents = "not a number, as one side overflowed" if error is None else f"{error:.2g}"
    frames = "infinite, as they are identical" if psnr is None else f"{psnr} dB"
    return f"**Relative error of the final latents: {latents}. PSNR of the frames: {frames}.**\n\n{READING}"
