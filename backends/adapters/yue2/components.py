"""Finds and checks YuE2's model, tokenizer, VAE and transcriber. The repositories' Python files are never fetched."""

from dataclasses import dataclass, replace
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.components.inspection import check_layers, open_as
from backends.adapters.contract import Context, Download, HubFile
from backends.adapters.recognition import what_instead
from backends.adapters.resolver import Resolver, own_file, sibling
from backends.adapters.yue2 import one_file
from backends.adapters.yue2.config import LABEL, OobleckConfig, TransformerConfig, stored_vae_name
from backends.adapters.yue2.loras import attach_loras
from backends.adapters.yue2.request import SongRequest
from backends.adapters.yue2.sheetsage.config import PUBLISHED, SheetSageConfig, open_sheetsage
from backends.adapters.yue2.tokenizer import Tokenizer, embedded_tokenizer, open_tokenizer
from backends.engine.audio_vae.config import AudioVaeConfig
from backends.engine.weights.reader import WeightFile, open_weights, take_weights
from backends.engine.weights.stored import placeholders
from backends.errors import BadInput

MODEL_REPO = "m-a-p/YuE2-3B"
VAE_REPO = "m-a-p/YuE2-Vae"
DOWNLOAD_BYTES = {MODEL_REPO: 7_264_000_000, VAE_REPO: 530_500_000}
ONE_FILE = HubFile("Comfy-Org/YuE2", "checkpoints/yue2_3b_bf16.safetensors", 7_799_983_228)
ONE_FILE_INT8 = HubFile("Comfy-Org/YuE2", "checkpoints/yue2_3b_int8_convrot.safetensors", 3_960_938_800)
LICENCE = (
    "YuE2's weights are licensed CC BY-NC 4.0: non-commercial. Its makers also let individuals and academics sell "
    "the songs they make. Companies need a licence of their own."
)


@dataclass(frozen=True)
class Components:
    """Stand-ins take the place of whatever is still to be downloaded."""

    model: Component[TransformerConfig]
    """With its LoRAs attached."""
    tokenizer: Tokenizer | None
    """None until the model is downloaded."""
    vae: Component[AudioVaeConfig]
    transcriber: Component[SheetSageConfig] | None
    """Only for a cover."""
    downloads: tuple[Download, ...]
    notices: tuple[str, ...]


def find_components(request: SongRequest, context: Context) -> Components:
    """Reads only headers, configs and the tokenizer."""
    resolver = Resolver(context)
    substitutes = (ONE_FILE, ONE_FILE_INT8) if context.quantization == "auto" else (ONE_FILE,)
    folder, file = _find_model(request, resolver, substitutes)
    whole = file if file and one_file.is_one_file(file.weights) else None
    model = _open_model(folder, file) if file and (folder or whole) else _stand_in()
    weights, notices = attach_loras(model.weights, request.loras)

    tokenizer = None
    if folder:
        tokenizer = open_tokenizer(folder / "qwen.tiktoken")
    elif whole and one_file.TOKENIZER in whole.weights:
        tokenizer = embedded_tokenizer(whole.weights[one_file.TOKENIZER].data)

    vae = Component(OobleckConfig().decoder(), {})
    if request.stage == "audio" and (vae_path := _find_vae(request, resolver, folder, whole, substitutes)):
        vae = _open_vae(vae_path)

    transcriber = None
    if request.cover:
        own = request.files.transcriber
        transcriber = open_sheetsage(own_file(own, "files.transcriber") if own else resolver.published(PUBLISHED))
    model = replace(model, weights=weights)
    return Components(model, tokenizer, vae, transcriber, tuple(resolver.downloads), (*resolver.notices, *notices))


