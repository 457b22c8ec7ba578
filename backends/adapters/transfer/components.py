"""Finds and checks the model's parts and the controlnets that a request needs, and no others."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.adapters.components.component import Component
from backends.adapters.components.inspection import check_layers, open_as
from backends.adapters.components.wan_vae import VAE_21, open_vae
from backends.adapters.contract import HubFile
from backends.adapters.resolver import Resolver, own_file, sibling
from backends.adapters.transfer import nvidia_files
from backends.adapters.transfer.config import LABEL, ControlConfig, TextConfig, TransformerConfig
from backends.adapters.transfer.request import MODEL, TransferRequest
from backends.engine.vae.config import VaeConfig
from backends.engine.weights.reader import open_weights, take_weights
from backends.engine.weights.stored import placeholders
from backends.errors import BadInput
from backends.files import read_json_object

REPO = "nvidia/Cosmos-Transfer2.5-2B"
BRANCH_OF = {"edge": "edge", "vis": "blur", "depth": "depth", "seg": "seg"}
PART_BYTES = {"transformer": 4_830_000_000, "text_encoder": 16_580_000_000, "vae": 510_000_000}
CONTROLNET_BYTES = 940_000_000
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


def find_components(request: TransferRequest, resolver: Resolver) -> Components:
    """Stand-ins take the place of what has to be downloaded, and of everything in a job that makes only controls."""
    found = Components(_stand_in(TransformerConfig()), _stand_in(TextConfig()), Component(VAE_21, {}))
    if request.stage == "controls":
        return found
    _check_own_files(request)
    if folder := _general_folder(request, resolver):
        found = _open_general(folder, request)
    if file := found.transformer.file:
        unused = {name: weight for name, weight in file.weights.items() if name not in found.transformer.weights}
        resolver.notices += check_layers(file.path, unused, LABEL, is_in_checkpoint=not request.files.transformer)
    if not _is_one_file(request):
        for name, control in request.used_controls.items():
            found.controlnets[name] = _controlnet(name, control.checkpoint, found, resolver)
        return found
    name, *others = request.used_controls
    if others:
        raise BadInput(
            f'{request.files.transformer} is made for one control. Keep one, or leave out "files.transformer".'
        )
    path = _nvidia_file(request, folder, resolver)
    found.transformer, found.controlnets[name] = nvidia_files.open_nets(
        path if folder else None, found.transformer.config, request.is_distilled
    )
    return found


def _is_one_file(request: TransferRequest) -> bool:
    """NVIDIA's own files hold a transformer together with its controlnet."""
    own = request.files.transformer
    return request.is_distilled or (own is not None and nvidia_files.is_nvidias(own_file(own, "files.transformer")))


def _check_own_files(request: TransferRequest) -> None:
    """Another model's file is refused before the rest is downloaded."""
    files = request.files
    if files.transformer and not _is_one_file(request):
        mark = r"^transformer_blocks\.\d+\.attn2\.k_img\."
        open_as(files.transformer, "files.transformer", f"a {LABEL} transformer", mark)
    if files.text_encoder:
        open_as(files.text_encoder, "files.text_encoder", "Cosmos-Reason1", r"layers\.\d+\.self_attn\.q_proj\.bias$")
    if files.vae:
        open_vae(own_file(files.vae, "files.vae"), None, MODEL, "Wan 2.1 VAE", needs_encoder=True)


def _general_folder(request: TransferRequest, resolver: Resolver) -> Path | None:
    fetched = [part for part in PART_BYTES if getattr(request.files, part) is None]
    if request.is_distilled and "transformer" in fetched:
        fetched.remove("transformer")
    patterns = ["model_index.json", "tokenizer/*"]
    patterns += [f"{part}/*.json" for part in (*PART_BYTES, "scheduler")]
    patterns += [f"{part}/*.safetensors" for part in fetched]
    nbytes = sum(PART_BYTES[part] for part in fetched)
    return resolver.checkpoint(request.checkpoint or REPO, patterns, nbytes, "diffusers/general")


def _controlnet(name: str, checkpoint: str | None, found: Components, resolver: Resolver) -> Component[ControlConfig]:
    branch = f"controlnet/general/{BRANCH_OF[name]}"
    folder = resolver.checkpoint(
        checkpoint or str(sibling(found.folder, branch) or REPO),
        ("config.json", "*.safetensors"),
        CONTROLNET_BYTES,
        f"diffusers/{branch}",
        field=f"controls.{name}.checkpoint",
    )
    config = ControlConfig.read(folder / "config.json", f"a {LABEL} controlnet") if folder else ControlConfig()
    if found.folder:
        config.check_fits(found.transformer.config, folder or Path(REPO))
    return _open(folder, config) if folder else _stand_in(config)


def _nvidia_file(request: TransferRequest, general: Path | None, resolver: Resolver) -> Path | None:
    if own := request.files.transformer:
        return nvidia_files.open_file(own).path  # A bad one is refused before the rest is downloaded.
    name = f"{nvidia_files.DISTILLED_FOLDER}/{nvidia_files.DISTILLED_NAME}"
    download = HubFile(REPO, name, nvidia_files.DISTILLED_BYTES, nvidia_files.DISTILLED_REVISION)
    return sibling(general, name) or resolver.published(download)


def _open_general(folder: Path, request: TransferRequest) -> Components:
    files = request.files
    if not (folder / "transformer").is_dir():
        raise BadInput(f'{folder} has no transformer folder. "checkpoint" names the general folder of {LABEL}.')
    config = TransformerConfig.read(folder / "transformer/config.json", LABEL)
    text = TextConfig.read(folder / "text_encoder/config.json", "Cosmos-Reason1")
    if text.hidden_size * text.num_hidden_layers != config.crossattn_proj_in_channels:
        raise BadInput(f"The text encoder in {folder} was not made for its transformer. Download it again.")
    read_json_object(folder / "vae/config.json")  # It holds the latents' statistics, without which colours shift.
    scheduler = read_json_object(folder / "scheduler/scheduler_config.json") if request.recipe == "diffusers" else None
    return Components(
        _stand_in(config) if _is_one_file(request) else _open(files.transformer or folder / "transformer", config),
        _open(files.text_encoder or folder / "text_encoder", text, lambda name: name.replace("language_model.", "")),
        open_vae(files.vae or folder / "vae", folder / "vae/config.json", MODEL, "Wan 2.1 VAE", needs_encoder=True),
        folder=folder,
        scheduler=scheduler,
    )


def _open(path: Path, config: Any, rename: Callable[[str], str] = str) -> Component[Any]:
    file = open_weights(path)
    weights = {rename(name): weight for name, weight in file.weights.items()}
    return Component(config, take_weights(path, weights, config.shapes()), file)


def _stand_in(config: Any) -> Component[Any]:
    return Component(config, placeholders(config.shapes()))
