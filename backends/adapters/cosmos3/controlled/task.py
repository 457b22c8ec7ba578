"""The phases of Cosmos 3's video to video."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from backends.adapters.contract import Context
from backends.adapters.cosmos3 import prompts
from backends.adapters.cosmos3.components import find_components
from backends.adapters.cosmos3.controlled.job import ControlledCosmosJob
from backends.adapters.cosmos3.controlled.settings import check_controls, fill_in, is_guided
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.settings import with_negative_prompt
from backends.adapters.cosmos3.task import TowerTask, all_downloads
from backends.adapters.request import given
from backends.adapters.resolver import Resolver
from backends.adapters.steps import StepRun
from backends.adapters.video.clip import Clip
from backends.adapters.video.controls.clip import find_controls
from backends.adapters.video.controls.task import ControlledTask
from backends.adapters.video.controls.timeline import open_source
from backends.engine.planning.demand import PhaseDemand
from backends.media.video import check_format

if TYPE_CHECKING:
    from backends.adapters.cosmos3.controlled.pipeline import Pipeline


def prepare_controlled(request: CosmosRequest, context: Context) -> "ControlledCosmosTask":
    """Checks a request with `controls`, finds its files and fills in its defaults."""
    check_controls(request)
    check_format(request.format)
    resolver = Resolver(context)
    found = find_components(request, context, resolver)
    footage = open_source(request)
    request, notices = fill_in(request, footage, found)
    notices += resolver.notices
    token_ids: list[list[int]] = [[]]
    if request.stage == "video":
        request, prompt_notices = with_negative_prompt(request, is_guided(request), found, context, resolver)
        notices += prompt_notices
        texts = prompts.control_texts(
            request, Clip(given(request.width), given(request.height), given(request.chunk_frames))
        )
        token_ids = prompts.token_ids(texts, is_guided(request), found, is_final=not resolver.downloads)
    controls, control_notices = find_controls(request, footage, resolver, context.cache)
    is_guarded = request.guardrail and request.stage == "video"
    return ControlledCosmosTask(
        request=request,
        components=found,
        token_ids=token_ids,
        cache=context.cache,
        controls=controls,
        vae=found.vae,
        is_guarded=is_guarded,
        guardrail_double=context.guardrail,
        downloads=all_downloads(resolver, context, is_guarded),
        notices=[*notices, *control_notices, *request.ignored_notices],
    )


@dataclass(frozen=True, kw_only=True)
class ControlledCosmosTask(ControlledCosmosJob, TowerTask, ControlledTask):
    """Both a `Task` and a `Step`."""

    def denoise_estimate(self, quantization: str, type_name: str) -> PhaseDemand:
        """Over all chunks."""
        return self.tower_estimate(quantization, type_name, rounds=len(self.controls.starts))

    def start(self, given: StepRun) -> "Pipeline":
        """Imports torch."""
        from backends.adapters.cosmos3.controlled.pipeline import Pipeline

        return Pipeline(self, given)
