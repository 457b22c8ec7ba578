"""What the page opens with, what it remembers, and the presets."""

import time
from contextlib import suppress
from dataclasses import asdict
from functools import cache

from pydantic import ValidationError

from backends.adapters import MODELS
from backends.adapters.offer import Offer
from backends.errors import BadInput
from backends.files import digest
from backends.jobs import demo
from backends.jobs.queue.inputs import MAX_UPLOAD_BYTES
from backends.jobs.queue.studio import Studio
from backends.store.user_presets import NO_PRESET, TABS, Preset
from ui.web.forms.form import Form
from ui.web.forms.layout import choices
from ui.web.forms.offers import all_fields, offers_of
from ui.web.forms.restoring import draft_of
from ui.web.forms.state import MAX_TAKES, Draft, Json, Settings, as_typed

OFFLOADS = {
    "auto": "Auto: the fastest that fits",
    "none": "None: all stays on the card",
    "phase": "Phase: one model at a time",
    "stream": "Stream: in blocks, from RAM",
    "disk": "Disk: in blocks, from disk",
}
QUANTIZATIONS = {
    "auto": "Auto: only where needed",
    "none": "None: fetches 16-bit files",
    "fp8": "FP8: half size, near exact",
    "int8": "Int8: half size, near exact",
    "nf4": "NF4: quarter size, rougher",
}
UPLOAD_GRACE_SECONDS = 3600
"""Another browser tab may hold an upload that it has not yet said anything of."""


def opening(studio: Studio) -> Json:
    """Everything that the page needs to draw itself."""
    remembered = studio.page_state.parts()
    studio.inputs.sweep_forms(studio.page_state.text(), UPLOAD_GRACE_SECONDS)
    gpus = [
        {"value": device, "label": f"GPU {number}: {card.name.removeprefix('NVIDIA ').removeprefix('GeForce ')}"}
        | {"preset": studio.detected_preset(device)}
        for number, (device, card) in enumerate(studio.gpus.items())
    ]
    settings = _opening_settings(studio, remembered.get("memory", {}))
    listing = _presets(studio)
    drafts = {tab: _sound_draft(tab, remembered.get(tab, {})) for tab in TABS}
    return listing | {
        "view": remembered.get("view", {}),
        "drafts": drafts,
        "settings": settings,
        "hasNewFlags": settings["flags"] not in ("", remembered.get("memory", {}).get("flags")),
        "usualSettings": _opening_settings(studio, {}),
        "offers": {tab: list(map(_offer, offers_of(tab))) for tab in TABS},
        "choices": {"offload": choices(OFFLOADS), "quantization": choices(QUANTIZATIONS)},
        "gpus": gpus,
        "notInPresets": sorted(_not_in_presets()),
        "now": time.time(),
        "maxUploadBytes": MAX_UPLOAD_BYTES,
        "maxTakes": MAX_TAKES,
        "isRemote": studio.is_remote,
        "demoNotice": demo.NOTICE if studio.demo else "",
    }


def remember(studio: Studio, parts: dict[str, Json]) -> None:
    """Keeps parts of the page's state for the next visit."""
    for name, value in parts.items():
        studio.page_state.set(name, value)


def _presets(studio: Studio) -> Json:
    """As they are on disk now."""
    usable, problems = studio.presets.all()
    return {"presets": list(map(_preset, usable)), "presetProblems": problems}


def save_preset(studio: Studio, name: str, drafts: list[Draft], settings: Settings) -> Json:
    """Keeps the settings, and all of each form but its prompts, sources and seed."""
    tabs: dict[str, Json] = {draft.tab: _how_it_is_made(Form(studio, draft, settings)) for draft in drafts}
    saved = studio.presets.save(name, settings.options(studio), tabs, settings.speed)
    return _presets(studio) | {"saved": saved.name}


def delete_preset(studio: Studio, name: str) -> Json:
    """Only a user's own."""
    studio.presets.delete(name)
    return _presets(studio)


@cache
def _not_in_presets() -> frozenset[str]:
    """The fields that say what to make, and not how."""
    fields = (field for model in MODELS for field in all_fields(model) if field.widget != "slider")
    return frozenset({"seed", "guardrail"} | {field.name for field in fields if field.group in ("prompt", "source")})


def _how_it_is_made(form: Form) -> Json:
    demos = form.studio.demo.get(form.model, {}).keys() - form.typed.keys() - {"width", "height", "frames"}
    left_out = _not_in_presets() | demos | {"speed"}
    return {name: value for name, value in form.request().items() if name not in left_out}


def _offer(offer: Offer) -> Json:
    return {"model": offer.model, "label": MODELS[offer.model], "purpose": offer.purpose}


def _preset(preset: Preset) -> Json:
    options = preset.options
    settings = {"offload": options.offload, "quantization": options.quantization}
    settings |= {"budget": as_typed(options.budget_gib)} | ({"speed": preset.speed} if preset.speed else {})
    drafts = {}
    for tab, fields in preset.settings.items():
        with suppress(BadInput):  # The verdict cannot name a model that this release lacks.
            drafts[tab] = draft_of({"model": offers_of(tab)[0].model} | dict(fields), tab).model_dump()
    kind = {"isOwn": bool(preset.path), "isCard": preset.name == options.preset}
    return {"name": preset.name, "label": preset.label, "settings": settings, "drafts": drafts} | kind


def _sound_draft(tab: str, stored: Json) -> Json:
    """The script's own keys stay, such as the fields of the other models."""
    try:
        return stored | Draft.model_validate(stored | {"tab": tab}).model_dump()
    except ValidationError:
        return Draft.model_validate({"tab": tab}).model_dump()


def _opening_settings(studio: Studio, remembered: Json) -> Json:
    """The last visit's, unless the command line has changed since and states some of them."""
    options = studio.options
    stated = (studio.preset, options.preset, options.offload, options.quantization, options.budget_gib)
    flags = digest(stated) if set(stated) - {None, "auto"} else ""
    with suppress(ValidationError, BadInput):
        if remembered and flags in ("", remembered.get("flags")):
            settings = Settings.model_validate(remembered)
            studio.presets.get(settings.preset)
            return settings.model_dump() | {"flags": flags}
    preset = studio.presets.get(NO_PRESET)
    with suppress(BadInput):  # It has been deleted since the start.
        preset = studio.presets.get(studio.preset or options.preset or studio.detected_preset() or NO_PRESET)
    chosen = {name: value for name, value in asdict(options).items() if name in ("offload", "quantization")}
    return chosen | {
        "preset": preset.name,
        "gpu": studio.device_name(options.device),
        "speed": preset.speed or "exact",
        "budget": as_typed(options.budget_gib),
        "flags": flags,
    }


CALLS = (opening, remember, save_preset, delete_preset)
