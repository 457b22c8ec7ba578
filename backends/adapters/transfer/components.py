"""Finds and checks the model's parts, the controlnets and the estimators that a request needs, and no others."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.adapters.components.component import Component
from backends.adapters.components.wan_vae import VAE_21, open_vae
from backends.adapters.contract import Context, Download, HubFile, HubFolders
from backends.adapters.transfer import distilled
from backends.adapters.transfer.config import LABEL, ControlConfig, TextConfig, TransformerConfig
from backends.adapters.transfer.request import MODEL, Estimators, TransferRequest
from backends.engine.vae.config import VaeConfig
from backends.engine.weights.reader import open_torch_weights, open_weights, take_weights
from backends.engine.weights.stored import placeholder
from backends.errors import BadInput
from backends.files import read_json_object

REPO = "nvidia/Cosmos-Transfer2.5-2B"
BRANCH_OF = {"edge": "edge", "vis": "blur", "depth": "depth", "seg": "seg"}
PART_BYTES = {"transformer": 4_830_000_000, "text_encoder": 16_580_000_000, "vae": 510_000_000}
CONTROLNET_BYTES = 940_000_000
# The default's download, counted from its parameters, and the `model_type`s that are understood.
ESTIMATORS = {
    "depth": (100_000_000, ("depth_anything",)),
    "detector": (930_000_000, ("grounding-dino", "mm-grounding-dino")),
    "tracker": (900_000_000, ("sam2_video",)),
    "style": (4_540_000_000, ("siglip2", "siglip2_vision_model")),
}
TOY_PARAMETERS = 50_000_000
"""NVIDIA's transformer has 2,400 million."""


@dataclass
class Components:
    transformer: Component[TransformerConfig]
    text_encoder: Component[TextConfig]
    vae: Component[VaeConfig]
    controlnets: dict[str, Component[ControlConfig]] = field(default_factory=dict)
    folder: Path | None = None
    """None while the weights are stand-ins for a download."""
    scheduler: dict[str, Any] | None = None

    @property
    def is_toy(self) -> bool:
        return sum(map(math.prod, self.transformer.config.shapes().values())) < TOY_PARAMETERS


class Finder:
    """Gathers what has to be downloaded as it goes."""

    def __init__(self, request: TransferRequest, context: Context) -> None:
        self._request, self._context = request, context
        self.downloads: list[Download] = []

    def components(self) -> Components:
        request = self._request
        found = Components(_stand_in(TransformerConfig()), _stand_in(TextConfig()), Component(VAE_21, {}))
        if request.stage == "controls":
            return found
        parts = [part for part in PART_BYTES if not (request.is_distilled and part == "transformer")]
        fetched = [part for part in parts if getattr(request.files, part) is None]
        patterns = [
            *(f"{part}/*.json" for part in (*PART_BYTES, "scheduler")),
            *(f"{part}/*.safetensors" for part in fetched),
        ]
        nbytes = sum(PART_BYTES[part] for part in fetched)
        folder = self._locate(
            request.checkpoint or REPO, "general", ("model_index.json", "tokenizer/*", *patterns), nbytes
        )
        if folder:
            found = _open_general(folder, request)
        if request.is_distilled:
            file = self._distilled_file(folder)
            found.transformer, found.controlnets["edge"] = distilled.open_distilled(
                file if folder else None, found.transformer.config
            )
            return found
        for name, control in request.used_controls.items():
            branch, checkpoint = f"controlnet/general/{BRANCH_OF[name]}", control.checkpoint
            if checkpoint is None and folder and (folder.parent / branch).is_dir():
                checkpoint = str(folder.parent / branch)
            own = self._locate(checkpoint or REPO, branch, ("config.json", "*.safetensors"), CONTROLNET_BYTES)
            config = ControlConfig.read(own / "config.json", f"a {LABEL} controlnet") if own else ControlConfig()
            if folder:
                config.check_fits(found.transformer.config, own or Path(REPO))
            found.controlnets[name] = _open(own, config) if own else _stand_in(config)
        return found

    def estimator(self, name: str) -> Path | None:
        checkpoint, (nbytes, kinds) = getattr(self._request.estimators, name), ESTIMATORS[name]
        is_default = checkpoint == getattr(Estimators(), name)
        folder = self._locate(checkpoint, None, ("config.json", "*.json", "*.safetensors"), nbytes * is_default)
        if folder:
            if read_json_object(folder / "config.json").get("model_type") not in kinds:
                raise BadInput(f'{folder} is not a {kinds[0]} model. Correct the field "estimators.{name}".')
            open_weights(folder)
            if name == "detector":
                read_json_object(folder / "tokenizer.json")
        return folder

    def _distilled_file(self, general: Path | None) -> Path | None:
        if own := self._request.files.transformer:
            return open_torch_weights(own).path  # A bad one is refused before the rest is downloaded.
        if general and (beside := general.parent / distilled.FOLDER / distilled.NAME).is_file():
            return beside
        download = HubFile(REPO, f"{distilled.FOLDER}/{distilled.NAME}", distilled.FILE_BYTES, distilled.REVISION)
        file = self._context.find(download)
        self.downloads += [] if file else [download]
        return file

    def _locate(self, checkpoint: str, branch: str | None, patterns: tuple[str, ...], nbytes: int) -> Path | None:
        if Path(checkpoint).is_absolute():
            if not Path(checkpoint).is_dir():
                raise BadInput(f"{checkpoint} is not a folder. Correct the path.")
            return Path(checkpoint)
        download = HubFolders(checkpoint, patterns, nbytes, f"diffusers/{branch}" if branch else "main")
        folder = self._context.find(download)
        self.downloads += [] if folder else [download]
        return folder


def _open_general(folder: Path, request: TransferRequest) -> Components:
    files = request.files
    if not (folder / "transformer").is_dir():
        raise BadInput(f'{folder} has no transformer folder. "checkpoint" names the general folder of {LABEL}.')
    config = TransformerConfig.read(folder / "transformer/config.json", LABEL)
    text = TextConfig.read(folder / "text_encoder/config.json", "Cosmos-Reason1")
    if text.hidden_size * text.num_hidden_layers != config.crossattn_proj_in_channels:
        raise BadInput(f"The text encoder in {folder} was not made for its transformer. Download it again.")
    read_json_object(folder / "vae/config.json")  # It holds the latents' statistics, without which colours shift.
    return Components(
        _stand_in(config) if request.is_distilled else _open(files.transformer or folder / "transformer", config),
        _open(files.text_encoder or folder / "text_encoder", text, lambda name: name.replace("language_model.", "")),
        open_vae(files.vae or folder / "vae", folder / "vae/config.json", MODEL, "Wan 2.1 VAE", needs_encoder=True),
        folder=folder,
        scheduler=read_json_object(folder / "scheduler/scheduler_config.json")
        if request.recipe == "diffusers"
        else None,
    )


def _open(path: Path, config: Any, rename: Callable[[str], str] = str) -> Component[Any]:
    file = open_weights(path)
    weights = {rename(name): weight for name, weight in file.weights.items()}
    return Component(config, take_weights(path, weights, config.shapes()), file)


def _stand_in(config: Any) -> Component[Any]:
    return Component(config, {name: placeholder(shape, "BF16") for name, shape in config.shapes().items()})
