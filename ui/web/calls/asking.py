"""A form, its verdict, what other settings would do to it, and the button."""

import base64
import io
import secrets
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from PIL import Image

from backends.adapters.paths import restricted_to
from backends.adapters.request import MAX_SEED
from backends.adapters.video.controls.task import instant_previews
from backends.engine.planning.options import OFFLOAD_MODES, QUANTIZATIONS
from backends.errors import BadInput
from backends.jobs.batch.items import folder_items, summarized
from backends.jobs.planning import PlannedJob
from backends.jobs.queue.job import Memo
from backends.jobs.queue.showing import THUMBNAIL_SIDE
from backends.jobs.queue.studio import Studio
from backends.units import GIB
from ui.web.forms.form import Form
from ui.web.forms.layout import layout
from ui.web.forms.state import Draft, Json, Settings
from ui.web.forms.values import split_list, with_value
from ui.web.forms.verdict import GUARDRAIL, predicted_fields, verdict_of
from ui.web.forms.words import Words
from ui.wording import plan_time

MAX_COMPARED = 4
SEED_BITS = 32


def form(studio: Studio, draft: Draft, settings: Settings) -> Json:
    """The controls to draw. It makes no plan, so it is quick."""
    return layout(Form(studio, draft, settings))


def verdict(studio: Studio, draft: Draft, settings: Settings) -> Json:
    """Whether the form's job will run."""
    return asdict(verdict_of(Form(studio, draft, settings)))


def fix(studio: Studio, draft: Draft, settings: Settings) -> Json | None:
    """The nearest job that fits, as a cure. It takes many plans, so it follows the verdict."""
    fields = predicted_fields(Form(studio, draft, settings))
    found = fields and studio.nearest_fit(fields, settings.options(studio))
    return {"label": found.label, "fields": found.fields, "settings": found.memory} if found else None


def effects(studio: Studio, draft: Draft, settings: Settings, name: str) -> Json:
    """For each choice of one of the panel's settings, the job's memory and time with it."""
    filled = Form(studio, draft, settings)
    fields = predicted_fields(filled)
    if fields is None:
        return {}
    choices = {"speed": tuple(filled.speeds), "offload": OFFLOAD_MODES, "quantization": QUANTIZATIONS}
    jobs = {}
    for choice in choices.get(name, ()):
        other = settings.model_copy(update={name: choice})
        with suppress(BadInput):
            asked = fields | {"speed": choice} if name == "speed" else fields
            jobs[choice] = studio.alternative(asked, other.options(studio))
    if name == "speed" and filled.speed in jobs:
        jobs = {speed: _at_the_pace_of(jobs[filled.speed], job) for speed, job in jobs.items()}
    return {
        choice: {"fits": job.plan.fits, "gib": job.plan.vram_bytes / GIB, "time": plan_time(job.plan)}
        | {"seconds": None if job.plan.seconds_range else job.plan.seconds, "downloadBytes": job.download_bytes}
        for choice, job in jobs.items()
    }


def _at_the_pace_of(known: PlannedJob, job: PlannedJob) -> PlannedJob:
    """Past jobs correct each speed apart, so one that has never run would seem far from one that has."""
    if known.counted_seconds.keys() != job.counted_seconds.keys():  # One of them has its shots made already.
        return job
    pace = known.plan.seconds / (sum(known.counted_seconds.values()) or 1)
    phases = tuple(
        replace(phase, seconds=pace * job.counted_seconds[phase.name], hoped_saving=pace * phase.hoped_saving)
        for phase in job.plan.phases
    )
    return replace(job, plan=replace(job.plan, phases=phases))


def submit(studio: Studio, draft: Draft, settings: Settings, changes: Json | None = None) -> Json:
    """Queues one job for each take, with seeds that count up. `changes` hold for this press alone."""
    filled, request = _ready(studio, draft, settings, changes)
    takes = draft.takes if filled.takes_seed and changes is None else 1
    if takes == 1:
        return _queued(filled, request, studio.submit([request], settings.options(studio)))
    requests = [request | {"seed": (request["seed"] + take) % (MAX_SEED + 1)} for take in range(takes)]
    memos = _group([f"Take {take + 1}" for take in range(takes)])
    return _queued(filled, request, studio.submit(requests, settings.options(studio), memos))


