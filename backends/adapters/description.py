"""How a request's field presents itself: one statement, for the page's forms and for messages."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Group = Literal["prompt", "source", "main", "size", "controls", "sampling", "finish", "output", "weights", "more"]
"""The first three stand in front. Each of the others is a fold of the form."""
Widget = Literal[
    "line", "text", "number", "slider", "seed", "switch", "choice", "numbers", "fields", "list",
    "picture", "clip", "sound", "file", "folder", "score", "weights", "lora", "hidden",
]  # fmt: skip
LIMIT_NAMES = ("ge", "gt", "le", "lt", "max_length")


class Presence(Enum):
    """In a condition: any value that is not empty or off."""

    GIVEN = "given"


GIVEN = Presence.GIVEN
Conditions = Mapping[str, Collection[object] | Presence]
"""By the name of a neighbouring or top-level field, the values that it may have."""


@dataclass(frozen=True, eq=False)
class Shown:
    """Goes in a field's `Annotated`. Its limits and default stay in pydantic's `Field`."""

    label: str
    group: Group | None = None
    """Left out: its parent's, or "more"."""
    widget: Widget | None = None
    """Left out: as its type suggests."""
    help: str = ""
    unit: str = ""
    choices: Mapping[str, str] = field(default_factory=dict)
    """Labels by value. A few plain words may follow a label, after ": "."""
    when: Conditions = field(default_factory=dict)
    """It applies if all of these hold,"""
    unless: Conditions = field(default_factory=dict)
    """and none of these."""


@dataclass(frozen=True)
class Description:
    """A field with everything filled in: what it states, and what its type and `Field` say."""

    name: str
    shown: Shown
    group: Group
    widget: Widget
    default: Any
    is_required: bool
    is_optional: bool
    """Whether it may be null."""
    is_whole: bool
    limits: Mapping[str, float]
    choices: Mapping[str, str]
    children: tuple["Description", ...]
    """The fields of a nested object, or of each item of a list."""

    def applies(self, values: Mapping[str, Any]) -> bool:
        """`values` are those of its neighbours, laid over the request's."""

        def held(conditions: Conditions) -> Iterator[bool]:
            for name, wanted in conditions.items():
                value = values.get(name)
                yield value not in (None, "", False, [], ()) if wanted is GIVEN else value in list(wanted)

        return all(held(self.shown.when)) and not any(held(self.shown.unless))


def describe(fields: type[BaseModel], group: Group = "more") -> tuple[Description, ...]:
    """Every field of a request type, in its order."""
    return tuple(_describe(name, info, _shown(fields, name), group) for name, info in fields.model_fields.items())


def described(descriptions: tuple[Description, ...], path: str) -> list[Description]:
    """The fields along a path such as "loras.0.strength", outermost first. Empty if there is no such field."""
    chain = []
    for name in path.split("."):
        if name.isdigit():
            continue
        found = next((each for each in descriptions if each.name == name), None)
        if found is None:
            return []
        chain.append(found)
        descriptions = found.children
    return chain


def holds_weights(fields: type[BaseModel], name: str) -> bool:
    """Weights are named by a request, but are not among its inputs."""
    shown = _shown(fields, name)
    return name in ("files", "loras") or shown.widget in ("weights", "lora") or shown.group == "weights"


def _shown(fields: type[BaseModel], name: str) -> Shown:
    """A subclass that declares a field again keeps its parent's description, unless it gives its own."""
    for owner in fields.__mro__:
        info = getattr(owner, "__pydantic_fields__", {}).get(name)
        stated = [mark for mark in _unwrapped(info)[1] if isinstance(mark, Shown)] if info else []
        if stated:
            return stated[0]
    info = fields.model_fields[name]
    return Shown(info.title or name.replace("_", " ").capitalize(), help=info.description or "")


def _unwrapped(info: FieldInfo) -> tuple[list[Any], list[Any]]:
    """The types that a field may have, and all the marks on them, outermost first."""
    types = []
    marks = list(reversed(info.metadata))
    pending: list[Any] = [info.annotation]
    while pending:
        annotation = pending.pop(0)
        if get_origin(annotation) is Annotated:
            inner, *extras = get_args(annotation)
            pending.append(inner)
            for extra in extras:
                marks += extra.metadata if isinstance(extra, FieldInfo) else [extra]
        elif get_origin(annotation) in (Union, UnionType):
            pending += get_args(annotation)
        else:
            types.append(annotation)
    return types, marks


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _describe(name: str, info: FieldInfo, shown: Shown, parent_group: Group) -> Description:
    types, marks = _unwrapped(info)
    group = shown.group or ("weights" if name in ("files", "loras") else parent_group)
    items = [get_args(each)[0] for each in types if get_origin(each) in (list, tuple)]
    nested = next(filter(_is_model, types + items), None)
    literals = [value for each in types if get_origin(each) is Literal for value in get_args(each)]
    values = list(map(str, literals))

    widget: Widget = "line"
    if items:
        widget = "list" if nested else "numbers"
    elif nested:
        widget = "fields"
    elif Path in types:
        widget = "weights" if group == "weights" else "file"
    elif values:
        widget = "choice"
    elif bool in types:
        widget = "switch"
    elif str not in types and (int in types or float in types):
        widget = "number"

    default = None if info.is_required() else info.get_default(call_default_factory=True, validated_data={})
    return Description(
        name=name,
        shown=shown,
        group=group,
        widget=shown.widget or widget,
        default=default.model_dump(mode="json") if isinstance(default, BaseModel) else default,
        is_required=info.is_required(),
        is_optional=NoneType in types,
        is_whole=(int in types and float not in types) or any(type(value) is int for value in literals),
        limits={
            limit: getattr(mark, limit)
            for mark in reversed(marks)
            for limit in LIMIT_NAMES
            if getattr(mark, limit, None) is not None
        },
        choices={value: shown.choices.get(value, value) for value in values} or shown.choices,
        children=describe(nested, group) if nested else (),
    )
