"""A Transfer job's own phases, what they need, and what is lossy in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from backends.adapters.components import guardrail
from backends.adapters.components.chat_tokenizer import open_chat_tokenizer
from backends.adapters.contract import Context, Task
from backends.adapters.request import Request, given
from backends.adapters.resolver import Resolver
from backends.adapters.steps import StepRun
from backends.adapters.transfer import estimates
from backends.adapters.transfer.components import Components, find_components
from backends.adapters.transfer.config import PATCH, TEXT_TOKENS
from backends.adapters.transfer.job import TransferJob
from backends.adapters.transfer.request import TransferRequest
from backends.adapters.transfer.settings import check_mode, fill_in, is_guided
from backends.adapters.video.controls.clip import find_controls, find_estimator
from backends.adapters.video.controls.estimates import estimator_estimate
from backends.adapters.video.controls.task import ControlledTask, Spec, with_finishing
from backends.adapters.video.controls.timeline import open_source
from backends.engine.planning.demand import PhaseDemand
from backends.engine.weights import quantized
from backends.engine.weights.stored import TYPE_OF_DTYPE, Weights, paths_of
from backends.errors import BadInput
from backends.files import digest, fingerprint
from backends.media.images import image_size
from backends.media.video import check_format

if TYPE_CHECKING:
    from backends.adapters.transfer.pipeline import Pipeline
    from backends.engine.runtime import Phase

SYSTEM_PROMPT = "You are a helpful assistant who will provide prompts to an image generator."
PADDING = "<|endoftext|>"


def prepare(request: Request, context: Context) -> Task:
    """Checks a request, finds its files and fills in its defaults."""
    assert isinstance(request, TransferRequest)
    check_mode(request)
    check_format(request.format)
    resolver = Resolver(context)
    found = find_components(request, resolver)
    footage = open_source(request)
    request, notices = fill_in(request, footage, found.scheduler)
    notices += resolver.notices
    controls, control_notices = find_controls(request, footage, resolver, context.cache)
    is_video = request.stage == "video"
    if is_video and request.is_distilled and len(controls.starts) > 1:
        notices.append(
            "The distilled model was not trained to go on from one chunk to the next, so the joins may show."
        )
    if is_video and request.style_image and request.style_frame is None:
        image_size(request.style_image, "style_image")
    style_encoder = find_estimator(request, resolver, "style") if is_video and request.has_style else None
    token_ids, cuts = _tokenize(request, found)
    # A toy-sized checkpoint is not NVIDIA's model, so its licence does not apply.
    is_guarded = is_video and (not found.is_toy or context.guardrail is not None)
    guardrail_files = guardrail.downloads(context.find, context.guardrail) if is_guarded else []
    task = TransferTask(
        request=request,
        components=found,
        token_ids=token_ids,
        style_encoder=style_encoder,
        controls=controls,
        vae=found.vae,
        is_guarded=is_guarded,
        guardrail_double=context.guardrail,
        downloads=[*resolver.downloads, *guardrail_files],
        notices=[*notices, *control_notices, *cuts],
    )
    return with_finishing(task, context)


def _tokenize(request: TransferRequest, found: Components) -> tuple[list[list[int]], list[str]]:
    """Padded ids for the prompt and, with guidance, the negative prompt. Also returns notices."""
    texts = {"prompt": request.prompt}
    if is_guided(request):
        texts["negative prompt"] = given(request.negative_prompt)
    if found.folder is None:
        return [[] for _ in texts], []
    tokenizer = open_chat_tokenizer(found.folder / "tokenizer")
    prompts = []
    notices = []
    for name, text in texts.items():
        turns = (("system", SYSTEM_PROMPT), ("user", text))
        messages = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in turns]
        ids = tokenizer.encode(messages, opens_answer=False)
        if len(ids) > TEXT_TOKENS:
            notices.append(f"The {name} has {len(ids)} tokens; the model reads only the first {TEXT_TOKENS}.")
        prompts.append((ids + [tokenizer.id_of(PADDING)] * TEXT_TOKENS)[:TEXT_TOKENS])
    if max(map(max, prompts)) >= found.text_encoder.config.vocab_size:
        raise BadInput(f"The tokenizer in {found.folder} has more tokens than its text encoder. Download it again.")
    return prompts, notices


@dataclass(frozen=True, kw_only=True)
class TransferTask(TransferJob, ControlledTask):
    """Both a `Task` and a `Step`."""

    def require_tools(self) -> None:
        """Refuses a job on NVIDIA's weights without the guardrail."""
        if self.is_guarded:
            guardrail.require_package(self.guardrail_double, "This model's licence requires it.")

    def weights_key(self) -> str:
        """Identifies the weights."""
        found = self.components
        parts = {**self.nets.weights, "text": found.text_encoder.weights, "vae": found.vae.weights}
        files = {name: fingerprint(paths_of(weights)) for name, weights in parts.items()}
        has_style = self.request.has_style and self.request.stage == "video"
        # The blocks that stay on the card between jobs hold less without attention to an image.
        variant = [] if self.nets.attends_to_image or self.request.is_distilled else ["without image attention"]
        return digest(files, has_style, self.request.estimators, *variant)

    def lossy(self, quantization: str) -> Sequence[str]:
        """The quantized parts and the skipped passes."""
        if self.request.stage == "controls":
            return []
        others = {"text_encoder": self.components.text_encoder.weights, "vae": self.components.vae.weights}
        return [*quantized.lossy_parts(self._as_if_quantized(quantization) | others), *self.passes.lossy()]

    def preparing_phases(self, quantization: str, dtype: str) -> list[Spec]:
        """Read the style, quantize, and read the prompts."""
        type_name = TYPE_OF_DTYPE[dtype]
        text = self.components.text_encoder
        style = estimator_estimate("style", self.style_encoder, 2, type_name) if self.request.has_style else None
        pending = quantized.still_to_quantize(self.nets.quantizable(), quantization, self.controls.cache)
        quantizing = quantized.quantizing_estimate(pending, quantization) if pending else None
        texts = [self.text_path(ids, dtype) for ids in self.token_ids]
        is_cached = self.components.folder and all(path.exists() for path in texts)
        reading = estimates.text_estimate(text.config, text.weights, len(self.token_ids), type_name)
        return [
            Spec(style, lambda pipeline: pipeline.read_style()),
            Spec(quantizing, lambda pipeline: pipeline.quantize(), caches=digest(quantization, self.weights_key())),
            Spec(None if is_cached else reading, lambda pipeline: pipeline.read_prompts(), caches=digest(texts)),
        ]

    def denoise_estimate(self, quantization: str, type_name: str) -> PhaseDemand:
        """Over all chunks."""
        nets = self.nets.replacing(self._as_if_quantized(quantization))
        grid = self.controls.chunk.token_grid(self.vae.config, PATCH)
        passes = self.passes
        total = len(self.controls.starts) * passes.total
        has_style = self.request.has_style

        def rehearse(phase: "Phase") -> None:
            from backends.adapters.transfer.transformer import rehearse_pass  # Imports torch.

            rehearse_pass(phase, nets, grid, len(self.token_ids), has_style)

        estimate = estimates.denoise_estimate(nets, math.prod(grid), total, has_style, type_name, passes.skips_steps)
        return replace(estimate, rehearse=rehearse)

    def start(self, given: StepRun) -> "Pipeline":
        """Imports torch."""
        from backends.adapters.transfer.pipeline import Pipeline

        return Pipeline(self, given)

    def _as_if_quantized(self, quantization: str) -> dict[str, Weights]:
        return {name: quantized.as_if_quantized(part, quantization) for name, part in self.nets.quantizable().items()}
