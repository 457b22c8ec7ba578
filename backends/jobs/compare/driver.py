"""Checks the request, runs one side after the other, and writes the report."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from backends.adapters.reference import reference_for, refuse_any
from backends.engine.progress import Listener
from backends.files import replacing, write_json
from backends.jobs import resume
from backends.jobs.compare import report, sides
from backends.jobs.compare.difference import latent_error, psnr
from backends.jobs.compare.isolation import ProcessLost, in_own_process
from backends.jobs.compare.sides import Job, ReferenceRun
from backends.media.footage import Footage, open_footage
from backends.media.video import CODECS, Sound, check_format, write_frames
from backends.store.versions import refuse_newer
from backends.units import MIB

OURS, STOCK = "shoehorn", "stock"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""Our side has fetched every file. Online, importing bitsandbytes may download a kernel and run it."""
LEAST_FREE_BYTES = 256 * MIB


def compare(job: Job, out: Path, listener: Listener, say: Callable[[str], None]) -> dict[str, Any]:
    """Leaves each side's media in a folder of `out`, beside the report, which it returns."""
    reference, asked = reference_for(job.request), dict(job.request)
    recipe = asked["recipe"]
    refuse_any([(recipe not in ("official", "diffusers"), f'It has no recipe "{recipe}". Leave out "recipe".')])
    refuse_newer(out / "report.json", report.FORMAT_VERSION, "choose another --out")
    check_format(asked["format"])
    job = _with(job, recipe="diffusers", format="png")  # A codec's loss would hide the difference.
    reference.check(job.task())

    say(f"Running Shoehorn{', with the recipe diffusers' * (recipe != 'diffusers')}.")
    is_resumed = resume.Resume(out / OURS, job.request).has_begun
    ours = in_own_process(partial(sides.run_ours, job, out / OURS, listener), {})
    for warning in ours["warnings"]:
        say(f"warning: {warning}")
    job = _with(job, seed=ours["request"]["seed"])
    runs = _reference_runs(job, out / STOCK, ours["plan"], say)

    made = {OURS: ours["outputs"][0], STOCK: runs[-1].output}
    footage = {side: open_footage(out / side / name, "outputs") for side, name in made.items() if name}
    for side, frames in footage.items():
        _write_video(frames, out / side, asked["format"], ours["request"]["fps"])
    difference = None
    if STOCK in footage:
        error = latent_error(*(out / side / sides.LATENTS_FILE for side in (OURS, STOCK)))
        difference = {"latent_error": error, "psnr_db": psnr(footage[OURS], footage[STOCK])}
    facts = report.gather(ours, is_resumed, [asdict(run) for run in runs], difference)
    write_json(out / "report.json", facts)
    with replacing(out / "report.md") as path:
        path.write_text(report.markdown(facts) + "\n", "utf-8", "backslashreplace")
    return facts


def _with(job: Job, **fields: object) -> Job:
    return replace(job, request=job.request.model_copy(update=fields))


def _reference_runs(job: Job, out: Path, plan: dict[str, Any], say: Callable[[str], None]) -> list[ReferenceRun]:
    """One for each mode that was tried, until the card had room."""
    runs: list[ReferenceRun] = []
    modes: tuple[str, ...] = sides.MODES
    while modes:
        say("Running stock diffusers." if not runs else f"With {runs[-1].mode} it did not fit. Trying the next mode.")
        try:
            run = in_own_process(partial(sides.run_reference, job, out, plan, modes), OFFLINE, LEAST_FREE_BYTES)
        except ProcessLost as lost:
            run = ReferenceRun(problem=str(lost))
        runs.append(run)
        modes = modes[modes.index(run.mode) + 1 :] if run.mode and run.problem == sides.OUT_OF["card"] else ()
    return runs


def _write_video(footage: Footage, folder: Path, video_format: str, fps: float) -> None:
    if video_format in CODECS and not footage.is_still:
        sound = Sound(wav) if (wav := folder / sides.SOUND_FILE).exists() else None
        write_frames(footage.frames(range(len(footage))), folder, video_format, fps, sound)
