"""A checked Transfer request: its phases, what they need, and what is lossy in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backends.adapters.components import guardrail
from backends.adapters.components.chat_tokenizer import open_chat_tokenizer
from backends.adapters.contract import Context, Download, Output, Task
from backends.adapters.request import Request, given
from backends.adapters.transfer import estimates
from backends.adapters.transfer.components import Components, Finder
from backends.adapters.transfer.config import PATCH, TEXT_TOKENS
from backends.adapters.transfer.request import TransferRequest
from backends.adapters.transfer.settings import check_mode, fill_in, schedule_of
from backends.adapters.transfer.signals import Signals, find_signals
from backends.adapters.transfer.timeline import Track, chunk_starts, open_source, source_track
from backends.adapters.transfer.weights import MAIN, Nets
from backends.adapters.video import passes_of
from backends.adapters.video.clip import Clip
from backends.engine.planning.demand import PhaseDemand
from backends.engine.sampling.passes import Passes
from backends.engine.sampling.schedule import Schedule
from backends.engine.vae.estimates import decode_estimate, encode_estimate
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, paths_of
from backends.errors import BadInput
from backends.files import digest, fingerprint
from backends.media.images import image_size
from backends.media.video import check_format

if TYPE_CHECKING:
    from backends.engine.runtime import Run

TEXT_CACHE_VERSION = 1
SYSTEM_PROMPT = "You are a helpful assistant who will provide prompts to an image generator."
PADDING = "<|endoftext|>"


def prepare(request: Request, context: Context) -> "TransferTask":
    assert isinstance(request, TransferRequest)
    check_mode(request)
    check_format(request.format)
    finder = Finder(request, context)
    found, footage = finder.components(), open_source(request)
    request, notices = fill_in(request, footage, found.scheduler)
    source, more = source_track(request, footage)
    estimator = cache(finder.estimator)
    signals = find_signals(request, source, context.cache, estimator)
    names = [name for signal in signals.all() for name in signal.estimators]
    if request.stage == "video" and (request.style_image or request.style_frame is not None):
        names.append("style")
        if request.style_frame is None:
            image_size(given(request.style_image), "style_image")
    estimators = {name: estimator(name) for name in names}
    token_ids, cuts = _tokenize(request, found)
    return TransferTask(
        request, found, source.only(request.frame), signals, estimators, token_ids, context.cache,
        context.guardrail, finder.downloads, [*notices, *more, *cuts],
    )  # fmt: skip


def work_ahead(task: Task) -> None:
    """Makes the controls that need no GPU."""
    from backends.adapters.transfer import controls  # Imports OpenCV.

    assert isinstance(task, TransferTask)
    for signal in task.signals.to_make():
        if not signal.estimators:
            controls.store(signal, partial(controls.plain_frames, task.request, task.source, signal), 1, lambda _: None)


def _tokenize(request: TransferRequest, found: Components) -> tuple[list[list[int]], list[str]]:
    """Ids for the prompt and, with guidance, the negative prompt. diffusers switches guidance off up to 1."""
    is_guided = given(request.guidance) > (1 if request.recipe == "diffusers" else 0)
    texts = dict([("prompt", request.prompt), ("negative prompt", given(request.negative_prompt))][: 1 + is_guided])
    if found.folder is None:
        return [[] for _ in texts], []
    tokenizer, prompts, notices = open_chat_tokenizer(found.folder / "tokenizer"), [], []
    for name, text in texts.items():
        turns = (("system", SYSTEM_PROMPT), ("user", text))
        ids = tokenizer.encode(
            [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in turns], False
        )
        if len(ids) > TEXT_TOKENS:
            notices.append(f"The {name} has {len(ids)} tokens; the model reads only the first {TEXT_TOKENS}.")
        prompts.append((ids + [tokenizer.id_of(PADDING)] * TEXT_TOKENS)[:TEXT_TOKENS])
    if max(map(max, prompts)) >= found.text_encoder.config.vocab_size:
        raise BadInput(f"The tokenizer in {found.folder} has more tokens than its text encoder. Download it again.")
    return prompts, notices


@dataclass(frozen=True)
class TransferTask:
    request: TransferRequest
    components: Components
    source: Track
    signals: Signals
    estimators: dict[str, Path | None]
    """The folders of those that it needs; None before a download."""
    token_ids: list[list[int]]
    cache: Path
    guardrail_double: Callable[[], Any] | None
    downloads: Sequence[Download]
    notices: Sequence[str]

    @property
    def clip(self) -> Clip:
        """One chunk."""
        return Clip(given(self.request.width), given(self.request.height), given(self.request.chunk_frames))

    @property
    def starts(self) -> range:
        return chunk_starts(len(self.source.picks), self.clip.frames, given(self.request.overlap))

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.request, self.components.scheduler)

    @property
    def passes(self) -> Passes:
        """One chunk's. The distilled model's steps follow no trend that a skipped one could go on with."""
        request = self.request.model_copy(update={"speed": "exact"}) if self.request.is_distilled else self.request
        return passes_of(request, self.schedule, [len(self.token_ids)])

    @property
    def has_style(self) -> bool:
        return "style" in self.estimators

    @property
    def is_guarded(self) -> bool:
        """A toy-sized checkpoint is not NVIDIA's model, so its licence does not apply."""
        return self.request.stage == "video" and (not self.components.is_toy or self.guardrail_double is not None)

    @property
    def nets(self) -> Nets:
        found = self.components
        controls = {name: net.weights for name, net in found.controlnets.items()}
        return Nets(found.transformer.config, {MAIN: found.transformer.weights} | controls)

    def text_path(self, ids: list[int], dtype: str) -> Path:
        text = self.components.text_encoder
        key = digest(TEXT_CACHE_VERSION, fingerprint(paths_of(text.weights)), text.config.model_dump(), dtype, ids)
        return self.cache / "prompts" / f"{key}.safetensors"

    def require_tools(self) -> None:
        if self.is_guarded:
            guardrail.require_package(self.guardrail_double, "This model's licence requires it.")

    def weights_key(self) -> str:
        found = self.components
        parts = {**self.nets.weights, "text": found.text_encoder.weights, "vae": found.vae.weights}
        files = {name: fingerprint(paths_of(weights)) for name, weights in parts.items()}
        return digest(files, self.has_style, self.request.estimators)

    def demands(self, quantization: str, dtype: str) -> Sequence[PhaseDemand]:
        pixels, frames = self.clip.width * self.clip.height, len(self.source.picks)
        missing = self.signals.to_make()
        phases = [guardrail.demand("check_text")] if self.is_guarded else []
        phases.append(estimates.controls_estimate(missing, pixels, frames))
        for name, (estimator, *_) in estimates.ESTIMATES.items():
            if uses := sum(estimator in signal.estimators for signal in missing) + (name == "style" and self.has_style):
                pictures = uses * (frames if name in ("depth", "track") else 1)
                phases.append(
                    estimates.estimator_estimate(name, self.estimators[estimator], pictures, TYPE_OF_DTYPE[dtype])
                )
        if self.request.stage == "video":
            phases += self._generating(quantization, dtype)
        outputs = 1 + len(self.signals.controls) * self.request.export_controls / 2 + 3 * self.request.deflicker
        size = math.prod(self.source.footage.size) if self.request.source_size else 0
        return [*phases, estimates.finish_estimate(max(pixels, size), frames * outputs, given(self.request.overlap))]

    def _generating(self, quantization: str, dtype: str) -> list[PhaseDemand]:
        found, clip, type_name, chunks = self.components, self.clip, TYPE_OF_DTYPE[dtype], len(self.starts)
        parts, phases = self.nets.quantizable(), []
        if pending := quantized.still_to_quantize(parts, quantization, self.cache):
            phases.append(quantized.quantizing_estimate(pending, quantization))
        if self.downloads or not all(self.text_path(ids, dtype).exists() for ids in self.token_ids):
            phases.append(
                estimates.text_estimate(
                    found.text_encoder.config, found.text_encoder.weights, len(self.token_ids), type_name
                )
            )
        nets = self.nets.replacing(
            {name: quantized.as_if_quantized(part, quantization) for name, part in parts.items()}
        )
        sizes = found.vae.config, found.vae.weights, clip.frames, clip.height, clip.width, type_name
        tokens, passes = math.prod(clip.token_grid(found.vae.config, PATCH)), self.passes
        denoise = estimates.denoise_estimate(
            nets, tokens, chunks * passes.total, self.has_style, type_name, passes.skips_steps
        )
        phases += [
            estimates.repeated(encode_estimate(*sizes), chunks, len(found.controlnets)),
            replace(denoise, rounds=chunks),
            estimates.repeated(decode_estimate(*sizes, is_saved=False), chunks),
        ]
        return [*phases, guardrail.demand("check_frames")] if self.is_guarded else phases

    def lossy(self, quantization: str) -> Sequence[str]:
        parts = {name: quantized.as_if_quantized(part, quantization) for name, part in self.nets.quantizable().items()}
        others = {"text_encoder": self.components.text_encoder.weights, "vae": self.components.vae.weights}
        return [*quantized.lossy_parts(parts | others), *self.passes.lossy()] if self.request.stage == "video" else []

    def run(self, run: "Run", out: Path, scratch: Path) -> Output:
        from backends.adapters.transfer.pipeline import generate  # Imports torch.

        return generate(self, run, out, scratch)
