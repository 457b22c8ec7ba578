"""Finds a request's weights: its own files first, then its checkpoint's, then its model's default ones."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from backends.adapters.components.component import Component
from backends.adapters.components.wan_vae import open_vae
from backends.adapters.contract import Context, Download, HubFolders
from backends.adapters.wan import catalogue, identify
from backends.adapters.wan.config import TextConfig, TransformerConfig
from backends.adapters.wan.names import noise_level
from backends.adapters.wan.request import WanRequest
from backends.adapters.wan.variants import VARIANTS, Variant
from backends.engine.vae.config import VaeConfig
from backends.errors import BadInput
from backends.files import read_json_object

# What the official diffusers folders hold, to plan with before they are downloaded.
FOLDER_TYPES = {"text_encoder": "BF16", "vae": "F32", "transformer": "F32", "transformer_2": "F32"}


@dataclass
class Components:
    experts: dict[str, Component[TransformerConfig]]
    text_encoder: Component[TextConfig]
    vae: Component[VaeConfig]
    tokenizer: Path | None
    """None when the text encoder's file holds it."""
    boundary: float | None
    scheduler: dict[str, Any] | None
    downloads: list[Download] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class _Finder:
    def __init__(self, request: WanRequest, variant: Variant, context: Context) -> None:
        self.request, self.variant, self.context = request, variant, context
        self.downloads: list[Download] = []
        self.folder = self._checkpoint_folder() if request.checkpoint else variant.folder

    def fetched(self, download: Download) -> Path | None:
        path = self.context.find(download)
        if path is None:
            self.downloads.append(download)
        return path

    def weights(self, component: str) -> tuple[Path | None, str]:
        """The component's path, or None and the type that it will have once downloaded."""
        if own := getattr(self.request.files, component):
            if not own.exists():
                raise BadInput(f'{own} does not exist. Correct the field "files.{component}".')
            return own, ""
        if self.folder:
            if not (self.folder / component).is_dir():
                raise BadInput(
                    f"{self.folder} has no {component} folder, which {self.variant.name} needs. Check that it is "
                    f'this model\'s whole diffusers folder, or name a file in "files.{component}".'
                )
            return self.folder / component, ""
        if self.request.checkpoint:
            return None, FOLDER_TYPES[component]
        edition = catalogue.default_edition(self.variant, component, self.context.quantization)
        return self.fetched(edition.file), edition.type_name

    def in_folder(self, name: str) -> Path | None:
        return self.folder / name if self.folder and (self.folder / name).is_file() else None

    def _checkpoint_folder(self) -> Path | None:
        checkpoint = str(self.request.checkpoint)
        if not Path(checkpoint).is_absolute():
            components = (*self.variant.experts, "text_encoder", "vae")
            patterns = [
                f"{name}/{'config.json' if getattr(self.request.files, name) else '*.safetensors'}"
                for name in components
            ]
            patterns += [f"{name}/*.json" for name in (*components, "tokenizer", "scheduler")]
            return self.fetched(HubFolders(checkpoint, ("model_index.json", *patterns)))
        if Path(checkpoint).is_file():
            raise BadInput(f'{checkpoint} is a file, but "checkpoint" is a folder. Name it in "files" instead.')
        if not Path(checkpoint).is_dir():
            raise BadInput(f'{checkpoint} does not exist. Set "checkpoint" to a diffusers folder or a hub id.')
        return Path(checkpoint)


