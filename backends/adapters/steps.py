"""A step makes one clip: from a prompt, from files, or from the clips of the steps before it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from backends.adapters.contract import Download, Output
from backends.adapters.phases import Phases, run_phases
from backends.media.sound import Sound
from backends.media.video import Frame, write_frames

if TYPE_CHECKING:
    from backends.engine.runtime import Run


@dataclass(frozen=True)
class Media:
    """What a step will make, known before anything runs."""

    width: int
    height: int
    frames: int
    fps: float
    has_sound: bool = False
    cuts: tuple[int, ...] = ()
    """The frames that begin a new scene."""

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def seconds(self) -> float:
        return self.frames / self.fps


class FrameSource(Protocol):
    """A `FrameStore`, or `Footage`."""

    def frames(self, indices: Sequence[int]) -> Iterator[Frame]: ...


@dataclass(frozen=True)
class MadeClip:
    """An earlier step's clip, not yet compressed with any loss."""

    media: Media
    store: FrameSource
    sound: Sound | None = None
    latents_file: Path | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)

    def frames(self, start: int = 0) -> Iterator[Frame]:
        """From `start` to the end."""
        return self.store.frames(range(start, self.media.frames))


class Sink(Protocol):
    """Where a step's frames go. The step does not know whether it is its job's last."""

    @property
    def done(self) -> int:
        """How many frames an interrupted run has left. A step that can start midway need not make those again."""

    def write(self, frames: Iterable[Frame], sound: Sound | None = None, first: int = 0) -> list[Path]:
        """Takes the frames from number `first` on, at most `done`. Returns the files for the step's `Output`."""


@dataclass(frozen=True)
class FinalEncode:
    """The sink of a job's last step."""

    out: Path
    video_format: str | None
    """None for one image."""
    fps: float
    comment: str
    done: int = 0

    def write(self, frames: Iterable[Frame], sound: Sound | None = None, first: int = 0) -> list[Path]:
        return [write_frames(frames, self.out, self.video_format, self.fps, sound, comment=self.comment)]


@dataclass(frozen=True)
class StepRun:
    """What a step is given to run with."""

    run: "Run"
    sink: Sink
    out: Path
    """For its files other than the clip."""
    scratch: Path
    """What it leaves here is there if it is interrupted and run again."""
    earlier: Sequence[MadeClip] = ()

    @property
    def source(self) -> MadeClip:
        """The clip of the step before."""
        return self.earlier[-1]


class Step(Protocol):
    """Everything but `start` works without torch. The members that `Task` has too mean the same."""

    @property
    def media(self) -> Media:
        """What it will make, known before it runs."""

    @property
    def notices(self) -> Sequence[str]:
        """What was guessed, changed or ignored, for the user to read."""

    @property
    def downloads(self) -> Sequence[Download]: ...

    def require_tools(self) -> None:
        """Refuses the step if a program or package that it needs is missing."""

    def weights_key(self) -> str: ...

    def lossy(self, quantization: str) -> Sequence[str]:
        """Whatever changes the result by more than rounding."""

    def phases(self, quantization: str, dtype: str) -> Phases[Any]:
        """In the order that they run."""

    def start(self, given: StepRun) -> Any:
        """The pipeline that its phases are run on."""


def run_step(step: Step, given: StepRun) -> Output:
    """Runs the step's phases under the run's plan."""
    plan = given.run.plan
    return run_phases(step.phases(plan.quantization, plan.dtype), step.start(given))


def run_alone(step: Step, run: "Run", out: Path, scratch: Path, video_format: str | None, comment: str) -> Output:
    """`Task.run` for a job of one step."""
    return run_step(step, StepRun(run, FinalEncode(out, video_format, step.media.fps, comment), out, scratch))
