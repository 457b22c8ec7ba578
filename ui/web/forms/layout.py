"""A form as the browser draws it: each field that applies now, with its label, its choices and its value in grey."""

from collections.abc import Mapping
from typing import Any

from backends.adapters import MODELS
from backends.adapters.description import Description
from backends.errors import BadInput
from backends.jobs.planning import overlaid
from backends.media.score import midi_tracks
from ui.web.forms import sizing
from ui.web.forms.form import SIDES, Form
from ui.web.forms.offers import Descriptions, offers_of
from ui.web.forms.state import Json
from ui.web.forms.values import applying

MADE = "_made"
"""In a shot of a draft: the job that last made it, and its number there."""


def layout(form: Form) -> Json:
    """Values are not part of it, since the browser holds them."""
    offer = form.offer
    has_prompt = any(each.group == "prompt" for each in form.descriptions)
    awaited = {each.name: "…" for each in form.lacking()}  # What depends on these is shown before they are given.
    nodes = _nodes(form.descriptions, "", form.values, overlaid(form.recipe_fields, form.usual), awaited)
    return {
        "model": form.model,
        "label": MODELS[form.model],
        "button": offer.button,
        "examples": next(filter(None, (each.examples for each in (offer, *offers_of(offer.tab)))), ())
        if has_prompt
        else (),
        "smallPrint": offer.small_print,
        "speeds": choices(form.speeds),
        "speed": form.speed,
        "fields": [_ADDITIONS[node["name"]](form, node) if node["name"] in _ADDITIONS else node for node in nodes],
        "sizing": _sizing(form) if offer.sizes else None,
    }


def choices(labels: Mapping[str, str]) -> list[Json]:
    """A label's few plain words, after its colon, become the choice's help."""
    parts = ((value, *label.partition(": ")) for value, label in labels.items())
    return [{"value": value, "label": label, "help": words} for value, label, _, words in parts]


def _nodes(descriptions: Descriptions, prefix: str, values: Any, usual: Any, outer: Json) -> list[Json]:
    values = values if isinstance(values, dict) else {}
    usual = usual if isinstance(usual, dict) else {}
    return [
        _node(each, prefix + each.name, values.get(each.name), usual.get(each.name, each.default), known)
        for each, known in applying(descriptions, values, outer)
        if each.widget != "hidden" or values.get(each.name) not in (None, usual.get(each.name, each.default))
    ]


def _node(description: Description, path: str, value: Any, usual: Any, known: Json) -> Json:
    shown = description.shown
    node: Json = {
        "name": description.name,
        "path": path,
        "label": shown.label,
        "help": shown.help,
        "unit": "" if shown.unit in shown.label.lower() else shown.unit,
        "group": description.group,
        "widget": description.widget,
        "limits": description.limits,
        "isOptional": description.is_optional,
        "choices": choices(description.choices),
        "usual": None if description.name == "seed" else usual,
    }
    if description.widget == "hidden":  # It came with restored settings, and must not act unseen.
        node |= {"widget": "kept", "group": "more"}
    elif description.widget in ("list", "lora") and description.children:
        items = enumerate(value if isinstance(value, list) else ())
        node["items"] = [_nodes(description.children, f"{path}.{number}.", item, {}, known) for number, item in items]
    elif description.children:
        node["children"] = _nodes(description.children, f"{path}.", value, usual, known)
    return node


def _with_shot_pictures(form: Form, node: Json) -> Json:
    def picture(shot: Any) -> str | None:
        match shot:
            case {"_made": [int(number), int(index)]}:
                job = form.studio.queue.get(number)
                return f"job/{number}/shot/{index}" if job and job.result else None
        return None

    shots = form.draft.fields.get("shots")
    return node | {"pictures": list(map(picture, shots if isinstance(shots, list) else ()))}


def _with_tracks(form: Form, node: Json) -> Json:
    try:
        tracks = midi_tracks(form.studio.locate(str(form.values.get("abc_path"))))
    except BadInput:  # It is no MIDI file, or the verdict says what is wrong with it.
        return node
    return node | {"widget": "choice", "choices": [{"value": str(each.number), "label": each.label} for each in tracks]}


_ADDITIONS = {"shots": _with_shot_pictures, "midi_track": _with_tracks}
"""For the fields that show more than their descriptions know."""


def _sizing(form: Form) -> Json:
    shape = "" if form.typed.keys() & SIDES else form.shape
    size = ""
    match [form.values.get(side) for side in SIDES]:
        case [int(width), int(height)] if min(width, height) > 0:
            shape = shape or sizing.shape_of((width, height))
            size = sizing.size_of(width * height, form.offer.sizes)
    frames = (form.recipe_fields | form.values).get("frames")
    shapes = [*sizing.SHAPES, sizing.ITS_OWN] if form.source_size else list(sizing.SHAPES)
    has_size = "width" not in form.settled
    return {
        "shapes": shapes if has_size else [],
        "shape": shape,
        "sizes": list(form.offer.sizes) if has_size else [],
        "size": size,
        "seconds": round((frames - 1) / form.fps, 1) if isinstance(frames, int) and form.fps else None,
        "hasSeconds": "frames" not in form.settled,
        "makesImages": form.offer.makes_images,
    }
