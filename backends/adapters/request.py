"""The fields that every request has, and errors that say how to mend one."""

import difflib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from backends.adapters.description import Shown, describe, described, holds_weights
from backends.adapters.paths import folder_or_hub_id, locate
from backends.errors import BadInput
from backends.files import plain_text

TAG_VERSION = 1
MAX_SEED = 2**63 - 1
MAX_LORAS = 100
RULES = {
    "int_from_float": "It must be a whole number",
    "int_parsing": "It must be a whole number",
    "int_type": "It must be a whole number",
    "float_parsing": "It must be a number",
    "float_type": "It must be a number",
    "finite_number": "It must be a finite number",
    "greater_than": "It must be above {gt}",
    "greater_than_equal": "It must be at least {ge}",
    "less_than": "It must be below {lt}",
    "less_than_equal": "It must be at most {le}",
    "literal_error": "Use {expected}",
    "string_type": "It must be text",
    "path_type": "It must be a path",
    "bool_type": "It must be true or false",
    "bool_parsing": "It must be true or false",
    "list_type": "It must be a list, written [...]",
    "tuple_type": "It must be a list, written [...]",
    "dict_type": "It must be an object, written {{...}}",
    "model_type": "It must be an object, written {{...}}",
}
"""By pydantic's type of error."""

Value = TypeVar("Value")


def given(value: Value | None) -> Value:
    """A field of a request whose defaults have been filled in."""
    assert value is not None
    return value


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known word closest to a mistyped one, or else lists them."""
    known = list(known)
    close = difflib.get_close_matches(word.lower()[:200], known, n=1, cutoff=0.55)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of: {', '.join(known)}."


def base_of(info: ValidationInfo) -> Path:
    """The folder that a request's relative paths start from."""
    return Path((info.context or {}).get("base", "."))


def _path(value: object, info: ValidationInfo) -> object:
    return locate(value, base_of(info)) if isinstance(value, str) else value


def _folder_or_hub_id(value: object, info: ValidationInfo) -> object:
    return folder_or_hub_id(value, base_of(info)) if isinstance(value, str) else value


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


FilePath = Annotated[Path, BeforeValidator(_path)]
FolderOrHubId = Annotated[str, BeforeValidator(_folder_or_hub_id)]
Whole = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool)]
AnyCase = BeforeValidator(_word)
Speed = Literal["exact", "fast", "fastest", "draft"]
SPEEDS = {
    "exact": "Exact: as published",
    "fast": "Fast: 8-bit, nearly the same",
    "fastest": "Fastest: skips work too",
    "draft": "Draft: a rough look",
}


class Fields(BaseModel):
    """A checked JSON object. Messages name its fields in double quotes, which the page turns into their labels."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_names(cls, data: Any) -> Any:
        """Names may be in any letter case, null means the default, and text is the same from any editor."""
        if not isinstance(data, dict):
            return data
        named: dict[str, Any] = {}
        for key, value in data.items():
            name = str(key).strip().lower()
            if name not in cls.model_fields:
                raise ValueError(f'has an unknown field "{str(key)[:80]}". {nearest(name, cls.model_fields)}')
            if name in named:
                raise ValueError(f'has the field "{name}" twice. Keep one.')
            named[name] = plain_text(value) if isinstance(value, str) else value
        return {name: value for name, value in named.items() if value is not None}

    @classmethod
    def checked(cls, data: object, base: Path = Path()) -> Self:
        """Raises `BadInput` for anything wrong. Relative paths start from `base`."""
        try:
            return cls.model_validate(data, context={"base": base})
        except ValidationError as error:
            problems = error.errors()[:5]
            field = ".".join(map(str, problems[0]["loc"])) or None
            raise BadInput(" ".join(_explain(cls, problem) for problem in problems), field=field) from error

    def inputs(self) -> list[Path]:
        """The pictures, videos and other files that it reads, at any depth, but not weights."""
        return [path for path, is_weights in _paths(self) if not is_weights]

    def weight_files(self) -> list[Path]:
        """The weights and LoRAs that it names by their paths, at any depth."""
        return [path for path, is_weights in _paths(self) if is_weights]


def _paths(value: object, is_weights: bool = False) -> Iterator[tuple[Path, bool]]:
    if isinstance(value, Path):
        yield value, is_weights
    elif isinstance(value, Fields):
        # Its own files come before those of its parts: stored keys depend on the order.
        for name, inner in sorted(value, key=lambda pair: not isinstance(pair[1], Path)):
            yield from _paths(inner, is_weights or holds_weights(type(value), name))
    elif isinstance(value, list | tuple | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _paths(inner, is_weights)


class Request(Fields):
    """What every model is asked for."""

    size_fields: ClassVar[str] = '"width", "height" or "frames"'
    """What to lower when a job does not fit."""

    model: Annotated[str, AnyCase, Shown("Model", "main")]
    checkpoint: Annotated[
        FolderOrHubId | None,
        Shown(
            "Checkpoint", "weights", "weights", help="A model's folder, its all-in-one file or its Hugging Face name."
        ),
    ] = None
    seed: Annotated[Whole | None, Shown("Seed", "main", "seed")] = Field(default=None, ge=0, le=MAX_SEED)
    speed: Annotated[Speed, AnyCase, Shown("Speed", "main", choices=SPEEDS)] = "exact"

    @property
    def used_speed(self) -> Speed:
        """A job that stops before its denoiser is exact at any speed."""
        return self.speed

    @property
    def tag(self) -> str:
        """What its results carry as their comment."""
        return json.dumps({"version": TAG_VERSION, "request": self.model_dump(mode="json", exclude_none=True)})

    @classmethod
    def parse(cls, data: dict[str, Any], base: Path) -> Self:
        """Relative paths start from `base`."""
        return cls.checked(data, base)


def _value_text(value: object) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, str | int | float):
        return ascii(value)[:60]
    if isinstance(value, list):
        return "a list"
    return "an object" if isinstance(value, dict) else "not valid"


def _field_names(fields: type[Fields], path: str) -> list[str]:
    return [child.name for each in described(describe(fields), path)[-1:] for child in each.children]


def _explain(fields: type[Fields], problem: Any) -> str:
    name = ".".join(str(part) for part in problem["loc"])
    subject = f'The field "{name}"' if name else "The request"
    if problem["type"] == "missing":
        return f"{subject} is missing. Add it."
    if problem["type"] == "value_error":
        text = f"{subject} {problem['ctx']['error']}"
        return text if text.endswith((".", "?")) else text + "."
    if problem["type"] == "string_too_long":
        length = len(problem["input"])
        limit = problem["ctx"]["max_length"]
        return f"{subject} has {length} characters, over the limit of {limit}. Shorten it."
    value = _value_text(problem["input"])
    if problem["type"] == "string_pattern_mismatch":
        rule = "".join(each.shown.help for each in described(describe(fields), name)[-1:])
        return f"{subject} is {value}, which has characters that it cannot take. {rule}".strip()
    if problem["type"] == "model_type" and (names := _field_names(fields, name)):
        return f"{subject} is {value}. {RULES['model_type'].format()}, with any of: {', '.join(names)}."
    if problem["type"] in RULES:
        limits = {
            key: f"{limit:.15g}" if isinstance(limit, float) else limit for key, limit in problem.get("ctx", {}).items()
        }
        return f"{subject} is {value}. {RULES[problem['type']].format(**limits)}."
    return f"{subject} is {value}. {problem['msg']}."
