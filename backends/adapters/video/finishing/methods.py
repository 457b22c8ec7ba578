"""Which interpolator and upscaler a job uses: the one that it names, or the learned one where that can be had."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from backends.adapters.components.component import Component
from backends.adapters.contract import Context, HubFile
from backends.adapters.video.finishing import rife_config, upscaler_config
from backends.engine.weights.stored import paths_of
from backends.files import digest, fingerprint

Config = TypeVar("Config")


@dataclass(frozen=True)
class Method(Generic[Config]):
    """One that has been chosen."""

    value: str | Path
    """For the request's field."""
    network: Component[Config] | None = None
    """None for the method that needs no weights."""
    downloads: tuple[HubFile, ...] = ()
    notices: tuple[str, ...] = ()

    def weights_key(self) -> str:
        """Identifies its network, if it has one."""
        return digest(self.value, fingerprint(paths_of(self.network.weights))) if self.network else ""


@dataclass(frozen=True)
class Choice(Generic[Config]):
    """Between a learned method, a plain one, and a file of the user's."""

    field: str
    learned: str
    plain: str
    labels: tuple[str, str]
    """Of the learned one and the plain one."""
    published: HubFile
    read: Callable[[Path, str], Component[Config]]
    stand_in: Callable[[], Component[Config]]

    def made(self, asked: str | Path | None, context: Context, may_download: bool) -> Method[Config]:
        """`may_download` holds only for the default: a method that is named is always fetched."""
        if asked == self.plain:
            return Method(self.plain)
        if isinstance(asked, Path):
            return Method(asked, self.read(asked, self.field))
        if path := context.find(self.published):
            return Method(self.learned, self.read(path, self.field))
        if asked or (may_download and context.can_fetch(self.published)):
            return Method(self.learned, self.stand_in(), (replace(self.published, is_optional=not asked),))
        learned, plain = self.labels
        if may_download:
            return Method(self.plain, notices=(f"{learned} is not here and cannot be downloaded, so {plain} is used.",))
        advice = f'For {learned}, set "{self.field}" to "{self.learned}".'
        return Method(self.plain, notices=(f"The starter downloads nothing, so {plain} is used. {advice}",))


INTERPOLATOR = Choice(
    field="finish.interpolator",
    learned="rife",
    plain="flow",
    labels=("RIFE", "optical flow"),
    published=rife_config.RIFE,
    read=rife_config.read_rife,
    stand_in=rife_config.default_stand_in,
)
UPSCALER = Choice(
    field="finish.upscaler",
    learned="realesrgan",
    plain="lanczos",
    labels=("Real-ESRGAN", "Lanczos"),
    published=upscaler_config.REALESRGAN,
    read=upscaler_config.read_upscaler,
    stand_in=upscaler_config.default_stand_in,
)


def network_dtype(dtype: str) -> str:
    """These networks were made for float16. bfloat16 has too few digits for 256 levels of a colour."""
    return "float32" if dtype == "float32" else "float16"
