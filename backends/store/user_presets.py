"""Presets that the user saves, as TOML in the home. Each stands for memory options, a speed and each tab's defaults."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import tomlkit

import presets
from backends.adapters import MODELS, adapter_for
from backends.adapters.request import AnyCase, Fields, Number, Speed, Whole, nearest
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.files import read_text, replacing
from backends.units import MIB

FORMAT_VERSION = 1
NO_PRESET = "all that is free"
TABS = ("video", "transfer", "music")
NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)\w([\w -]{0,38}\w)?", re.IGNORECASE)
"""A file name on every system."""
Table = Mapping[str, Any]


@dataclass(frozen=True)
class Preset:
    """A card class, or a user's own."""

    name: str
    label: str
    options: MemoryOptions
    """Their `preset` is a card class or None."""
    defaults: Mapping[str, Table] = field(default_factory=dict)
    path: Path | None = None
    """Of a user's own."""
    speed: Speed | None = None
    """None leaves the page's as it is."""
    settings: Mapping[str, Table] = field(default_factory=dict)
    """By tab, all that a user's own states: its defaults and its extras. Picking it puts them in the forms."""

    def applied_to(self, options: MemoryOptions) -> MemoryOptions:
        """A card class leaves the other options as they are, since its own hold where those are `auto`."""
        names = ("preset", "budget_gib", "offload", "quantization") if self.path else ("preset",)
        return replace(options, **{name: getattr(self.options, name) for name in names})


class _Tabs(Fields):
    video: dict[str, Any] = {}  # noqa: RUF012
    transfer: dict[str, Any] = {}  # noqa: RUF012
    music: dict[str, Any] = {}  # noqa: RUF012


class _Stored(Fields):
    version: Whole
    card: Annotated[str | None, AnyCase] = None
    budget_gib: Number | None = None
    offload: Annotated[str, AnyCase] = "auto"
    quantization: Annotated[str, AnyCase] = "auto"
    speed: Annotated[Speed | None, AnyCase] = None
    defaults: _Tabs = _Tabs()
    extras: _Tabs = _Tabs()
    """Any other fields, weights and LoRAs among them. They are checked as part of a request, once in a form."""


def _built_in() -> dict[str, Preset]:
    cards = {
        name: Preset(name, card.label, MemoryOptions(name), card.defaults)
        for name, card in presets.card_classes().items()
    }
    return cards | {NO_PRESET: Preset(NO_PRESET, NO_PRESET.capitalize(), MemoryOptions())}


class Presets:
    """The card classes, and then the user's own. Names are the same in any letter case."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "presets"

    def all(self) -> tuple[list[Preset], list[str]]:
        """Those that can be used, and what is wrong with the rest."""
        sound = list(_built_in().values())
        problems = []
        for name, path in self._paths().items():
            if name in _built_in():
                problems.append(f"The preset {path.name} has the name of a built-in one. Rename the file.")
                continue
            try:
                sound.append(_read(path))
            except BadInput as error:
                problems.append(str(error))
        return sound, problems

    def get(self, name: str) -> Preset:
        """Refuses a name that is unknown, and a file that is damaged."""
        key = name.strip().lower()
        if preset := _built_in().get(key):
            return preset
        if path := self._paths().get(key):
            return _read(path)
        raise BadInput(
            f"The preset {name[:80]!r} is unknown. {nearest(key, [*presets.card_classes(), *self._paths()])}"
        )

    def options(self, name: str | None, given: Table) -> MemoryOptions:
        """What is `given` as flags beats the preset."""
        return replace(self.get(name or NO_PRESET).options, **given)

    def save(self, name: str, options: MemoryOptions, tabs: Mapping[str, Table], speed: Speed | None = None) -> Preset:
        """It replaces one of the same name. `tabs` are each tab's fields, of which no prompt is kept."""
        name = " ".join(name.split())
        if not NAME.fullmatch(name):
            raise BadInput("Name the preset with up to 40 letters, digits, spaces and hyphens, such as: my laptop")
        if any(name.lower() in (each.name, each.label.lower()) for each in _built_in().values()):
            raise BadInput(f"{name} is a built-in preset. Choose another name.")
        memory = {"card": options.preset, "budget_gib": options.budget_gib}
        memory |= {"offload": options.offload, "quantization": options.quantization, "speed": speed}
        defaults = {tab: _checked(tab, _defaults_among(tab, fields)) for tab, fields in tabs.items()}
        extras = {
            tab: {key: value for key, value in fields.items() if key not in (*defaults[tab], "prompt")}
            for tab, fields in tabs.items()
        }
        table: dict[str, Any] = {"version": FORMAT_VERSION}
        table |= {key: value for key, value in memory.items() if value is not None}
        path = self._paths().get(name.lower(), self._folder / f"{name}.toml")
        if path.exists():
            _read(path)  # A newer release's, or one whose typo can be mended, is not thrown away.
        for section, by_tab in (("defaults", defaults), ("extras", extras)):
            if filled := {tab: fields for tab, fields in by_tab.items() if fields}:
                table[section] = filled
        with replacing(path) as partial:
            partial.write_text(tomlkit.dumps(table), encoding="utf-8")
        return _read(path)

    def delete(self, name: str) -> None:
        """Only a user's own can be deleted."""
        if path := self._paths().get(name.strip().lower()):
            path.unlink(missing_ok=True)

    def _paths(self) -> dict[str, Path]:
        return {path.stem.strip().lower(): path for path in sorted(self._folder.glob("[!.]*.[tT][oO][mM][lL]"))}


