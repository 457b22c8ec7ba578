"""Plans and progress in words, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

from backends.adapters import ADAPTERS
from backends.adapters.chain import SCOPE_MARK
from backends.engine.planning.plan import Plan
from backends.engine.progress import Progress
from backends.jobs.planning import PlannedJob
from backends.store.catalogue import Entry
from backends.units import GIB, duration, duration_range

PHASES = {
    "start": "Starting",
    "trial": "Tuning for this card, once",
    "download": "Downloading",
    "quantize": "Quantizing",
    "text": "Reading the prompt",
    "encode": "Encoding pictures",
    "denoise": "Denoising",
    "finish": "Saving",
    "sound": "Decoding the sound",
    "decode": "Decoding",
    "check_text": "Checking the prompt",
    "check_frames": "Checking the frames",
    "install": "Installing",
} | {name: label for adapter in ADAPTERS for name, label in adapter.phase_labels.items()}
DAY_SECONDS = 86_400
PHASE_COLUMNS = 24


def phase_text(phase: str) -> str:
    """Such as "Shot 2: Decoding"."""
    scope, _, name = phase.rpartition(SCOPE_MARK)
    label = PHASES.get(name, name.replace("_", " ").capitalize())
    return f"{scope.capitalize()}: {label}" if scope else label


def time_text(seconds: float) -> str:
    """As `duration`, but in days where hours would be hard to picture."""
    return duration(seconds) if seconds < 2 * DAY_SECONDS else f"{seconds / DAY_SECONDS:,.0f} days"


def plan_time(plan: Plan) -> str:
    """A range, where the plan gives one."""
    if plan.seconds_range and plan.seconds < 2 * DAY_SECONDS:
        return duration_range(*plan.seconds_range)
    return time_text(plan.seconds)


def media_text(request: Mapping[str, Any]) -> list[str]:
    """The size and the length that a request states, if it does."""
    facts = [f"{request['width']}×{request['height']}"] if request.get("width") and request.get("height") else []
    if (request.get("frames") or 1) > 1 and request.get("fps"):
        facts.append(f"{request['frames'] / request['fps']:.1f} s at {round(request['fps'], 2):g} fps")
    return facts


def progress_text(progress: Progress) -> str:
    """The phase, its detail and the time left, on one line."""
    left = "" if progress.seconds_left is None else f"about {time_text(progress.seconds_left)} left"
    return " - ".join(filter(None, (phase_text(progress.phase), progress.detail, left)))


def on_disk_text(entry: Entry) -> str:
    """How much of an edition is there."""
    if not entry.downloads:
        return "comes with Shoehorn"
    if not entry.missing:
        return "on disk"
    return "not on disk" if entry.missing_bytes == entry.total_bytes else f"{entry.missing_bytes / 1e9:.1f} GB missing"


def plan_headline(job: PlannedJob) -> str:
    """That it fits, with its figures, or why it does not."""
    plan = job.plan
    return job.problem or (
        f"Fits: {plan.vram_bytes / GIB:.1f} of {plan.budget_bytes / GIB:.1f} GiB, {plan.ram_bytes / GIB:.1f} GiB of "
        f"RAM, roughly {plan_time(plan)} (offload {plan.offload}, quantization {plan.quantization})."
    )


def plan_notes(job: PlannedJob) -> list[str]:
    """Its notices, its download, and what makes it lossy."""
    notes = list(job.notices)
    if job.task.downloads:
        notes.append(
            f"Downloads {f'{job.download_bytes / 1e9:.1f} GB' if job.download_bytes else 'the weights'} first."
        )
    if job.plan.lossy:
        notes.append(f"Lossy: {'; '.join(job.plan.lossy)}.")
    return notes


def plan_text(job: PlannedJob) -> str:
    """The whole plan, with a row for each phase."""
    width = max([PHASE_COLUMNS, *(len(phase_text(phase.name)) for phase in job.plan.phases)])
    heading = f"{'phase':<{width}}{'VRAM':>6}{'RAM':>7}{'time':>9}  blocks"
    lines = [f"{job.plan.device}: {plan_headline(job)}", "", heading]
    for phase in job.plan.phases:
        place = phase.placement
        counts = {"on the card": place.resident, "in RAM": place.in_ram, "from disk": place.streamed - place.in_ram}
        blocks = ", ".join(f"{count} {where}" for where, count in counts.items() if count)
        figures = f"{phase.vram_bytes / GIB:>6.1f}{phase.ram_bytes / GIB:>7.1f}{duration(phase.seconds):>9}"
        lines.append(f"{phase_text(phase.name):<{width}}{figures}  {blocks}".rstrip())
    return "\n".join([*lines, "", *plan_notes(job)]).rstrip()
