"""Finds and checks the parts of a Cosmos 3 checkpoint that a request needs, and no others."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from backends.adapters.components.component import Component
from backends.adapters.components.inspection import check_layers, open_as
from backends.adapters.components.wan_vae import VAE_22, open_vae
from backends.adapters.contract import Context, HubFile, HubFolders, HubTensors
from backends.adapters.cosmos3.config import EDGE, LABELS, NANO, PUBLISHED, ROLES, TEXT, SoundConfig, TransformerConfig
from backends.adapters.cosmos3.request import MAX_CAPTION_CHARACTERS, CosmosRequest
from backends.adapters.request import given
from backends.adapters.resolver import Resolver, own_file
from backends.engine.audio_vae.config import AudioVaeConfig
from backends.engine.vae.config import VaeConfig
from backends.engine.weights.encodings import is_scale_name
from backends.engine.weights.quantized import as_if_quantized
from backends.engine.weights.reader import open_weights, take_weights
from backends.engine.weights.stored import Shape, Weight, placeholders
from backends.errors import BadInput
from backends.files import read_json_object

OFFICIAL = "nvidia/Cosmos3-Nano"
NF4 = "SanDiegoDude/Cosmos3-Nano-nf4"
OFFICIAL_EDGE = "nvidia/Cosmos3-Edge"
DOWNLOAD_BYTES = {OFFICIAL: 31_800_000_000, NF4: 10_200_000_000, OFFICIAL_EDGE: 8_200_000_000}
"""Counted from the configs, without the sound decoder."""
SOUND_BYTES = 1_000_000_000
NEGATIVE_PROMPT = HubFile(OFFICIAL, "assets/negative_prompt.json", 20_000)
NEGATIVE_PROMPT_CHARACTERS = 8400
"""Of a stand-in that is planned as the real one's 2,800 tokens."""
ACTION_HEADS = HubTensors(
    OFFICIAL,
    "shoehorn/cosmos3_nano_action_heads.safetensors",
    33_830_000,
    index="transformer/diffusion_pytorch_model.safetensors.index.json",
    tensors=tuple(PUBLISHED[NANO].action_shapes()),
)
"""The NF4 edition was made without them."""


@dataclass(frozen=True)
class Components:
    transformer: Component[TransformerConfig]
    vae: Component[VaeConfig]
    sound: Component[AudioVaeConfig] | None = None
    action_heads: dict[str, Weight] = field(default_factory=dict)
    folder: Path | None = None
    """None while the weights are stand-ins for a download."""
    index: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] | None = None


def find_components(
    request: CosmosRequest, context: Context, resolver: Resolver, continues: bool = False
) -> Components:
    """Stand-ins take the place of what has to be downloaded, and of everything in a job that makes only controls."""
    checkpoint = request.checkpoint or _usual_checkpoint(request.model, context.quantization)
    folder = None
    if request.stage == "video":
        _check_own_files(request)
        nbytes = DOWNLOAD_BYTES.get(checkpoint, 0) + (SOUND_BYTES if request.sound else 0)
        folder = resolver.checkpoint(checkpoint, _patterns(request), nbytes if checkpoint in DOWNLOAD_BYTES else 0)
    found = _open_folder(folder, request, continues) if folder else _stand_ins(request, is_nf4=checkpoint == NF4)
    resolver.notices += _check_layers(request, found.transformer)
    if request.actions:
        return replace(found, action_heads=_action_heads(request, found, checkpoint, context, resolver))
    return found


def official_negative_prompt(
    request: CosmosRequest, found: Components, context: Context, resolver: Resolver
) -> str | None:
    """It is fetched along with weights from the hub. A folder that was placed by hand causes no request."""
    beside = found.folder / NEGATIVE_PROMPT.name if found.folder else None
    if beside and beside.is_file():
        path: Path | None = beside
    elif request.checkpoint and Path(request.checkpoint).is_absolute():
        path = context.find(NEGATIVE_PROMPT)
    elif (path := resolver.published(NEGATIVE_PROMPT)) is None:
        return "-" * NEGATIVE_PROMPT_CHARACTERS
    return json.dumps(read_json_object(path, 4 * MAX_CAPTION_CHARACTERS)) if path else None


def _check_own_files(request: CosmosRequest) -> None:
    """Another model's file is refused before the rest is downloaded."""
    if request.files.transformer:
        open_as(request.files.transformer, "files.transformer", "a Cosmos 3 transformer", r"^layers\..*_moe_gen\.")
    if request.files.vae:
        open_vae(own_file(request.files.vae, "files.vae"), None, request.model, "Wan 2.2 VAE", needs_encoder=False)


def _check_layers(request: CosmosRequest, transformer: Component[TransformerConfig]) -> list[str]:
    if transformer.file is None:
        return []
    last = f"layers.{transformer.config.num_hidden_layers - 1}."
    unneeded = ("lm_head.", "audio_", "action_", *(f"{last}{roles[TEXT]}." for roles in ROLES.values()))
    weights = transformer.file.weights
    unused = {name: weights[name] for name in weights if not (name in transformer.weights or name.startswith(unneeded))}
    return check_layers(transformer.file.path, unused, "Cosmos 3", is_in_checkpoint=not request.files.transformer)


