"""What all finishing steps share: one phase, through which a clip's frames stream."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from backends.adapters.contract import Download, Output
from backends.adapters.phases import PhaseSpec
from backends.adapters.steps import Media, StepRun
from backends.adapters.video.finishing.methods import Method
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.work import Work
from backends.media.frame_store import READING_THREADS
from backends.media.sound import Sound, extract_sound
from backends.media.video import CODECS, WAITING_FRAMES, Frame

if TYPE_CHECKING:
    from backends.engine.runtime import Phase

Frames = Generator[Frame, None, None]
READING_COST = 0.1
STORING_COST = 0.25
ENCODING_COST = 0.6
"""Each for one pixel, in the unit of `Work.saved_pixels`."""
ENCODER_BYTES = 250
"""For each pixel of a frame: x264's reference frames and its look ahead."""
NO_METHOD: Method[Any] = Method("")


@dataclass(frozen=True)
class Turn:
    """One run of a step."""

    given: StepRun
    phase: "Phase"
    first: int
    """The frames before this one are left from an interrupted run."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What the step finds out, for `result.json`."""


@dataclass(frozen=True, kw_only=True)
class FinishingStep:
    """A `Step`. By itself it changes no frame, and serves to encode a clip or to give it a soundtrack."""

    name: ClassVar[str] = "export"
    source: Media
    method: Method[Any] = NO_METHOD
    soundtrack: Sound | None = None
    """It takes the place of the clip's own sound."""
    encodes: str | None = None
    """The video format, if this is the job's last step."""

    @property
    def media(self) -> Media:
        return replace(self.made, has_sound=True) if self.soundtrack else self.made

    @property
    def made(self) -> Media:
        """What it makes of its source, before any soundtrack."""
        return self.source

    @property
    def notices(self) -> Sequence[str]:
        return self.method.notices

    @property
    def downloads(self) -> Sequence[Download]:
        return self.method.downloads

    def require_tools(self) -> None:
        """ffmpeg is asked for when the request is checked."""

    def weights_key(self) -> str:
        """Identifies its network, if it has one."""
        return self.method.weights_key()

    def lossy(self, quantization: str) -> Sequence[str]:
        """Its networks are too small to be quantized."""
        return ()

    def phases(self, quantization: str, dtype: str) -> list[PhaseSpec[StepRun]]:
        """Its one phase."""
        estimate = self.estimate(dtype)
        setups = tuple(map(self._with_reading_and_writing, estimate.setups))
        return [PhaseSpec(replace(estimate, setups=setups), self._run)]

    def start(self, given: StepRun) -> StepRun:
        """It keeps nothing between phases, so it needs no pipeline."""
        return given

    def estimate(self, dtype: str) -> PhaseDemand:
        """Of its own work, without the reading and writing of frames."""
        return PhaseDemand.of_nothing(self.name)

    def frames(self, turn: Turn) -> Frames:
        """Those that it makes, from `turn.first` on."""
        yield from turn.given.source.frames(turn.first)

    def sound_from(self, own: Sound) -> Sound | None:
        """What becomes of the clip's own sound."""
        return own

    def _with_reading_and_writing(self, setup: Setup) -> Setup:
        read = pixels_of(self.source)
        written = pixels_of(self.media)
        is_compressed = self.encodes in CODECS
        cost = READING_COST * read * self.source.frames
        cost += (ENCODING_COST if is_compressed else STORING_COST) * written * self.media.frames
        ram_bytes = 3 * (3 * READING_THREADS * read + 2 * WAITING_FRAMES * written)
        ram_bytes += ENCODER_BYTES * written if is_compressed else 0
        return replace(setup, ram_bytes=setup.ram_bytes + ram_bytes, work=setup.work + Work(saved_pixels=cost))

    def _run(self, given: StepRun) -> Output:
        media = self.media
        sound = self.soundtrack or (given.source.sound and self.sound_from(given.source.sound))
        with given.run.phase(self.name) as phase:
            turn = Turn(given, phase, given.sink.done)
            with closing(self.frames(turn)) as frames:
                files = given.sink.write(_reported(frames, turn, media.frames), sound, turn.first)
            if sound and self.encodes == "png":
                files = [files[0], extract_sound(sound, given.out / "sound.wav")]
        finished = {"width": media.width, "height": media.height, "frames": media.frames, "fps": media.fps}
        return Output(files, dict, facts=turn.facts | {"finished": finished})


def pixels_of(media: Media) -> int:
    """In one frame."""
    return media.width * media.height


def _reported(frames: Iterator[Frame], turn: Turn, count: int) -> Iterator[Frame]:
    for index, frame in enumerate(frames, turn.first):
        turn.phase.report(index / count, f"frame {index + 1} of {count}")
        yield frame
