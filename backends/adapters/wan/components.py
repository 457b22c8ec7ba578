"""Finds a request's weights: its own files first, then its checkpoint's, then its model's default ones."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from backends.adapters.components.component import Component, ConfigT
from backends.adapters.components.file_names import named_expert
from backends.adapters.components.wan_vae import open_vae
from backends.adapters.contract import Context, Download
from backends.adapters.resolver import Resolver, own_file
from backends.adapters.wan import catalogue, identify
from backends.adapters.wan.checkpoint import EXPERTS, Checkpoint, hub_patterns, open_checkpoint
from backends.adapters.wan.config import TextConfig
from backends.adapters.wan.experts import LEVELS, Experts, check_experts
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.variants import VARIANTS
from backends.engine.vae.config import VaeConfig
from backends.engine.weights.reader import open_weights
from backends.errors import BadInput
from backends.files import fingerprint, read_json_object

# What the official folders hold, to plan with before they are downloaded.
FOLDER_TYPES = {"text_encoder": "BF16", "vae": "F32", "transformer": "F32", "transformer_2": "F32"}
PART_NAMES = {"text_encoder": "text encoder", "vae": "VAE"}


@dataclass
class Components:
    experts: Experts
    """Those that run. Both may be one file."""
    text_encoder: Component[TextConfig]
    vae: Component[VaeConfig]
    tokenizer: Path | None
    """None when the text encoder's file holds it."""
    boundary: float | None
    """None where `experts` has one entry."""
    scheduler: dict[str, Any] | None
    downloads: list[Download] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Source:
    path: Path | None
    """None until it is downloaded."""
    config: Path | None = None
    type_name: str = ""
    """What a download's matrices will be stored as."""


def find_components(request: WanRequest, context: Context) -> Components:
    """Opens and checks the header of every network that the request needs."""
    finder = _Finder(request, context)
    experts = finder.experts()
    vae = finder.vae()
    text = finder.text_encoder()
    for expert in experts.values():
        if expert.config.text_dim != text.config.hidden_size:
            raise BadInput(
                f"{text.file.path if text.file else 'The default text encoder'} is {text.config.hidden_size} wide, but "
                f'the transformer needs {expert.config.text_dim}. Name its own in "files.text_encoder".',
                field="files.text_encoder",
            )
    scheduler = finder.scheduler()
    tokenizer = finder.tokenizer(text)
    notices = list(dict.fromkeys(finder.notices))
    return Components(experts, text, vae, tokenizer, finder.boundary(), scheduler, finder.resolver.downloads, notices)


def _opened(
    open_network: Callable[..., Component[ConfigT]], path: Path, config: Path | None, *arguments: Hashable
) -> Component[ConfigT]:
    """Checked once while its files are unchanged: each shot of a film, and each change of a form, asks again."""
    identity = (open_weights(path), fingerprint([config] if config else []))
    return _checked(open_network, identity, path, config, *arguments)


@lru_cache(maxsize=16)
def _checked(open_network: Callable[..., Component[Any]], _identity: Hashable, *arguments: Hashable) -> Component[Any]:
    return open_network(*arguments)


