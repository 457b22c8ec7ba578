"""What stands by the button: whether the job will run, how long it takes, and the cure if it will not."""

import os
from dataclasses import dataclass, field
from typing import Literal

from huggingface_hub import constants
from PIL import Image

from backends.adapters.description import Description
from backends.adapters.video.clip import as_shots
from backends.adapters.video.request import MAX_SHOTS
from backends.engine.devices.survey import read_gpu
from backends.engine.planning.plan import Plan
from backends.errors import BadInput, JobFailed
from backends.files import replacing
from backends.jobs import guardrail_setup
from backends.jobs.planning import PlannedJob
from backends.jobs.queue.studio import Prediction, media_of
from backends.store import hub, hub_cache
from backends.units import GIB, size_text
from ui.web.forms.form import TEXT_WIDGETS, Form
from ui.web.forms.state import Json
from ui.web.forms.values import by_path
from ui.web.forms.words import Words
from ui.wording import media_text, phase_text, plan_time, time_text

GUARDRAIL = "guardrail"
ABOUT_GUARDRAIL = "It checks the prompt and the frames, pixelates faces, and hides the preview. You are asked once."
USUAL_CARRIED_FRAMES = 5
CROWDED_BYTES = 2 * GIB
"""More than a desktop and its browser usually hold."""


@dataclass
class Verdict:
    """Only "good" and "paused" let the job be queued."""

    tone: Literal["good", "paused", "waiting", "bad"]
    headline: str
    text: str = ""
    at: str | None = None
    """The path of the control that it is about."""
    cures: list[Json] = field(default_factory=list)
    """Buttons. Each has a label, and changes to `fields`, `draft` or `settings`, a `call` or a tab to `open`."""
    time: str = ""
    facts: list[str] = field(default_factory=list)
    elsewhere: str = ""
    """This machine's time, where the facts are for the preset's card."""
    plan: Json | None = None
    filled: Json | None = None
    """The request with its defaults, for the values in grey."""
    needs_fix: bool = False
    download_bytes: int = 0


def verdict_of(form: Form) -> Verdict:
    """A form that still lacks its prompt or its picture gets a prediction too."""
    studio = form.studio
    words = Words(form.model, studio.home.root)
    lacking = form.lacking()
    try:
        fields = predicted_fields(form)
        if fields is None:
            return _asking_for(form, next(each for each in lacking if each.widget not in TEXT_WIDGETS))
        prediction = studio.predict(fields, form.settings.options(studio))
    except BadInput as error:
        at = _naming_the_file(form, str(error), error.field) or words.field_of(error)
        return Verdict("bad", "Cannot run yet", words.of(error), at, _shots_instead(form, form.values))
    except (JobFailed, OSError) as error:
        return Verdict("bad", "Cannot run yet", words.of(error))

    job = prediction.shown
    verdict = _obstacle(form, prediction, words) or (_asking_for(form, lacking[0]) if lacking else _clear(form))
    verdict.filled = job.task.request.model_dump(mode="json")
    verdict.time = f"about {plan_time(job.plan)}" if job.plan.fits else ""
    verdict.facts = _facts(job, verdict.filled)
    if form.takes_seed and form.draft.takes > 1 and verdict.time:
        verdict.time += " each"
    verdict.download_bytes = job.download_bytes
    verdict.plan = _plan(job, words)
    verdict.cures += _shots_instead(form, verdict.filled)
    if prediction.on_card and job.plan.fits:
        here = prediction.here.plan
        verdict.time += f" on {'an' if job.plan.device[0] in '8A' else 'a'} {job.plan.device} card"
        outcome = f"about {plan_time(here)}" if here.fits else "too little free RAM"
        verdict.elsewhere = f"On this machine's CPU: {outcome}."
    return verdict


def predicted_fields(form: Form) -> Json | None:
    """With stand-ins for what is lacking. None for a lacking clip, whose length would decide the answer."""
    fields = form.request()
    for each in form.lacking():
        if each.widget in TEXT_WIDGETS:
            fields[each.name] = "…"
        elif each.widget == "picture":
            path = form.studio.home.inputs / "stand-in.png"
            if not path.exists():
                with replacing(path) as partial:
                    Image.new("RGB", (1280, 720)).save(partial, "PNG")
            fields[each.name] = str(path)
        else:
            return None
    return fields


def _naming_the_file(form: Form, message: str, within: str | None) -> str | None:
    """The control that holds the file which a message is about, among the parts of a field if one is named."""
    prefix = f"{within}." if within else ""
    typed = by_path(form.typed).items()
    paths = ((path, value) for path, value in typed if isinstance(value, str) and os.path.isabs(value))
    return next((path for path, value in paths if value in message and path.startswith(prefix)), None)


def _asking_for(form: Form, lacking: Description) -> Verdict:
    if lacking.children:
        return Verdict("waiting", "Choose what to do", at=lacking.name)
    if lacking.widget in TEXT_WIDGETS and form.typed.get("shots"):
        return Verdict("waiting", f"Write each shot's {lacking.shown.label.lower()}", at=lacking.name)
    verb = "Write" if lacking.widget in TEXT_WIDGETS else "Add"
    return Verdict("waiting", f"{verb} the {lacking.shown.label.lower()}", at=lacking.name)