def find_components(request: WanRequest, context: Context) -> Components:
    variant = VARIANTS[request.model]
    finder = _Finder(request, variant, context)
    experts = {}
    for name in variant.experts:
        path, type_name = finder.weights(name)
        if path:
            experts[name] = identify.open_transformer(path, finder.in_folder(f"{name}/config.json"), variant, name)
        else:
            experts[name] = Component(variant.transformer, catalogue.stand_ins(variant.transformer.shapes(), type_name))
    if len(experts) > 1:
        _check_pair(*experts.values())

    path, type_name = finder.weights("vae")
    if path:
        vae = open_vae(
            path, finder.in_folder("vae/config.json"), variant.name, variant.vae_name, request.image is not None
        )
    else:
        vae = Component(variant.vae, {})

    path, type_name = finder.weights("text_encoder")
    if path:
        text = identify.open_text_encoder(path, finder.in_folder("text_encoder/config.json"))
    else:
        text = Component(variant.text, catalogue.stand_ins(variant.text.shapes(), type_name))
    for expert in experts.values():
        if expert.config.text_dim != text.config.hidden_size:
            raise BadInput(
                f"{text.file.path if text.file else 'The default text encoder'} is {text.config.hidden_size} wide, but "
                f'the transformer needs {expert.config.text_dim}. Name its own in "files.text_encoder".'
            )

    scheduler = finder.in_folder("scheduler/scheduler_config.json") if request.recipe == "diffusers" else None
    if finder.folder and not scheduler and request.recipe == "diffusers":
        raise BadInput(f"{finder.folder} lacks scheduler/scheduler_config.json. Download it, or use another recipe.")
    notices = [
        f"{expert.file.path.name} has {len(expert.unused)} tensors that {variant.name} does not use, such as "
        f"{expert.unused[0]}."
        for expert in experts.values()
        if expert.file and expert.unused
    ]
    tokenizer, scheduler_config = _tokenizer(finder, text), read_json_object(scheduler) if scheduler else None
    return Components(experts, text, vae, tokenizer, _boundary(finder), scheduler_config, finder.downloads, notices)


def _tokenizer(finder: _Finder, text: Component[TextConfig]) -> Path | None:
    if path := finder.in_folder("tokenizer/tokenizer.json") or finder.in_folder("tokenizer/spiece.model"):
        return path
    if text.file is None or "spiece_model" in text.file.weights or "tokenizer.ggml.tokens" in text.file.metadata:
        return None
    if finder.folder:
        raise BadInput(f"{finder.folder} lacks tokenizer/tokenizer.json. Download the checkpoint again.")
    return finder.fetched(catalogue.TOKENIZER)


def _boundary(finder: _Finder) -> float | None:
    index = finder.in_folder("model_index.json")
    if finder.variant.boundary is None or index is None or finder.request.recipe != "diffusers":
        return finder.variant.boundary
    ratio = read_json_object(index).get("boundary_ratio")
    return float(ratio) if isinstance(ratio, int | float) else finder.variant.boundary


def _check_pair(high: Component[TransformerConfig], low: Component[TransformerConfig]) -> None:
    first, second = (noise_level(expert.file.path) if expert.file else None for expert in (high, low))
    if high.file and low.file and (first, second) == ("low", "high"):
        raise BadInput(
            f'{high.file.path} and {low.file.path} are swapped: "files.transformer" is the high-noise expert and '
            '"files.transformer_2" the low-noise one.'
        )
    for expert, said, field_name, needed in (
        (high, first, "transformer", "high"),
        (low, second, "transformer_2", "low"),
    ):
        if expert.file and said not in (None, needed):
            raise BadInput(
                f'{expert.file.path} is a {said}-noise expert, but "files.{field_name}" must be the {needed}-noise '
                "one. A14B needs one of each."
            )
    if high.file and low.file and _sample(high) == _sample(low):
        raise BadInput(
            f'{high.file.path} and {low.file.path} hold the same expert. "files.transformer" must be the high-noise '
            'one and "files.transformer_2" the low-noise one.'
        )


def _sample(expert: Component[TransformerConfig]) -> list[bytes]:
    """The first bytes of matrices at both ends, which no two differently trained experts share."""
    last = expert.config.layers - 1
    chosen = [weight.data for name, weight in expert.weights.items() if re.match(rf"blocks\.(0|{last})\.", name)]
    return [replace(data, shape=(min(data.count, 256),)).read_bytes() for data in chosen]