def _find_model(
    request: SongRequest, resolver: Resolver, substitutes: tuple[HubFile, ...]
) -> tuple[Path | None, WeightFile | None]:
    """The folder that has the config and the tokenizer, and the weights. ComfyUI's file needs no folder."""
    checkpoint = request.checkpoint
    path = request.files.transformer and own_file(request.files.transformer, "files.transformer")
    if checkpoint and Path(checkpoint).is_absolute() and Path(checkpoint).is_file():
        if path:
            raise BadInput('"checkpoint" is a file, and so is "files.transformer". Keep one.', field="checkpoint")
        path = Path(checkpoint)
        checkpoint = None
    file = _open_file(path) if path else None
    if file and not checkpoint and one_file.TOKENIZER in file.weights:
        return None, file

    substitutes = () if checkpoint or file else substitutes
    checkpoint = checkpoint or MODEL_REPO
    patterns = ["config.json", "qwen.tiktoken", *([] if file else ["model*.safetensors*"])]
    nbytes = 0 if file else DOWNLOAD_BYTES.get(checkpoint, 0)
    folder = resolver.checkpoint(checkpoint, patterns, nbytes, substitutes=substitutes)
    if folder and folder.is_file():
        return None, open_weights(folder)
    if folder and not (folder / "config.json").is_file():
        raise BadInput(
            f'{folder} is not a YuE2 folder: it has no config.json. Correct "checkpoint".', field="checkpoint"
        )
    if folder:
        TransformerConfig.read(folder / "config.json", LABEL)  # Another model's folder is named as that.
    return folder, file or (_open_file(folder) if folder else None)


def _open_file(path: Path) -> WeightFile:
    file = open_weights(path)
    if not one_file.is_one_file(file.weights) and not any(".nar_" in name for name in file.weights):
        found = what_instead(file)
        raise BadInput(
            f"{path} holds another model than YuE2. {f'It is {found}. ' if found else ''}"
            f"Use {MODEL_REPO}, or ComfyUI's one-file YuE2."
        )
    return file


def _open_model(folder: Path | None, file: WeightFile) -> Component[TransformerConfig]:
    weights = one_file.as_published(file.path, file.weights) if one_file.is_one_file(file.weights) else file.weights
    if folder:
        config = TransformerConfig.read(folder / "config.json", LABEL)
    else:
        config = one_file.transformer_config(file.path, weights)
    taken = take_weights(file.path, weights, config.shapes())
    check_layers(file.path, {name: weight for name, weight in weights.items() if name not in taken}, LABEL)
    if packed := [name for name, weight in taken.items() if weight.nf4 and ".layers." not in name]:
        raise BadInput(f"{file.path} has {packed[0]} in NF4, which cannot be read by rows. Use {MODEL_REPO}.")
    return Component(config, taken, file)


def _stand_in() -> Component[TransformerConfig]:
    config = TransformerConfig()
    return Component(config, placeholders(config.shapes()))


def _find_vae(
    request: SongRequest,
    resolver: Resolver,
    folder: Path | None,
    whole: WeightFile | None,
    substitutes: tuple[HubFile, ...],
) -> Path | None:
    if request.files.vae:
        return own_file(request.files.vae, "files.vae")
    if whole and whole.part(one_file.VAE_PREFIX).weights:
        return whole.path
    beside = sibling(folder, VAE_REPO.partition("/")[2])
    patterns = ("config.json", "*.safetensors")
    return beside or resolver.checkpoint(VAE_REPO, patterns, DOWNLOAD_BYTES[VAE_REPO], substitutes=substitutes)


def _open_vae(path: Path) -> Component[AudioVaeConfig]:
    if path.is_file() and one_file.is_one_file(open_weights(path).weights):
        file = open_weights(path).part(one_file.VAE_PREFIX)
        config = one_file.vae_config(path, file.weights).decoder()
    else:
        file = open_as(path, "files.vae", "YuE2's VAE", r"^decoder\.layers\.\d+\.layers\.")
        config_path = (path.parent if path.is_file() else path) / "config.json"
        is_alone = path.is_file() and not config_path.is_file()
        found = one_file.vae_config(path, file.weights) if is_alone else OobleckConfig.read(config_path, "YuE2-Vae")
        config = found.decoder()
    taken = take_weights(path, file.weights, {stored_vae_name(name): shape for name, shape in config.shapes().items()})
    return Component(config, {name: taken[stored_vae_name(name)] for name in config.shapes()}, file)