def _obstacle(form: Form, prediction: Prediction, words: Words) -> Verdict | None:
    for job in (prediction.shown, prediction.here):
        if not job.plan.fits:
            headline = "Does not fit" if job is prediction.shown else "Does not fit this machine"
            return Verdict("bad", headline, _shortfall(form, job.plan), needs_fix=True)
    job = prediction.here
    if job.download_bytes > (free := hub_cache.free_bytes()):
        text = f"It downloads {size_text(job.download_bytes)}, and the disk has {size_text(free)} free."
        return Verdict("bad", "The disk is too full", text, cures=[{"label": "Manage models", "open": "models"}])
    if constants.HF_HUB_OFFLINE and not all(getattr(each, "is_optional", False) for each in job.task.downloads):
        text = "Shoehorn was started offline, so it cannot download them."
        return Verdict("bad", "Its weights are not on disk", text, cures=[{"label": "Add a folder", "open": "models"}])
    if form.field(GUARDRAIL) and form.values.get(GUARDRAIL) is None:
        answers = {"Use it": True, "Go without": False}
        cures = [{"label": label, "call": "answer_guardrail", "with": {"is_on": on}} for label, on in answers.items()]
        return Verdict("waiting", "Use NVIDIA's guardrail?", ABOUT_GUARDRAIL, cures=cures)
    if any(phase.name.endswith("check_text") for phase in job.plan.phases) and (unready := _guardrail(form)):
        return unready
    try:
        job.require_runnable()
    except BadInput as error:
        return Verdict("bad", "Cannot run yet", words.of(error), words.field_of(error))
    return None


def _shortfall(form: Form, plan: Plan) -> str:
    if plan.vram_bytes <= plan.budget_bytes:
        return f"It needs {plan.ram_bytes / GIB:.1f} GiB of RAM, and {plan.ram_budget_bytes / GIB:.1f} is free."
    text = f"It needs {plan.vram_bytes / GIB:.1f} GiB, and has {plan.budget_bytes / GIB:.1f}."
    return f"{text} {_crowding(form)}".strip()


def _crowding(form: Form) -> str:
    device = form.settings.device(form.studio)
    reading = read_gpu(device)
    worker = form.studio.worker_on(device)
    others = reading.used_bytes - (worker.reserved_bytes if worker else 0) if reading else 0
    return f"Other programs hold {others / GIB:.1f} GiB of the card." if others > CROWDED_BYTES else ""


def _guardrail(form: Form) -> Verdict | None:
    state = guardrail_setup.state()
    cures: list[Json] = [{"label": "Go without", "fields": {GUARDRAIL: False}}] if form.field(GUARDRAIL) else []
    fetch = form.studio.library.downloads.of(GUARDRAIL)
    if fetch and not fetch.ended.is_set():
        return Verdict("waiting", "Installing the guardrail", cures=cures)
    is_refused = fetch is not None and isinstance(fetch.error, hub.Gated)
    if state.is_installed and state.missing_bytes and (is_refused or not state.has_token):
        text = "NVIDIA asks you to accept its terms, and to give a Hugging Face token."
        return Verdict("bad", "The guardrail is locked", text, cures=[{"label": "Unlock it", "open": "models"}, *cures])
    if state.is_installed:
        return None
    text = str(fetch.error) if fetch and fetch.error else "It is installed once, in a few minutes."
    if form.studio.is_remote:
        text = "Ask the host to install it."
    else:
        cures.insert(0, {"label": "Install the guardrail", "call": "install_guardrail"})
    return Verdict("bad", "It needs NVIDIA's guardrail", text, cures=cures)


def _clear(form: Form) -> Verdict:
    if form.studio.queue.switch("paused"):
        resume = {"label": "Resume the queue", "call": "pause", "with": {"is_paused": False}}
        return Verdict("paused", "Fits, but the queue is paused", cures=[resume])
    return Verdict("good", "Fits", _crowding(form))


def _shots_instead(form: Form, filled: Json) -> list[Json]:
    shots = form.field("shots")
    frames = filled.get("frames")
    fps = form.recipe_fields.get("fps")
    if not (form.offer.longest_seconds and shots and isinstance(frames, int) and fps) or form.typed.get("shots"):
        return []
    longest = round(form.offer.longest_seconds * fps)
    carried = form.typed.get("motion_frames") or form.recipe_fields.get("motion_frames", USUAL_CARRIED_FRAMES)
    if not isinstance(carried, int) or not 0 < carried < longest < frames <= MAX_SHOTS * longest:
        return []
    fields = as_shots(frames, longest, carried)
    count = len(fields["shots"])
    cure = {"label": f"Make it {count} shots", "fields": fields, "draft": {"seconds": ""}}
    return [cure] if count <= MAX_SHOTS else []


def _facts(job: PlannedJob, filled: Json) -> list[str]:
    plan = job.plan
    facts = [f"{plan.vram_bytes / GIB:.1f} of {plan.budget_bytes / GIB:.1f} GiB"] if plan.fits else []
    facts += media_text(filled | media_of(job))
    if job.download_bytes:
        facts.append(f"{size_text(job.download_bytes)} to download")
    return facts


def _plan(job: PlannedJob, words: Words) -> Json:
    plan = job.plan
    phases = [
        {"label": phase_text(each.name), "gib": each.vram_bytes / GIB, "seconds": each.seconds}
        | {"time": time_text(each.seconds)}
        for each in plan.phases
    ]
    return {
        "gib": plan.vram_bytes / GIB,
        "budgetGib": plan.budget_bytes / GIB,
        "ramGib": plan.ram_bytes / GIB,
        "offload": plan.offload,
        "quantization": plan.quantization,
        "phases": phases,
        "notes": words.notes(job.notices, plan.lossy),
    }