def _read(path: Path) -> Preset:
    text = read_text(path, MIB)
    try:
        table = tomllib.loads(text)
        versions = [str(value).strip() for key, value in table.items() if key.lower() == "version"]
        if any(version.isdecimal() and int(version) > FORMAT_VERSION for version in versions):
            raise BadInput(f'Its "version" is above {FORMAT_VERSION}, so it is from a newer Shoehorn.')
        stored = _Stored.checked(table)
        if stored.version != FORMAT_VERSION:
            raise BadInput(f'Its "version" must be {FORMAT_VERSION}.')
        options = MemoryOptions(stored.card, stored.offload, stored.quantization, stored.budget_gib)
        inherited = presets.card_classes()[stored.card].defaults if stored.card else {}
        own = {tab: _checked(tab, fields) for tab, fields in stored.defaults if fields}
    except (BadInput, tomllib.TOMLDecodeError, RecursionError) as error:
        cause = str(error).replace("The request has", "It has")
        raise BadInput(f"The preset {path.name} is damaged. {cause.rstrip('.')}. Correct or delete it.") from error
    settings = {tab: fields for tab, extras in stored.extras if (fields := own.get(tab, {}) | extras)}
    return Preset(path.stem.strip().lower(), path.stem, options, {**inherited, **own}, path, stored.speed, settings)


def _models_of(tab: str) -> list[str]:
    return [model for model in MODELS if adapter_for(model).tab == tab and adapter_for(model).preset_fields]


def _defaults_among(tab: str, fields: Table) -> dict[str, Any]:
    """None of them for a model that the tab borrows from another."""
    model = fields.get("model", _models_of(tab)[0])
    names = ("model", *adapter_for(model).preset_fields) if model in _models_of(tab) else ()
    return {name: fields[name] for name in names if name in fields}


def _checked(tab: str, fields: Table) -> dict[str, Any]:
    """As the model's request takes them."""
    if not fields:
        return {}
    named = {name.strip().lower(): value for name, value in fields.items()}
    models = _models_of(tab)
    model = str(named.get("model", models[0])).strip().lower()
    if model not in models:
        raise BadInput(f"{model[:80]!r} is not a model for {tab}. {nearest(model, models)}")
    adapter = adapter_for(model)
    allowed = ("model", *adapter.preset_fields)
    for name in named.keys() - allowed:
        raise BadInput(f'A preset cannot set "{name[:80]}" for {tab}. {nearest(name, allowed)}')
    kind = adapter.request_type
    required = {name: "-" for name, field in kind.model_fields.items() if field.is_required()}
    return kind.checked(required | named | {"model": model}).model_dump(mode="json", include={"model", *named})
