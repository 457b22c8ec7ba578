"""The fields that every request has, and errors that say how to mend one."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from backends.adapters.paths import folder_or_hub_id, locate
from backends.errors import BadInput
from backends.files import plain_text

TAG_VERSION = 1
MAX_SEED = 2**63 - 1


Value = TypeVar("Value")


def given(value: Value | None) -> Value:
    """A field of a request whose defaults have been filled in."""
    assert value is not None
    return value


def nearest(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(word.lower()[:200], known, n=1, cutoff=0.55)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of: {', '.join(known)}."


def base_of(info: ValidationInfo) -> Path:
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


class Fields(BaseModel):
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
        try:
            return cls.model_validate(data, context={"base": base})
        except ValidationError as error:
            raise BadInput(" ".join(_explain(problem) for problem in error.errors()[:5])) from error

    def inputs(self) -> list[Path]:
        """The pictures, videos and other files that it reads, but not weights."""
        values = [value for name, value in self if name != "files"]
        nested = [path for value in values if isinstance(value, Fields) for path in value.inputs()]
        return [value for value in values if isinstance(value, Path)] + nested


class Request(Fields):
    size_fields: ClassVar[str] = '"width", "height" or "frames"'
    """What to lower when a job does not fit."""

    model: Annotated[str, AnyCase] = Field(title="Model")
    checkpoint: FolderOrHubId | None = Field(
        None, title="Checkpoint", description="A diffusers folder or a hub id. Empty: the default weights."
    )
    seed: Whole | None = Field(None, ge=0, le=MAX_SEED, title="Seed", description="Empty: a random one.")
    speed: Annotated[Speed, AnyCase] = Field(default="exact", title="Speed")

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


def _explain(problem: Any) -> str:
    name = ".".join(str(part) for part in problem["loc"])
    subject = f'The field "{name}"' if name else "The request"
    if problem["type"] == "missing":
        return f"{subject} is missing. Add it."
    if problem["type"] == "value_error":
        text = f"{subject} {problem['ctx']['error']}"
        return text if text.endswith((".", "?")) else text + "."
    if problem["type"] == "string_too_long":
        length, limit = len(problem["input"]), problem["ctx"]["max_length"]
        return f"{subject} has {length} characters, over the limit of {limit}. Shorten it."
    given = ascii(problem["input"])[:60] if isinstance(problem["input"], str | int | float) else "not valid"
    return f"{subject} is {given}. {problem['msg']}."
