"""Reads a model's config.json into checked sizes."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from backends.errors import BadInput
from backends.files import read_json_object

Size = Annotated[int, Field(gt=0, le=1 << 20)]
Rate = Annotated[float, Field(gt=0, le=1e12)]


class Config(BaseModel):
    """Defaults are the published model's. A `Literal` marks a setting that its relatives change and we do not."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def read(cls, path: Path, model: str) -> Self:
        """Refuses a file that is not `model`'s, naming the key. Nulls count as left out."""
        values = {key: value for key, value in read_json_object(path).items() if value is not None}
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise BadInput(f"{path} has a \"{key}\" that is not {model}'s. Use that model's folder.") from error
