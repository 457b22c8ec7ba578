"""A message of the command line's, in the page's own words."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from backends.adapters import MODELS
from backends.adapters.description import Description, described
from backends.errors import BadInput
from ui.web.forms.inexact import inexact_note
from ui.web.forms.offers import Descriptions, all_fields
from ui.wording import PHASES

QUOTED = re.compile(r'(?:[Tt]he field )?"([a-z_][\w.]*)"')
BARE_NAME = re.compile(r"(?<![\w/\\.\"'-])([a-z]+(?:_[a-z\d]+)+)(?![\w/\\-]|\.\w)")
"""Such as text_encoder, outside quotes and paths."""
_IDS = (re.escape(name) if "-" in name else f"^{name}(?= [a-z])" for name in MODELS)
"""One that is a plain word counts only where it opens a message."""
MODEL_IDS = re.compile(rf"(?<![\w/\\.-])({'|'.join(_IDS)})(?![\w/\\-])")
OUTPUTS = {"comparison": "Beside the source"}
REPHRASED = (
    (r"([Ss])et (“[^”]+”) to true", r"\1witch on \2"),
    (r"([Ss])et (“[^”]+”) to false", r"\1witch off \2"),
    (r"([Ll])eave ((?:“[^”]+”(?:, | and | or )?)+|it|them|the field) out", r"\1eave \2 empty"),
    (r"is missing\. Add it", "is empty. Fill it in"),
    (r"\b([Aa])n (“[^AEIOU])", r"\1 \2"),
    (r"is empty\. Add (?:\w+, )+\w+ or \w+\.", "has none switched on. Switch one on."),
    (r" \(cannot identify image file .*?'\)", ""),
    (r"(cannot be read as a video) \(.*?\)\.", r"\1."),
    (r"\bgeneration tower\b", "video model"),
    (r"\btext tower\b", "text model"),
    (r"(For a film of that length), set .*\}\]?\.", r"\1, make it several shots."),
    (r"(That downloads [\d.]+ \w+): .*", r"\1."),
    (r"The request", "The form"),
    (r" \(--[a-z-]+\)", ""),
    (r"the (?:command|folders of) `models(?: add)?`", "the Models tab's folders"),
    (r"`models(?: add)?`", "the Models tab"),
    (r" or as HF_TOKEN", ""),
    (r"set HF_TOKEN", "give a token in the Models tab"),
)


class Words:
    """Turns the names of one model's fields into their labels."""

    def __init__(self, model: str, home: Path) -> None:
        self._descriptions = all_fields(model) if model in MODELS else ()
        self._results = re.compile(rf"^{re.escape(str(home))}[/\\]outputs[/\\](\d{{6}})\S*(?= )")
        self._own_folders = re.compile(
            rf"{re.escape(str(home))}[/\\](?:inputs[/\\](?:forms[/\\]\w+[/\\])?|cache[/\\](?:[\w.-]+[/\\])*)"
        )

    def of(self, message: object) -> str:
        """Without field names, model ids, flags or the paths of Shoehorn's own copies."""
        text = self._own_folders.sub("", str(message))
        text = self._results.sub(lambda found: f"The result of job {int(found[1])}", text)
        text = QUOTED.sub(self._labelled, text)
        text = MODEL_IDS.sub(lambda found: MODELS[found[1]], text)
        text = re.sub(r"\b(\w+) phase\b", lambda found: _phase(found[1]) or found[0], text)
        text = BARE_NAME.sub(self._labelled, text)
        for pattern, words in REPHRASED:
            text = re.sub(pattern, words, text)
        return text

    def notes(self, notices: Sequence[str], lossy: Sequence[str]) -> list[str]:
        """A plan's or a result's, with all that is lossy in one."""
        inexact = [inexact_note(lossy)] if lossy else []
        return [self.of(note) for note in (*notices, *inexact)]

    def field_of(self, error: BadInput) -> str | None:
        """The path of the control that a refusal is about."""
        named = (found[1] for found in QUOTED.finditer(str(error)))
        return error.field or next((path for path in named if described(self._descriptions, path)), None)

    def label(self, path: str) -> str | None:
        """Such as "Shots 2, Prompt". None if no field has that path or name."""
        chain = iter(described(self._descriptions, path))
        labels: list[str] = []
        for part in path.split("."):
            if part.isdecimal() and labels:
                labels[-1] = f"{labels[-1].removesuffix('s')} {int(part) + 1}"
            elif field := next(chain, None):
                labels.append(field.shown.label)
        if labels:
            is_one_of_many = len(labels) > 2 or any(map(str.isdecimal, path.split(".")))
            return ", ".join(labels[-2:]) if is_one_of_many else labels[-1]
        return next((each.shown.label for each in _at_any_depth(self._descriptions) if each.name == path), None)

    def value(self, path: str, value: object) -> str:
        """A field's value as its control shows it."""
        if value is None or isinstance(value, bool):
            return {None: "–", True: "On", False: "Off"}[value]
        labels = {**MODELS} if path == "model" else {}
        for field in described(self._descriptions, path)[-1:]:
            labels |= field.choices
        text = str(value)
        return labels[text].partition(": ")[0] if text in labels else self._own_folders.sub("", text)

    def output(self, name: str) -> str:
        """A label for one of a job's files, by its name, such as "control_edge"."""
        role, _, control = name.partition("_")
        if role in ("control", "mask") and (fields := described(self._descriptions, f"controls.{control}")):
            return f"{fields[-1].shown.label}, mask" if role == "mask" else fields[-1].shown.label
        return OUTPUTS.get(name, name.replace("_", " ").capitalize())

    def _labelled(self, found: re.Match[str]) -> str:
        labels = (each.choices.get(found[1]) for each in _at_any_depth(self._descriptions))
        label = self.label(found[1]) or next(filter(None, labels), "").partition(": ")[0]
        return f"“{label}”" if label else found[0]


def _phase(name: str) -> str | None:
    return f"step “{PHASES[name]}”" if name in PHASES else None


def _at_any_depth(descriptions: Descriptions) -> Iterator[Description]:
    yield from descriptions
    for each in descriptions:
        yield from _at_any_depth(each.children)
