"""Finds and checks the parts of a Cosmos 3 checkpoint that a request needs, and no others."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.adapters.components.component import Component
from backends.adapters.components.wan_vae import VAE_22, open_vae
from backends.adapters.contract import Context, Download, HubFile, HubFolders
from backends.adapters.cosmos3.config import LABEL, SoundConfig, TransformerConfig
from backends.adapters.cosmos3.request import MAX_CAPTION_CHARACTERS, MODEL, CosmosRequest
from backends.engine.audio_vae.config import AudioVaeConfig
from backends.engine.vae.config import VaeConfig
from backends.engine.weights.quantized import as_if_quantized
from backends.engine.weights.reader import open_weights, take_weights
from backends.engine.weights.stored import Shape, placeholder
from backends.errors import BadInput
from backends.files import read_json_object

OFFICIAL, NF4 = "nvidia/Cosmos3-Nano", "SanDiegoDude/Cosmos3-Nano-nf4"
DOWNLOAD_BYTES = {OFFICIAL: 31_800_000_000, NF4: 10_200_000_000}
"""Counted from the configs, without the sound decoder."""
SOUND_BYTES = 1_000_000_000
NEGATIVE_PROMPT = HubFile(OFFICIAL, "assets/negative_prompt.json", 20_000)
NEGATIVE_PROMPT_CHARACTERS = 8400
"""Of a stand-in that is planned as the real one's 2,800 tokens."""


@dataclass
class Components:
    transformer: Component[TransformerConfig]
    vae: Component[VaeConfig]
    sound: Component[AudioVaeConfig] | None
    folder: Path | None = None
    """None while the weights are stand-ins for a download."""
    index: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] | None = None
    downloads: tuple[Download, ...] = ()


def find_components(request: CosmosRequest, context: Context) -> Components:
    checkpoint = request.checkpoint or (NF4 if context.quantization in ("auto", "nf4") else OFFICIAL)
    folder: Path | None = Path(checkpoint)
    if not Path(checkpoint).is_absolute():
        download = _download(checkpoint, request)
        if (folder := context.find(download)) is None:
            return _stand_ins(request, checkpoint == NF4, download)
    assert folder is not None
    if not (folder / "transformer").is_dir():
        raise BadInput(f'{folder} is not a Cosmos 3 folder: it has no transformer folder. Correct "checkpoint".')

    config_path = folder / "transformer/config.json"
    if read_json_object(config_path).get("_class_name", "Cosmos3OmniTransformer") != "Cosmos3OmniTransformer":
        raise BadInput(f'{folder} is another model, not {MODEL}. Change "model" or "checkpoint".')
    config, weights = TransformerConfig.read(config_path, LABEL), request.files.transformer or folder / "transformer"
    sound = _sound(folder, weights, config) if request.sound else None
    transformer = _open(weights, config, config.shapes(request.sound))
    if transformer.weights["embed_tokens.weight"].nf4:
        raise BadInput(f"{weights} has its token table in NF4, which cannot be read by rows. Use {NF4}.")
    is_conditioned = bool(request.image or request.video)
    vae = open_vae(
        request.files.vae or folder / "vae", folder / "vae/config.json", MODEL, "Wan 2.2 VAE", is_conditioned
    )
    is_reference = request.recipe == "diffusers"
    index = read_json_object(folder / "model_index.json") if is_reference else {}
    scheduler = read_json_object(folder / "scheduler/scheduler_config.json") if is_reference else None
    return Components(transformer, vae, sound, folder, index, scheduler)


def official_negative_prompt(request: CosmosRequest, found: Components, context: Context) -> str | None:
    """It is fetched along with weights from the hub. A folder that was placed by hand causes no request."""
    beside = found.folder / NEGATIVE_PROMPT.name if found.folder else None
    if path := beside if beside and beside.is_file() else context.find(NEGATIVE_PROMPT):
        return json.dumps(read_json_object(path, 4 * MAX_CAPTION_CHARACTERS))
    if request.checkpoint and Path(request.checkpoint).is_absolute():
        return None
    found.downloads += (NEGATIVE_PROMPT,)
    return "-" * NEGATIVE_PROMPT_CHARACTERS


def _open(path: Path, config: Any, shapes: dict[str, Shape]) -> Component[Any]:
    file = open_weights(path)
    return Component(config, take_weights(path, file.weights, shapes), file)


def _sound(folder: Path, transformer: Path, config: TransformerConfig) -> Component[AudioVaeConfig]:
    has_layers = config.sound_gen and any(name.startswith("audio_") for name in open_weights(transformer).weights)
    if not has_layers or not (folder / "sound_tokenizer").is_dir():
        why = "it has no sound_tokenizer folder" if has_layers else "its transformer has no sound layers"
        raise BadInput(f'{folder} cannot make sound: {why}. Set "sound" to false, or use {NF4}.')
    sound = SoundConfig.read(folder / "sound_tokenizer/config.json", LABEL).decoder()
    return _open(folder / "sound_tokenizer", sound, sound.shapes())


def _download(repo: str, request: CosmosRequest) -> HubFolders:
    parts = [name for name in ("transformer", "vae") if getattr(request.files, name) is None]
    parts += ["sound_tokenizer"] * request.sound
    patterns = [f"{name}/*.json" for name in dict.fromkeys(("transformer", "vae", "scheduler", *parts))]
    patterns += ["text_tokenizer/*", *(f"{name}/*.safetensors" for name in parts)]
    nbytes = DOWNLOAD_BYTES[repo] + SOUND_BYTES * request.sound if repo in DOWNLOAD_BYTES else 0
    return HubFolders(repo, ("model_index.json", *patterns), nbytes)


def _stand_ins(request: CosmosRequest, is_nf4: bool, download: Download) -> Components:
    config = TransformerConfig(sound_gen=True)
    weights = {name: placeholder(shape, "BF16") for name, shape in config.shapes(request.sound).items()}
    if is_nf4:
        weights |= as_if_quantized({name: weights[name] for name in weights if name.startswith("layers.")}, "nf4")
    sound = Component(SoundConfig().decoder(), {}) if request.sound else None
    return Components(Component(config, weights), Component(VAE_22, {}), sound, downloads=(download,))
