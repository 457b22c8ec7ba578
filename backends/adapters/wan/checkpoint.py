"""Where a checkpoint keeps each network: as diffusers does, as Wan-AI's own folders do, or all in one file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from backends.adapters.wan import identify
from backends.engine.weights.reader import open_weights
from backends.files import read_json_object

EXPERTS = ("transformer", "transformer_2")
OWN_EXPERTS = {"transformer": "high_noise_model", "transformer_2": "low_noise_model"}
OWN_TOKENIZER = "google/umt5-xxl"
OWN_TRANSFORMER = "diffusion_pytorch_model*.safetensors"
OWN_FILES = {"vae": "wan2.?_vae.*", "text_encoder": "models_t5_umt5*"}
"""Published as .pth, which some people convert."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    parts: dict[str, Path]
    """The networks that it holds, by their field in "files"."""
    configs: dict[str, Path] = field(default_factory=dict)
    tokenizer: Path | None = None
    scheduler: Path | None = None
    boundary: float | None = None
    is_diffusers: bool = False
    lacks_an_expert: bool = False
    """Whether its index lists a transformer that is not there, as after a download that was stopped."""


def hub_patterns(repo: str, needed: Sequence[str], replaced: Sequence[str], has_two_experts: bool) -> list[str]:
    """What to fetch of a repository for the `needed` networks. Of the `replaced` ones, only the config."""
    if repo.startswith("Wan-AI/") and not repo.endswith("-Diffusers"):
        folders = {name: f"{OWN_EXPERTS[name]}/" if has_two_experts else "" for name in EXPERTS}
        own = {name: [f"{folder}*.safetensors", f"{folder}*.json"] for name, folder in folders.items()}
        own |= {"vae": ["Wan2.?_VAE.pth"], "text_encoder": ["models_t5_umt5*.pth"]}
        fetched = (pattern for name in needed if name not in replaced for pattern in own[name])
        return [f"{OWN_TOKENIZER}/tokenizer.json", *fetched]
    weights = [f"{name}/{'config.json' if name in replaced else '*.safetensors'}" for name in needed]
    return ["model_index.json", *weights, *(f"{name}/*.json" for name in (*needed, "tokenizer", "scheduler"))]


def open_checkpoint(path: Path) -> Checkpoint:
    """Lists what a folder or a file holds. Nothing is checked yet."""
    if path.is_file():
        return Checkpoint(path, dict.fromkeys(identify.networks_in(open_weights(path)), path))
    own = _own_parts(path)
    if own and not (path / "model_index.json").is_file():
        configs = {name: folder / "config.json" for name, folder in own.items() if name in EXPERTS}
        return Checkpoint(path, own, _existing(configs), _tokenizer_in(path / OWN_TOKENIZER), _scheduler_in(path))
    return _diffusers_folder(path)


def _own_parts(folder: Path) -> dict[str, Path]:
    parts = {name: folder / own for name, own in OWN_EXPERTS.items() if (folder / own).is_dir()}
    if not parts and any(folder.glob(OWN_TRANSFORMER)):
        parts["transformer"] = folder
    # Where there are both, .safetensors sorts after .pth and is taken.
    files = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".pth", ".safetensors"))
    return parts | {
        name: path for name in OWN_FILES for path in files if Path(path.name.lower()).match(OWN_FILES[name])
    }


def _diffusers_folder(folder: Path) -> Checkpoint:
    names = (*EXPERTS, "text_encoder", "vae")
    parts = {name: folder / name for name in names if (folder / name).is_dir()}
    index = read_json_object(folder / "model_index.json") if (folder / "model_index.json").is_file() else {}
    listed = [name for name in EXPERTS if index.get(name) not in (None, [None, None])]
    ratio = index.get("boundary_ratio")
    return Checkpoint(
        folder,
        parts,
        _existing({name: folder / name / "config.json" for name in names}),
        _tokenizer_in(folder / "tokenizer"),
        _scheduler_in(folder),
        float(ratio) if isinstance(ratio, int | float) else None,
        is_diffusers=True,
        lacks_an_expert=any(name not in parts for name in listed),
    )


def _existing(paths: dict[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in paths.items() if path.is_file()}


def _tokenizer_in(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / "tokenizer.json", folder / "spiece.model")), None)


def _scheduler_in(folder: Path) -> Path | None:
    path = folder / "scheduler" / "scheduler_config.json"
    return path if path.is_file() else None
