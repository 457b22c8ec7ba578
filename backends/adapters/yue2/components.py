"""Finds and checks YuE2's model, tokenizer and decoder. The repositories' Python files are never fetched or run."""

from dataclasses import dataclass
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.contract import Context, Download, HubFolders
from backends.adapters.yue2.config import LABEL, OobleckConfig, TransformerConfig, stored_vae_name
from backends.adapters.yue2.request import SongRequest
from backends.adapters.yue2.tokenizer import Tokenizer, open_tokenizer
from backends.engine.audio_vae.config import AudioVaeConfig
from backends.engine.weights.reader import open_weights, take_weights
from backends.engine.weights.stored import placeholder
from backends.errors import BadInput

MODEL_REPO, VAE_REPO = "m-a-p/YuE2-3B", "m-a-p/YuE2-Vae"
DOWNLOAD_BYTES = {MODEL_REPO: 7_264_000_000, VAE_REPO: 530_500_000}
LICENCE = (
    "YuE2's weights are licensed CC BY-NC 4.0: non-commercial. Its makers also let individuals and academics sell "
    "the songs they make. Companies need a licence of their own."
)


@dataclass(frozen=True)
class Components:
    model: Component[TransformerConfig]
    tokenizer: Tokenizer | None
    """None until the model is downloaded."""
    vae: Component[AudioVaeConfig]
    downloads: tuple[Download, ...]


def find_components(request: SongRequest, context: Context) -> Components:
    downloads: list[Download] = []

    def fetched(repo: str, *names: str) -> Path | None:
        download = HubFolders(repo, ("config.json", *names), DOWNLOAD_BYTES.get(repo, 0))
        folder = context.find(download)
        downloads.extend([] if folder else [download])
        return folder

    checkpoint, weights = request.checkpoint or MODEL_REPO, request.files.transformer
    folder: Path | None = Path(checkpoint)
    if not Path(checkpoint).is_absolute():
        folder = fetched(checkpoint, "qwen.tiktoken", *([] if weights else ["model*.safetensors*"]))
    model = _open_model(folder, weights) if folder else _stand_in()
    tokenizer = open_tokenizer(folder / "qwen.tiktoken") if folder else None

    vae_folder = None
    if request.stage == "audio":
        beside = folder and folder.parent / VAE_REPO.partition("/")[2]
        vae_folder = request.files.vae or (beside if beside and beside.is_dir() else fetched(VAE_REPO, "*.safetensors"))
    vae = _open_vae(vae_folder) if vae_folder else Component(OobleckConfig().decoder(), {})
    return Components(model, tokenizer, vae, tuple(downloads))


def _open_model(folder: Path, weights: Path | None) -> Component[TransformerConfig]:
    if not (folder / "config.json").is_file():
        raise BadInput(f'{folder} is not a YuE2 folder: it has no config.json. Correct "checkpoint".')
    config, file = TransformerConfig.read(folder / "config.json", LABEL), open_weights(weights or folder)
    taken = take_weights(file.path, file.weights, config.shapes())
    if packed := [name for name, weight in taken.items() if weight.nf4 and ".layers." not in name]:
        raise BadInput(f"{file.path} has {packed[0]} in NF4, which cannot be read by rows. Use {MODEL_REPO}.")
    return Component(config, taken, file)


def _stand_in() -> Component[TransformerConfig]:
    return Component(
        TransformerConfig(), {name: placeholder(shape, "BF16") for name, shape in TransformerConfig().shapes().items()}
    )


def _open_vae(path: Path) -> Component[AudioVaeConfig]:
    config_path = (path.parent if path.is_file() else path) / "config.json"
    config, file = OobleckConfig.read(config_path, "YuE2-Vae").decoder(), open_weights(path)
    taken = take_weights(path, file.weights, {stored_vae_name(name): shape for name, shape in config.shapes().items()})
    return Component(config, {name: taken[stored_vae_name(name)] for name in config.shapes()}, file)
