"""New jobs and filled forms that come of an earlier result."""

from dataclasses import replace

from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs.queue.history import kind_of, request_in
from backends.jobs.queue.search import Filter
from backends.jobs.queue.studio import Studio
from ui.web.calls.asking import new_seed
from ui.web.forms.form import Form
from ui.web.forms.layout import MADE
from ui.web.forms.restoring import draft_of, restored
from ui.web.forms.state import Draft, Json, Settings
from ui.web.forms.values import by_path
from ui.web.results import FOLLOW_UPS, card, found, sequel

SEARCHED_JOBS = 500
OFFERED_JOBS = 36


def run_again(studio: Studio, job: int, settings: Settings, with_new_seed: bool) -> Json:
    """As it was asked. One that failed takes today's memory settings, and goes on from what it had saved."""
    known = found(studio, job)
    options = replace(MemoryOptions(**known.options), device=settings.device(studio))
    if known.status != "done":
        options = replace(settings.options(studio), quantization=options.quantization)
    request = known.request | ({"seed": new_seed()} if with_new_seed else {})
    return {"jobs": studio.submit([request], options)}


def settings_of(studio: Studio, job: int, settings: Settings) -> Json:
    """The form and the settings that make this job again."""
    known = found(studio, job)
    changes: Json = {"speed": known.request.get("speed", "exact")}
    changes |= {name: known.options.get(name, "auto") for name in ("offload", "quantization")}
    used = (known.result or {}).get("plan", {}).get("quantization", "none")
    if changes["quantization"] == "auto" and used != "none":
        changes["quantization"] = used  # With more memory free, auto would choose otherwise.
    request = known.full_request
    draft = restored(studio, request, settings.model_copy(update=changes)) if known.result else draft_of(request)
    for index, shot in enumerate(draft.fields.get("shots") or ()):
        shot[MADE] = [known.id, index]
    return {"draft": draft.model_dump(), "settings": changes}


def settings_in(studio: Studio, path: str, settings: Settings) -> Json:
    """The same, from the tag of a result that was uploaded."""
    request = studio.parse(request_in(studio.locate(path))).model_dump(mode="json")
    changes = {"speed": request["speed"]}
    return {"draft": restored(studio, request, settings.model_copy(update=changes)).model_dump(), "settings": changes}


def follow_up(studio: Studio, job: int, index: int, drafts: dict[str, Draft], settings: Settings) -> Json:
    """A whole new form, or only `fields`, by their paths, to lay over the present one."""
    if not 0 <= index < len(FOLLOW_UPS):
        raise BadInput("Shoehorn has been updated. Reload the page.")
    chosen = FOLLOW_UPS[index]
    present = Form(studio, drafts[chosen.tab], settings)
    fields = sequel(studio, found(studio, job), chosen, present.preset_fields | {"model": present.model})
    if fields is None:
        raise BadInput("This result's file has been moved or deleted.")
    if "model" not in fields:
        return {"tab": chosen.tab, "fields": by_path(fields)}
    return {"draft": draft_of(fields, chosen.tab).model_dump(), "settings": {}}


def results(studio: Studio, kind: str) -> list[Json]:
    """The newest results of a kind, with their paths, to use as a source."""
    done = studio.queue.ended(Filter(tab="music" if kind == "sound" else "", status="done"), SEARCHED_JOBS)
    jobs = [job for job in done if kind_of(job) == kind][:OFFERED_JOBS]
    return [card(studio, job) | {"path": studio.history.outputs(job)[0]} for job in jobs]


CALLS = (run_again, settings_of, settings_in, follow_up, results)