def compare(studio: Studio, draft: Draft, settings: Settings, path: str, typed: str) -> Json:
    """Queues one job for each value of a field, alike in all else, the seed included."""
    values = split_list(typed)
    if not 2 <= len(values) <= MAX_COMPARED:
        raise BadInput(f"Give 2 to {MAX_COMPARED} values to compare, such as: 1, 3, 5")
    filled, request = _ready(studio, draft, settings)
    seeded = draft.fields | {"seed": request.get("seed")}
    drafts = (draft.model_copy(update={"fields": with_value(seeded, path.split("."), value)}) for value in values)
    requests = [Form(studio, each, settings).request() for each in drafts]
    label = Words(filled.model, studio.home.root).label(path)
    memos = _group([f"{label} {value}" for value in values])
    return _queued(filled, request, studio.submit(requests, settings.options(studio), memos))


def submit_folder(studio: Studio, draft: Draft, settings: Settings, folder: str) -> Json:
    """Queues the form's job for each clip in a folder. A text file of a clip's name holds that clip's prompt."""
    if not folder.strip():
        raise BadInput("Give the folder's path.")
    filled = Form(studio, draft.model_copy(update={"fields": draft.fields | {"video": folder}}), settings)
    template = {name: value for name, value in filled.request().items() if name != "video"}
    if filled.takes_seed:
        template.setdefault("seed", new_seed())
    with restricted_to(studio.allowlist()):
        items = folder_items(studio.locate(folder), template, Path.cwd())
    if still := next((item for item in items if not item.problem and not item.request.get("video")), None):
        raise BadInput(f"{still.origin} is a picture. Give a folder that holds only clips, or folders of frames.")
    if refused := next((item for item in items if item.problem), None):
        raise BadInput(f"{refused.origin}: {refused.problem}")
    requests = [item.request for item in items]
    first = {name: requests[0].get(name) or "" for name in ("video", "prompt")}
    _, request = _ready(studio, draft, settings, first)
    jobs = studio.submit_folder(requests, settings.options(studio), _group([item.name for item in items]))
    return _queued(filled, request, jobs) | {"notices": summarized(each for item in items for each in item.notices)}


def preview_controls(studio: Studio, draft: Draft, settings: Settings, frame: str) -> Json:
    """What needs no network is drawn at once. If an estimator is needed too, the worker makes the whole set."""
    fields = predicted_fields(Form(studio, draft, settings))
    if fields is None:
        raise BadInput("Add the source first.")
    request = fields | {"stage": "controls", "frame": frame.strip() or 0, "format": "png"}
    request.pop("finish", None)
    options = settings.options(studio)
    pictures, is_complete = instant_previews(studio.plan(request, options).task)
    words = Words(fields["model"], studio.home.root)
    return {
        "pictures": [
            {"label": words.output(name), "address": _as_address(Image.fromarray(pixels))}
            for name, pixels in pictures.items()
        ],
        "jobs": [] if is_complete else studio.submit([request], options),
    }


def new_seed() -> int:
    """Short enough to read out."""
    return secrets.randbits(SEED_BITS)


def answer_guardrail(studio: Studio, is_on: bool) -> None:
    """Holds for every form from now on."""
    studio.preferences.set(GUARDRAIL, is_on)


def _ready(studio: Studio, draft: Draft, settings: Settings, changes: Json | None = None) -> tuple[Form, Json]:
    """The form and its request, with a seed. Refuses whatever the verdict would."""
    filled = Form(studio, draft.model_copy(update={"fields": draft.fields | (changes or {})}), settings)
    said = verdict_of(filled)
    if said.tone not in ("good", "paused"):
        raise BadInput(said.text if said.at and said.text else f"{said.headline.rstrip('?')}.", field=said.at)
    request = filled.request()
    if filled.takes_seed:
        request.setdefault("seed", new_seed())
    return filled, request


def _queued(filled: Form, request: Json, jobs: list[int]) -> Json:
    ahead = len(filled.studio.queue.unfinished()) - len(jobs)
    return {"jobs": jobs, "seed": request.get("seed"), "ahead": max(0, ahead)}


def _group(labels: list[str]) -> list[Memo]:
    group = secrets.token_hex(8)
    return [Memo(group=group, group_size=len(labels), label=label) for label in labels]


def _as_address(picture: Image.Image) -> str:
    picture.thumbnail((2 * THUMBNAIL_SIDE, 2 * THUMBNAIL_SIDE))
    png = io.BytesIO()
    picture.save(png, "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


CALLS = (form, verdict, fix, effects, submit, compare, submit_folder, preview_controls, answer_guardrail)
