"""The phases of the two towers, which every mode's pipeline runs."""

from collections.abc import Callable, Sequence

from torch import Tensor

from backends.adapters.cosmos3.conditions import Conditions
from backends.adapters.cosmos3.config import GENERATION
from backends.adapters.cosmos3.job import CosmosJob
from backends.adapters.cosmos3.text_tower import text_keys_and_values
from backends.adapters.cosmos3.transformer import load_generation_tower
from backends.adapters.request import given
from backends.adapters.video.held import HeldFrames
from backends.engine.prompt_cache import read_prompts
from backends.engine.runtime import Phase, Run
from backends.engine.sampling.solver import Solver


class Towers:
    def __init__(self, job: CosmosJob, run: Run) -> None:
        self._job = job
        self._run = run
        self._config = job.components.transformer.config
        self._weights = job.components.transformer.weights | job.components.action_heads
        self.texts: Sequence[Tensor] = ()

    def quantize(self) -> None:
        """Gets the generation tower's weights under the plan's quantization."""
        self._weights |= self._run.quantized({"tower": self._job.tower_weights(GENERATION)})["tower"]

    def read_prompts(self) -> None:
        """From the cache, or through the text tower."""
        job = self._job

        def compute(phase: Phase, prompts: list[list[int]]) -> list[dict[str, Tensor]]:
            made = text_keys_and_values(phase, self._config, self._weights, prompts)
            return [{"keys_and_values": each} for each in made]

        entries = read_prompts(self._run, job.token_ids, lambda ids: job.text_path(ids, self._run.plan.dtype), compute)
        self.texts = [entry["keys_and_values"] for entry in entries]

    def denoise(
        self, phase: Phase, solver: Solver, conditions: Conditions, held: HeldFrames, show: Callable[[Tensor], object]
    ) -> None:
        """Takes the solver through its remaining steps. The held frames start clean, and so never move."""
        if not solver.done:
            solver.latents = held.put_into(solver.latents)
        steps = range(len(solver.schedule.timesteps))
        with load_generation_tower(phase, self._config, self._weights, conditions) as tower:
            predict = held.holding(tower.predict, held.put_into(solver.latents))
            solver.advance(phase, steps, predict, given(self._job.request.guidance), show)
