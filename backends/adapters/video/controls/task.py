"""The phases of a controlled job, and what the page and a batch may make of one without the card."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.chain import Chain
from backends.adapters.components import guardrail
from backends.adapters.contract import Context, Output, Task
from backends.adapters.phases import Phases, PhaseSpec, Rounds, estimates_of
from backends.adapters.reductions import Reduction, fewer_frames
from backends.adapters.request import given
from backends.adapters.steps import Media, StepRun, run_alone
from backends.adapters.video.controls import estimates
from backends.adapters.video.controls.frame_map import Placement
from backends.adapters.video.controls.frames import framing_of, plain_frames, source_frames, store_plain
from backends.adapters.video.controls.job import ControlledJob
from backends.adapters.video.controls.outputs import source_sound
from backends.adapters.video.finishing.assembly import finished
from backends.engine.planning.demand import PhaseDemand
from backends.engine.vae.estimates import decode_estimate, encode_estimate
from backends.engine.weights.stored import TYPE_OF_DTYPE
from backends.files import digest
from backends.media.video import Frame

if TYPE_CHECKING:
    from backends.adapters.video.controls.pipeline import ControlledPipeline
    from backends.engine.runtime import Run

Spec = PhaseSpec[Any]
PHASE_LABELS = {
    "controls": "Making the controls",
    "depth": "Estimating depth",
    "detect": "Finding the objects",
    "track": "Following the objects",
}


@dataclass(frozen=True, kw_only=True)
class ControlledTask(ControlledJob, ABC):
    """Both a `Task` and a `Step`. A family adds the phases that need its own networks."""

    @abstractmethod
    def preparing_phases(self, quantization: str, dtype: str) -> list[Spec]:
        """Those that come once, between the controls and the first chunk."""

    @abstractmethod
    def denoise_estimate(self, quantization: str, type_name: str) -> PhaseDemand:
        """Over all chunks."""

    @abstractmethod
    def weights_key(self) -> str:
        """Identifies the weights."""

    @abstractmethod
    def lossy(self, quantization: str) -> Sequence[str]:
        """The quantized parts and the skipped passes."""

    @abstractmethod
    def require_tools(self) -> None:
        """Refuses a guarded job without the guardrail."""

    @abstractmethod
    def start(self, given: StepRun) -> "ControlledPipeline":
        """Imports torch."""

    @property
    def media(self) -> Media:
        controls = self.controls
        width, height = Placement.of(framing_of(controls.request, controls.source), controls.request.source_size).size
        return Media(width, height, controls.frames, given(controls.request.fps), source_sound(controls) is not None)

    def phases(self, quantization: str, dtype: str) -> Phases[Any]:
        """Check the prompt, make the controls, then encode, denoise and decode each chunk, and write the files."""
        type_name = TYPE_OF_DTYPE[dtype]
        finishing = estimates.finish_estimate(self.controls)
        if self.controls.request.stage == "controls":
            return [*self._controls(type_name), Spec(finishing, lambda pipeline: pipeline.write_controls())]
        checking = [Spec(guardrail.text_estimate(), lambda pipeline: pipeline.check_text())] if self.is_guarded else []
        return [
            *checking,
            *self._controls(type_name),
            *self.preparing_phases(quantization, dtype),
            Rounds(lambda pipeline: pipeline.each_chunk(), self._of_a_chunk(quantization, type_name)),
            Spec(finishing, lambda pipeline: pipeline.write_result()),
        ]

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        """The estimates of its phases."""
        return estimates_of(self.phases(quantization, dtype))

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        """Runs it as a job of its own."""
        return run_alone(self, run, out, scratch, self.controls.video_format, self.controls.request.tag)

    def _controls(self, type_name: str) -> list[Spec]:
        controls = self.controls
        missing = controls.signals.to_make()

        def estimating(phase: str, pictures: int, run: Callable[[Any], None]) -> Spec:
            estimator = estimates.ESTIMATES[phase][0]
            made = [signal.folder for signal in missing if estimator in signal.estimators]
            if not made:
                return Spec(None, run)
            folder = controls.estimators[estimator]
            estimate = estimates.estimator_estimate(phase, folder, len(made) * pictures, type_name)
            return Spec(estimate, run, caches=digest(phase, made))

        plain = estimates.controls_estimate(missing, controls.chunk.width * controls.chunk.height, controls.frames)
        plain_key = digest([signal.folder for signal in missing if not signal.estimators])
        return [
            Spec(plain, lambda pipeline: pipeline.make_controls(), caches=plain_key),
            estimating("depth", controls.frames, lambda pipeline: pipeline.estimate_depth()),
            estimating("detect", 1, lambda pipeline: pipeline.detect()),
            estimating("track", controls.frames, lambda pipeline: pipeline.track()),
        ]

    def _of_a_chunk(self, quantization: str, type_name: str) -> list[Spec]:
        chunk = self.controls.chunk
        count = len(self.controls.starts)
        sizes = self.vae.config, self.vae.weights, chunk.frames, chunk.height, chunk.width, type_name
        encoding = estimates.repeated(encode_estimate(*sizes), count, len(self.controls.signals.controls))
        denoising = replace(self.denoise_estimate(quantization, type_name), rounds=count)
        decoding = estimates.repeated(decode_estimate(*sizes, is_saved=False), count)
        specs = [
            Spec(encoding, lambda pipeline: pipeline.encode()),
            Spec(denoising, lambda pipeline: pipeline.denoise()),
            Spec(decoding, lambda pipeline: pipeline.decode()),
        ]
        if self.is_guarded:
            checking = guardrail.frames_estimate(self.controls.frames, chunk.height, chunk.width, calls=count)
            specs.append(Spec(replace(checking, rounds=count), lambda pipeline: pipeline.check_frames()))
        return specs


def with_finishing(task: ControlledTask, context: Context) -> Task:
    """Followed by what its `finish` asks for. The frame map then describes the finished clip."""
    whole = finished(task, context) if task.request.stage == "video" else task
    if not isinstance(whole, Chain):
        return whole
    first, *others = whole.links
    return replace(whole, links=(replace(first, step=replace(task, delivered=whole.media)), *others))


def _controlled(task: Task) -> ControlledJob | None:
    step = task.links[0].step if isinstance(task, Chain) else task
    return step if isinstance(step, ControlledJob) else None


def work_ahead(task: Task) -> None:
    """Makes the controls that need no GPU, if the task has any."""
    if job := _controlled(task):
        for signal in job.controls.signals.to_make():
            if not signal.estimators:
                store_plain(job.controls, signal, lambda _: None)


def instant_previews(task: Task) -> tuple[dict[str, Frame], bool]:
    """The first frame of the "source" and of each signal that needs no estimator, and whether that is all of them."""
    controls = given(_controlled(task)).controls
    request = controls.request
    named = controls.signals.named()
    pictures = {"source": next(source_frames(request, controls.source))} if request.video else {}
    for name, signal in named.items():
        if not signal.estimators:
            pictures[name] = next(plain_frames(request, controls.source, signal))
    return pictures, named.keys() <= pictures.keys()


def lower_resolutions(
    request: Mapping[str, Any], sizes: Mapping[str, Sequence[tuple[int, int]]]
) -> Iterator[Reduction]:
    """The classes in `sizes` that are smaller than a filled-in request, largest first."""
    area = request["width"] * request["height"]
    areas = {name: wide[0] * wide[1] for name, (wide, *_) in sizes.items()}
    for name in sorted(areas, key=lambda name: -areas[name]):
        if areas[name] < area:
            fields = {"resolution": name, "width": None, "height": None}
            yield Reduction(fields, f"resolution {name}", areas[name] / area)


def shorter_chunks(request: Mapping[str, Any]) -> Iterator[Reduction]:
    """For a filled-in request."""
    return fewer_frames(request, "chunk_frames", "chunks of {} frames")
