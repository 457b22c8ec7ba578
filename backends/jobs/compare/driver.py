"""Checks the request, runs one side after the other, and writes the report."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from backends.adapters.reference import reference_for, refuse_any
from backends.engine.progress import Listener
from backends.files import make_folder, rename, replacing
from backends.jobs.compare import report, sides
from backends.jobs.compare.difference import latent_error, psnr
from backends.jobs.compare.isolation import ProcessLost, in_own_process
from backends.jobs.compare.sides import Job, ReferenceRun
from backends.jobs.output_folder import OutputFolder, holding
from backends.jobs.publishing import claims_in, publish, publish_record
from backends.jobs.results import read_record
from backends.jobs.resume import request_key, unfinished_request
from backends.media.footage import Footage, open_footage
from backends.media.video import CODECS, Sound, check_format, write_frames
from backends.units import MIB

OURS = "shoehorn"
REFERENCE = "stock"
REPORT_FILE = "report.json"
REPORT_KEYS = {"version", "machine", "request", OURS, REFERENCE}
OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""Our side has fetched every file. Online, importing bitsandbytes may download a kernel and run it."""
LEAST_FREE_BYTES = 256 * MIB


def compare(job: Job, out: Path, listener: Listener, say: Callable[[str], None]) -> dict[str, Any]:
    """Leaves each side's media in a folder of `out`, beside the report, which it returns."""
    reference = reference_for(job.request)
    asked = dict(job.request)
    recipe = asked["recipe"]
    refuse_any([(recipe not in ("official", "diffusers"), f'It has no recipe "{recipe}". Leave out "recipe".')])
    read_record(out / REPORT_FILE, report.FORMAT_VERSION, REPORT_KEYS)
    check_format(asked["format"])
    job = _with(job, recipe="diffusers", format="png")  # A codec's loss would hide the difference.
    reference.check(job.task())

    with holding(out) as folder:
        say("Running Shoehorn." if recipe == "diffusers" else "Running Shoehorn, with the recipe diffusers.")
        facts = _run_both(job, folder, asked["format"], listener, say)
        with replacing(folder.staging / "report.md") as path:
            path.write_text(report.markdown(facts) + "\n", "utf-8", "backslashreplace")
        earlier = read_record(out / REPORT_FILE, report.FORMAT_VERSION, REPORT_KEYS)
        published = publish(folder, claims_in(earlier or {}), job.request.inputs())
        for notice in published.notices:
            say(f"warning: {notice}")
        facts["sha256"] = published.hashes
        publish_record(folder, REPORT_FILE, facts)
        folder.clear_private()
    return facts


def _run_both(
    job: Job, folder: OutputFolder, video_format: str, listener: Listener, say: Callable[[str], None]
) -> dict[str, Any]:
    """Leaves each side's media in the staging folder, and returns the report's facts."""
    out = folder.empty_staging()
    unfinished = folder.private / OURS  # It outlasts an interruption, which the staging folder does not.
    if unfinished_request(folder.path / OURS) == request_key(job.request) and not unfinished.exists():
        make_folder(unfinished)
        rename(OutputFolder(folder.path / OURS).hidden, OutputFolder(unfinished).hidden)  # Version 0.1 kept it there.
    is_resumed = unfinished_request(unfinished) == request_key(job.request)
    ours = in_own_process(partial(sides.run_ours, job, unfinished, listener), {})
    rename(unfinished, out / OURS)
    for warning in ours["warnings"]:
        say(f"warning: {warning}")
    job = _with(job, seed=ours["request"]["seed"])
    runs = _reference_runs(job, out / REFERENCE, ours["plan"], say)

    made = {OURS: ours["outputs"][0], REFERENCE: runs[-1].output}
    footage = {side: open_footage(out / side / name, "outputs") for side, name in made.items() if name}
    for side, frames in footage.items():
        _write_video(frames, out / side, video_format, ours["request"]["fps"])
    difference = None
    if REFERENCE in footage:
        error = latent_error(*(out / side / sides.LATENTS_FILE for side in (OURS, REFERENCE)))
        difference = {"latent_error": error, "psnr_db": psnr(footage[OURS], footage[REFERENCE])}
    return report.gather(ours, is_resumed, [asdict(run) for run in runs], difference)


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