class _Finder:
    def __init__(self, request: WanRequest, context: Context) -> None:
        self.request = request
        self.variant = VARIANTS[request.model]
        self.context = context
        self.resolver = Resolver(context)
        self.notices = self.resolver.notices
        self.running = self.variant.experts
        if len(self.running) == 2 and request.boundary in (0, 1):
            self.running = ("transformer_2",) if request.boundary == 1 else ("transformer",)
        self.own: dict[str, Path] = {name: own_file(path, f"files.{name}") for name, path in request.files if path}
        self.checkpoint = self._checkpoint()

    def experts(self) -> Experts:
        self._share_a_merge()
        self._note_unused_parts()
        experts = {}
        for name in self.running:
            source = self._source(name)
            if source.path is None:
                config = self.variant.transformer
                experts[name] = Component(config, catalogue.stand_ins(config.shapes(), source.type_name))
            else:
                experts[name] = _opened(identify.open_transformer, source.path, source.config, self.variant, name)
                self.notices += identify.transformer_notices(experts[name], self.variant)
        if len(self.variant.experts) == 2:
            self.notices += check_experts(experts)
        elif file := experts["transformer"].file:
            self._note_half_a_model(file.path)
        return experts

    def vae(self) -> Component[VaeConfig]:
        source = self._source("vae")
        if source.path is None:
            return Component(self.variant.vae, {})
        model = self.variant
        return _opened(open_vae, source.path, source.config, model.name, model.vae_name, self.request.needs_encoder)

    def text_encoder(self) -> Component[TextConfig]:
        source = self._source("text_encoder")
        if source.path is None:
            return Component(self.variant.text, catalogue.stand_ins(self.variant.text.shapes(), source.type_name))
        return _opened(identify.open_text_encoder, source.path, source.config)

    def tokenizer(self, text: Component[TextConfig]) -> Path | None:
        if self.checkpoint and self.checkpoint.tokenizer:
            return self.checkpoint.tokenizer
        if text.file is None or "spiece_model" in text.file.weights or "tokenizer.ggml.tokens" in text.file.metadata:
            return None
        if self.checkpoint and self.checkpoint.is_diffusers:
            raise BadInput(f"{self.checkpoint.path} lacks tokenizer/tokenizer.json. Download the checkpoint again.")
        return self.resolver.published(catalogue.TOKENIZER)

    def scheduler(self) -> dict[str, Any] | None:
        if self.checkpoint is None or self.request.recipe != "diffusers":
            return None
        if self.checkpoint.is_diffusers and not self.checkpoint.scheduler:
            raise BadInput(
                f"{self.checkpoint.path} lacks scheduler/scheduler_config.json. Download it, or use another recipe."
            )
        return read_json_object(self.checkpoint.scheduler) if self.checkpoint.scheduler else None

    def boundary(self) -> float | None:
        if len(self.running) == 1:
            return None
        saved = self.checkpoint.boundary if self.checkpoint and self.request.recipe == "diffusers" else None
        return next(each for each in (self.request.boundary, saved, self.variant.boundary) if each is not None)

    def _checkpoint(self) -> Checkpoint | None:
        path = self.variant.folder
        if named := self.request.checkpoint:
            needed = (*self.running, "text_encoder", "vae")
            patterns = hub_patterns(named, needed, list(self.own), len(self.variant.experts) == 2)
            path = self.resolver.checkpoint(named, patterns, may_be_file=True)
        return open_checkpoint(path) if path else None

    def _share_a_merge(self) -> None:
        """A lone transformer that is a merge of both experts also takes the place of the other."""
        named = [name for name in EXPERTS if name in self.own]
        if len(named) != 1 or len(self.variant.experts) == 1:
            return
        path = self.own[named[0]]
        [other] = set(EXPERTS) - set(named)
        said = named_expert(path)
        is_all_in_one = not (said or self.request.checkpoint) and len(identify.networks_in(open_weights(path))) > 1
        if is_all_in_one or (said and said.expert == "both"):
            self.own[other] = path
            if not is_all_in_one:
                self.notices.append(f"{path.name} is taken for a merge of both experts, going by its name.")
        elif other in self.running and not (said and named[0] in self.running):
            self.notices.append(
                f'{path.name} does not run the {LEVELS[other]}-noise steps. For that, name it in "files.{other}" too.'
            )

    def _note_unused_parts(self) -> None:
        for path in (self.own[name] for name in self.running if name in self.own):
            held = identify.networks_in(open_weights(path))
            if unused := [PART_NAMES[name] for name in held if name in PART_NAMES and name not in self.own]:
                self.notices.append(
                    f'The {" and ".join(unused)} in {path.name} would be used only if it were the "checkpoint".'
                )

    def _note_half_a_model(self, path: Path) -> None:
        """Wan 2.1's 14B has the shapes of an expert of A14B."""
        parts = self.checkpoint.parts if self.checkpoint else {}
        named = named_expert(path)
        if ("transformer_2" in parts and path in parts.values()) or (named and not named.is_guess):
            self.notices.append(
                f"{path} is one of A14B's two experts, and runs every step as {self.variant.name}. "
                'To use both, change "model".'
            )

    def _source(self, name: str) -> _Source:
        checkpoint = self.checkpoint
        if name in self.own:
            return _Source(self.own[name], self._config(name))
        if checkpoint is None:
            return _Source(None, type_name=FOLDER_TYPES[name]) if self.request.checkpoint else self._default(name)
        if name in checkpoint.parts:
            return _Source(checkpoint.parts[name], self._config(name))
        if name in EXPERTS and not checkpoint.lacks_an_expert:
            for only in checkpoint.parts.keys() & EXPERTS:
                if len(self.running) == 1 or only in self.own:  # Otherwise `check_experts` says it.
                    self.notices.append(f"{checkpoint.path.name} holds one transformer, which serves as {name}.")
                return _Source(checkpoint.parts[only], self._config(only))
        if name in EXPERTS and checkpoint.path.is_file():
            return _Source(checkpoint.path)  # Opening it says what it is instead.
        if name in EXPERTS or checkpoint.is_diffusers:
            is_optional = name in EXPERTS and len(self.running) == 2 and checkpoint.parts.keys() & EXPERTS
            alone = f' To run the other expert alone, set "boundary" to {int(name == "transformer")}.'
            raise BadInput(
                f"{checkpoint.path} has no {name} folder, which {self.variant.name} needs. Check that it is this "
                f'model\'s whole folder, or name a file in "files.{name}".{alone if is_optional else ""}',
                field="checkpoint",
            )
        self.notices.append(f"{checkpoint.path.name} holds no {PART_NAMES[name]}, so the default one is used.")
        return self._default(name)

    def _config(self, name: str) -> Path | None:
        configs = self.checkpoint.configs if self.checkpoint else {}
        alike = EXPERTS if name in EXPERTS else ()
        return next((configs[each] for each in (name, *alike) if each in configs), None)

    def _default(self, name: str) -> _Source:
        edition = catalogue.default_edition(self.variant, name, self.context.quantization)
        return _Source(self.resolver.published(edition.file), type_name=edition.type_name)
