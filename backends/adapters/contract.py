"""What a model family gives the rest of the app. Everything but `Task.run` works without torch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from backends.adapters.offer import Offer
from backends.adapters.recognition import Recognised
from backends.adapters.reductions import Ladder, fewer_frames, smaller_sizes
from backends.adapters.request import Request
from backends.engine.planning.demand import PhaseDemand
from backends.engine.weights.reader import WeightFile

if TYPE_CHECKING:
    from torch import Tensor

    from backends.engine.runtime import Run


@dataclass(frozen=True)
class HubFile:
    """One file of a repository on the hub."""

    repo: str
    name: str
    nbytes: int = 0
    revision: str = "main"
    is_optional: bool = field(default=False, compare=False, repr=False)
    """The job can do without it, and is prepared again if it cannot be fetched."""
    substitutes: tuple["HubFile", ...] = field(default=(), compare=False, repr=False)
    """Other editions, which serve in its place if it is not on this machine and they are."""


@dataclass(frozen=True, kw_only=True)
class HubTensors(HubFile):
    """A few tensors of a sharded checkpoint. `name` is not on the hub: it is the file that they are kept in here."""

    index: str
    """The repository's file that says which shard holds each."""
    tensors: tuple[str, ...]


@dataclass(frozen=True)
class HubFolders:
    """Part of a repository whose file names are not known beforehand."""

    repo: str
    patterns: tuple[str, ...]
    nbytes: int = 0
    revision: str = "main"
    substitutes: tuple[HubFile, ...] = field(default=(), compare=False, repr=False)
    """As a `HubFile`'s: all-in-one files that hold the same."""


Download = HubFile | HubFolders


@dataclass(frozen=True)
class Context:
    """What preparing a task may use of the app."""

    cache: Path
    quantization: str
    """As the user set it; it picks the edition of the default weights."""
    find: Callable[[Download], Path | None]
    """Where a download already lies on this machine."""
    guardrail: Callable[[], Any] | None = None
    """Makes a stand-in for `cosmos_guardrail.CosmosSafetyChecker`. Only Python code can pass one."""
    can_fetch: Callable[[Download], bool] = lambda _: True
    """False where the hub is known to be out of reach."""
    estimates: dict[Hashable, PhaseDemand] = field(default_factory=dict, compare=False)
    """For those that many steps of one job share."""


@dataclass(frozen=True)
class Output:
    """What a task has made."""

    files: Sequence[Path]
    """The main one first."""
    latents: Callable[[], Mapping[str, "Tensor"]]
    """Called only if they are to be saved, since a long video's are not kept in RAM."""
    notices: Sequence[str] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Further keys of `result.json`. A file under `out` is given as a `Path`."""


class Task(Protocol):
    """A request that has been checked, with its files found."""

    @property
    def request(self) -> Request:
        """With every default filled in."""

    @property
    def notices(self) -> Sequence[str]:
        """What was guessed, changed or ignored, for the user to read."""

    @property
    def downloads(self) -> Sequence[Download]:
        """What must be fetched before the task is prepared again and run."""

    def require_tools(self) -> None:
        """Refuses a job that needs something which is not installed. Planning does not ask."""

    def weights_key(self) -> str: ...

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        """Each phase's resource estimate, in the order that they run."""

    def lossy(self, quantization: str) -> Sequence[str]:
        """Whatever changes the result by more than rounding."""

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        """Writes the media into `out`. What it leaves in `scratch` is there if the same job is run again."""


@dataclass(frozen=True)
class Result:
    """A finished job, as something to go on from."""

    request: Mapping[str, Any]
    """With its defaults filled in."""
    path: Path
    """Its main output."""
    kind: Literal["image", "video", "sound"]
    prompt: str
    preset: Mapping[str, Any] = field(default_factory=dict)
    """The fields that the user's preset gives the tab that the follow-up opens, its `model` among them."""


@dataclass(frozen=True)
class FollowUp:
    """A job that a family can make of any family's result."""

    label: str
    tab: str
    request: Callable[[Result], dict[str, Any] | None]
    """The new request's fields. None if it cannot take this result."""


@dataclass(frozen=True)
class Adapter:
    """One model family: its requests, and how one becomes a task."""

    models: Mapping[str, str]
    """Labels by the request's `model`."""
    request_type: type[Request]
    prepare: Callable[[Request, Context], Task]
    licence: str
    plainest_request: Callable[[str, Path], dict[str, Any]]
    """From a model and any picture, to the fields of a job that needs only its default weights."""
    hub_ids: tuple[str, ...] = ()
    """The checkpoints that a remote visitor may name."""
    defaults: Callable[[str, str, bool], dict[str, Any]] | None = None
    """For the Image / Video tab's models: from a model, a recipe and whether one image is wanted, to a value (or
    None) for each field that applies."""
    editions: tuple[str, ...] = ()
    """Recipes whose own files are listed, downloaded and removed with the model."""
    own_field: str | None = None
    """The maker's own request files name no model. One that has this field is meant for this adapter's first."""
    work_ahead: Callable[[Task], None] | None = None
    """Caches what the CPU can make of a task while the GPU is busy with another."""
    tab: str = "video"
    """The page's tab that offers its models, and the table of a preset that holds their defaults."""
    preset_fields: tuple[str, ...] = ()
    """What a preset may set beside `model`. None may be a path or a text, so that a preset is safe to share."""
    phase_labels: Mapping[str, str] = field(default_factory=dict)
    """Words for the phases that only this family has."""
    sizes: Ladder = smaller_sizes
    lengths: Ladder = fewer_frames
    """Both are tried for a job that does not fit."""
    recognise: Callable[[WeightFile], Recognised | None] = lambda _: None
    """What a file in an added folder is to this family. Raises `BadInput` for one of its own that cannot run."""
    follow_ups: tuple[FollowUp, ...] = ()
    offers: tuple[Offer, ...] = ()
    """Left out, each of its models is listed in `tab`, with every field."""