def _usual_checkpoint(model: str, quantization: str) -> str:
    if model == EDGE:
        return OFFICIAL_EDGE
    return NF4 if quantization in ("auto", "nf4") else OFFICIAL


def _patterns(request: CosmosRequest) -> tuple[str, ...]:
    parts = [name for name in ("transformer", "vae") if getattr(request.files, name) is None]
    if request.sound:
        parts.append("sound_tokenizer")
    configs = [f"{name}/*.json" for name in dict.fromkeys(("transformer", "vae", "scheduler", *parts))]
    return "model_index.json", *configs, "text_tokenizer/*", *(f"{name}/*.safetensors" for name in parts)


def _open_folder(folder: Path, request: CosmosRequest, continues: bool) -> Components:
    model = request.model
    if not (folder / "transformer").is_dir():
        raise BadInput(f'{folder} is not a Cosmos 3 folder: it has no transformer folder. Correct "checkpoint".')
    config_path = folder / "transformer/config.json"
    if read_json_object(config_path).get("_class_name", "Cosmos3OmniTransformer") != "Cosmos3OmniTransformer":
        raise BadInput(f'{folder} is another model, not {model}. Change "model" or "checkpoint".')
    config = TransformerConfig.read(config_path, LABELS[model])
    if (held := EDGE if config.is_edge else NANO) != model:
        raise BadInput(f'{folder} is {LABELS[held]}, which has its own defaults. Set "model" to "{held}".')

    weights = request.files.transformer or folder / "transformer"
    sound = _sound(folder, weights, config) if request.sound else None
    transformer = _open(weights, config, config.shapes(request.sound))
    if transformer.weights["embed_tokens.weight"].nf4:
        raise BadInput(f"{weights} has its token table in NF4, which cannot be read by rows. Use {NF4}.")
    needs_encoder = continues or bool(request.image or request.video or request.controls)
    vae = open_vae(request.files.vae or folder / "vae", folder / "vae/config.json", model, "Wan 2.2 VAE", needs_encoder)
    if request.recipe != "diffusers":
        return Components(transformer, vae, sound, folder=folder)
    index = read_json_object(folder / "model_index.json")
    scheduler = read_json_object(folder / "scheduler/scheduler_config.json")
    return Components(transformer, vae, sound, folder=folder, index=index, scheduler=scheduler)


def _open(path: Path, config: Any, shapes: dict[str, Shape]) -> Component[Any]:
    """Tensors that only other modes use are no sign of another layout."""
    file = open_weights(path)
    is_known = any(name in file.weights for name in ("norm_moe_gen.weight", "action_modality_embed"))
    weights = {
        name: weight for name, weight in file.weights.items() if not is_known or name in shapes or is_scale_name(name)
    }
    return Component(config, take_weights(path, weights, shapes), file)


def _sound(folder: Path, transformer: Path, config: TransformerConfig) -> Component[AudioVaeConfig]:
    has_layers = config.sound_gen and any(name.startswith("audio_") for name in open_weights(transformer).weights)
    if not has_layers or not (folder / "sound_tokenizer").is_dir():
        why = "it has no sound_tokenizer folder" if has_layers else "its transformer has no sound layers"
        raise BadInput(f'{folder} cannot make sound: {why}. Set "sound" to false, or use {NF4}.', field="sound")
    sound = SoundConfig.read(folder / "sound_tokenizer/config.json", LABELS[NANO]).decoder()
    return _open(folder / "sound_tokenizer", sound, sound.shapes())


def _action_heads(
    request: CosmosRequest, found: Components, checkpoint: str, context: Context, resolver: Resolver
) -> dict[str, Weight]:
    """The request's, the transformer's own, or for the NF4 edition NVIDIA's. They are never made up."""
    own = given(request.actions).heads
    file = found.transformer.file
    if own:
        path: Path | None = own_file(own, "actions.heads")
    elif file and any(name.startswith("action_") for name in file.weights):
        path = file.path
    elif checkpoint == NF4 and not request.files.transformer:
        official = context.find(HubFolders(OFFICIAL, (ACTION_HEADS.index, "transformer/*.safetensors")))
        path = official / "transformer" if official else resolver.published(ACTION_HEADS)
    elif file:
        raise BadInput(
            f'{file.path} has no action heads. Leave out "checkpoint" and "files", or name weights that have them in '
            '"actions.heads".',
            field="actions",
        )
    else:
        path = None
    shapes = found.transformer.config.action_shapes()
    if path is None:
        return placeholders(shapes)
    heads = _open(path, None, shapes).weights
    if any(weight.nf4 for weight in heads.values()):
        raise BadInput(f'{path} has its action heads in NF4, which cannot be read by rows. Set "actions.heads".')
    return heads


def _stand_ins(request: CosmosRequest, is_nf4: bool) -> Components:
    config = PUBLISHED[request.model]
    weights = placeholders(config.shapes(request.sound))
    if is_nf4:
        weights |= as_if_quantized({name: weights[name] for name in weights if name.startswith("layers.")}, "nf4")
    sound = Component(SoundConfig().decoder(), {}) if request.sound else None
    return Components(Component(config, weights), Component(VAE_22, {}), sound)
