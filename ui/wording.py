"""Plans and progress in words, for the terminal and the page alike."""

from backends.engine.progress import Progress
from backends.jobs.planning import PlannedJob
from backends.store.catalogue import Entry
from backends.units import GIB, duration

PHASES = {
    "start": "Starting",
    "trial": "Trying this card's 8-bit kernels, once",
    "download": "Downloading",
    "quantize": "Quantizing",
    "text": "Reading the prompt",
    "encode": "Encoding pictures",
    "denoise": "Denoising",
    "denoise_high": "Denoising, high noise",
    "denoise_low": "Denoising, low noise",
    "score": "Writing the score",
    "tokens": "Writing the song",
    "condition": "Reading the song",
    "solve": "Rendering",
    "controls": "Making the controls",
    "depth": "Estimating depth",
    "detect": "Finding objects",
    "track": "Following objects",
    "style": "Reading the style image",
    "finish": "Saving",
    "sound": "Decoding the sound",
    "decode": "Decoding",
    "check_text": "Checking the prompt",
    "check_frames": "Checking the frames",
}


def progress_text(progress: Progress) -> str:
    left = "" if progress.seconds_left is None else f"about {duration(progress.seconds_left)} left"
    return " - ".join(filter(None, (PHASES.get(progress.phase, progress.phase), progress.detail, left)))


def on_disk_text(entry: Entry) -> str:
    if not entry.downloads:
        return "comes with Shoehorn"
    if not entry.missing:
        return "on disk"
    return "not on disk" if entry.missing_bytes == entry.total_bytes else f"{entry.missing_bytes / 1e9:.1f} GB missing"


def plan_headline(job: PlannedJob) -> str:
    plan = job.plan
    return job.problem or (
        f"Fits: {plan.vram_bytes / GIB:.1f} of {plan.budget_bytes / GIB:.1f} GiB, {plan.ram_bytes / GIB:.1f} GiB of "
        f"RAM, roughly {duration(plan.seconds)} (offload {plan.offload}, quantization {plan.quantization})."
    )


def plan_notes(job: PlannedJob) -> list[str]:
    notes = list(job.notices)
    if job.task.downloads:
        notes.append(
            f"Downloads {f'{job.download_bytes / 1e9:.1f} GB' if job.download_bytes else 'the weights'} first."
        )
    if job.plan.lossy:
        notes.append(f"Lossy: {'; '.join(job.plan.lossy)}.")
    return notes


def plan_text(job: PlannedJob) -> str:
    lines = [f"{job.plan.device}: {plan_headline(job)}", "", f"{'phase':<24}{'VRAM':>6}{'RAM':>7}{'time':>9}  blocks"]
    for phase in job.plan.phases:
        place = phase.placement
        counts = {"on the card": place.resident, "in RAM": place.in_ram, "from disk": place.streamed - place.in_ram}
        blocks = ", ".join(f"{count} {where}" for where, count in counts.items() if count)
        figures = f"{phase.vram_bytes / GIB:>6.1f}{phase.ram_bytes / GIB:>7.1f}{duration(phase.seconds):>9}"
        lines.append(f"{PHASES.get(phase.name, phase.name):<24}{figures}  {blocks}".rstrip())
    return "\n".join([*lines, "", *plan_notes(job)]).rstrip()
