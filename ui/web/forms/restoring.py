"""From a request back to a form that asks for the same."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from backends.adapters import adapter_for
from backends.adapters.request import given
from backends.errors import BadInput
from backends.jobs.planning import overlaid, prepare
from backends.jobs.queue.search import tab_of
from backends.jobs.queue.studio import Studio
from ui.web.forms.form import Form
from ui.web.forms.offers import Descriptions, form_fields, offer_for
from ui.web.forms.state import Draft, Json, Settings

OF_ONE_JOB = ("name", "sweep", "stage", "frame")
"""They say how a job was queued, and not what it makes."""
FOLLOWS_THE_RECIPE = ("sampling", "more", "output")
MAX_ROUNDS = 3


def draft_of(request: Json, tab: str | None = None) -> Draft:
    """Every field that is not at its default stands in the form."""
    model = str(request.get("model"))
    adapter = adapter_for(model)
    tab = next(each for each in (tab, tab_of(request), adapter.tab) if each and offer_for(each, model))
    offer = given(offer_for(tab, model))
    fields = _stated(form_fields(tab, model), request | dict(offer.as_asked(request)), offer.start)
    is_still = fields.get("frames") == 1
    left_out = (*OF_ONE_JOB, "frames") if is_still else OF_ONE_JOB
    fields = {name: value for name, value in fields.items() if name not in left_out}
    return Draft.model_validate({"tab": tab, "model": model, "fields": fields, "is_still": is_still})


def restored(studio: Studio, request: Json, settings: Settings) -> Draft:
    """`request` has its defaults filled in. What the recipe would give anyway is left in grey, to follow a change."""
    whole = draft_of(request)
    descriptions = form_fields(whole.tab, whole.model)
    follows_its_source = any(each.name == "resolution" for each in descriptions)
    groups = (*FOLLOWS_THE_RECIPE, "size") if follows_its_source else FOLLOWS_THE_RECIPE
    grey = {each.name for each in descriptions if each.group in groups} - {"recipe", "guardrail"}
    fields = {name: value for name, value in whole.fields.items() if name not in grey}
    compared = [each.name for each in descriptions if each.name in request and each.name not in OF_ONE_JOB]
    with suppress(BadInput):  # Such as for a file that is gone, which the verdict will name.
        for _ in range(MAX_ROUNDS):
            draft = whole.model_copy(update={"fields": fields})
            asked = studio.parse(Form(studio, draft, settings).request())
            filled = prepare(asked, settings.options(studio), studio.home).request.model_dump(mode="json")
            differing = {
                name: _unlike(request[name], filled[name]) for name in compared if filled[name] != request[name]
            }
            mended = overlaid(fields, differing)
            if mended == fields:
                return draft
            fields = mended
    return whole


def _unlike(wanted: Any, filled: Any) -> Any:
    if isinstance(wanted, dict) and isinstance(filled, dict):
        return {name: _unlike(value, filled.get(name)) for name, value in wanted.items() if value != filled.get(name)}
    return wanted


def _stated(descriptions: Descriptions, values: Json, start: Mapping[str, Any]) -> Json:
    """Those that differ from what an empty form sends. Null stays where it switches off a part that would be on."""
    stated: Json = {}
    for each in descriptions:
        value = values.get(each.name)
        usual = start.get(each.name, each.default)
        may_be_preset = each.widget == "choice" and each.name in ("recipe", "resolution")
        if value in (None, [], ()) or (value == usual and not may_be_preset):
            continue
        if each.children and isinstance(value, list):
            value = [_stated(each.children, item, {}) for item in value]
        elif each.children and isinstance(value, dict):
            parts = (name for name, part in (usual or {}).items() if isinstance(part, dict))
            value = _stated(each.children, value, {}) | {name: None for name in parts if value.get(name) is None}
        stated[each.name] = value
    return stated
