"""A checked Cosmos 3 request with its files, and what follows from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.adapters.contract import Download
from backends.adapters.cosmos3.actions.clip import ActionClip
from backends.adapters.cosmos3.components import Components
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.sequence import TokenSequence
from backends.adapters.cosmos3.settings import CONTINUED_FRAMES, recipe_of
from backends.adapters.request import given
from backends.adapters.video import passes_of
from backends.adapters.video.clip import Clip
from backends.engine.sampling.passes import Passes
from backends.engine.sampling.schedule import Schedule, make_schedule
from backends.engine.weights.stored import Weight, paths_of
from backends.files import digest, fingerprint

TEXT_CACHE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class CosmosJob:
    """What every mode has."""

    request: CosmosRequest
    components: Components
    token_ids: list[list[int]]
    cache: Path
    is_guarded: bool
    guardrail_double: Callable[[], Any] | None
    downloads: Sequence[Download]
    notices: Sequence[str]

    @property
    def sequence(self) -> TokenSequence:
        """One clip's or one chunk's."""
        raise NotImplementedError

    @property
    def schedule(self) -> Schedule:
        request = self.request
        found = self.components
        # The reference pipeline's switch for NVIDIA's own schedule, which its video to video does not read.
        is_native = found.index.get("use_native_flow_schedule") and not request.controls
        solver = "unipc" if is_native else recipe_of(request.model, request.recipe)["solver"]
        return make_schedule(solver, given(request.steps), given(request.shift), found.scheduler)

    @property
    def prompt_passes(self) -> Passes:
        """As the solver sees them: one for each prompt that a step reads."""
        return passes_of(self.request, self.schedule, [len(self.token_ids)])

    @property
    def passes(self) -> Passes:
        """With the pass of control guidance, which every step that runs at all takes."""
        passes = self.prompt_passes
        if self.sequence.control_guidance == 1:
            return passes
        of_steps = tuple(count + 1 if count else 0 for count in passes.of_steps)
        return Passes(of_steps, tuple(count + 1 for count in passes.in_full))

    def tower_weights(self, tower: int) -> dict[str, Weight]:
        """Those of its layers."""
        model = self.components.transformer
        return {name: model.weights[name] for layer in model.config.block_names(tower) for name in layer.values()}

    def text_path(self, ids: list[int], dtype: str) -> Path:
        """Where the text tower's keys and values for these ids are cached."""
        model = self.components.transformer
        key = digest(TEXT_CACHE_VERSION, fingerprint(paths_of(model.weights)), model.config.text_identity, dtype, ids)
        return self.cache / "text-towers" / f"{key}.safetensors"


@dataclass(frozen=True, kw_only=True)
class ClipJob(CosmosJob):
    """An image or one clip, with or without sound and actions."""

    actions: ActionClip | None = None
    carried_frames: int = 0
    """Of the shot before, in a film."""

    @property
    def given_frames(self) -> int:
        """The VAE is causal, so only these are encoded, not a whole clip."""
        if self.actions:
            return self.actions.given_frames
        return CONTINUED_FRAMES if self.request.video or self.carried_frames else int(self.request.image is not None)

    @property
    def canvas(self) -> Clip:
        """What the given frames are encoded at."""
        clip = self.request.clip
        return Clip(*self.actions.canvas, clip.frames) if self.actions else clip

    @property
    def sequence(self) -> TokenSequence:
        clip = self.request.clip
        sound = self.components.sound
        seconds = clip.frames / given(self.request.fps)
        return TokenSequence(
            clip.latent_shape(self.components.vae.config),
            sound_frames=-(-int(seconds * sound.config.sample_rate) // sound.config.hop) if sound else 0,
            actions=self.actions.count if self.actions else 0,
        )
