"""Tells which Wan models a file in an added folder can serve, by the same checks that a job makes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from backends.adapters.components.wan_vae import inspect_vae, open_vae
from backends.adapters.recognition import Recognised
from backends.adapters.wan import catalogue, identify
from backends.adapters.wan.names import lora_halves, lora_target
from backends.adapters.wan.variants import PUBLISHED, Variant
from backends.engine.weights.lora import apply_lora, updated_shape
from backends.engine.weights.lora_file import LoraFile, read_lora, sort_keys, without_prefix
from backends.engine.weights.reader import WeightFile
from backends.errors import BadInput

SIZE_NAMES = {1536: "Wan 2.1 1.3B", 3072: "Wan 2.2 5B", 5120: "Wan 14B"}


def recognise(file: WeightFile) -> Recognised | None:
    """None for a file that is not Wan's."""
    if hidden_size := _lora_hidden_size(sort_keys(file)):
        return _lora(file, hidden_size)
    identify.refuse_relatives(file)
    networks = identify.networks_in(file)
    if "transformer" in networks:
        return _transformer(file, networks)
    if "text_encoder" in networks and len(networks) == 1:
        identify.open_text_encoder(file.path, None)
        return Recognised(("text_encoder",), _names(PUBLISHED), "UMT5 text encoder")
    if networks == ("vae",):
        return _vae(file)
    return None


def _names(variants: Sequence[Variant]) -> tuple[str, ...]:
    return tuple(variant.name for variant in variants)


def _has_experts(variants: Sequence[Variant]) -> bool:
    return any(len(variant.experts) == 2 for variant in variants)


def _size_name(hidden_size: int) -> str:
    return SIZE_NAMES.get(hidden_size, f"Wan (hidden size {hidden_size})")


def _transformer(file: WeightFile, networks: tuple[str, ...]) -> Recognised:
    hidden_size, in_channels, *_ = identify.inspect_transformer(file, "transformer").shape("patch_embedding.weight", 3)
    variants = identify.variants_for(hidden_size, in_channels)
    if not variants:
        raise BadInput(
            f"{file.path} is a model built on Wan's, with {in_channels} input channels, which Shoehorn cannot run."
        )
    config = file.path.with_name("config.json")
    is_own_config = file.path.name.startswith("diffusion_pytorch_model") and config.is_file()
    identify.open_transformer(file.path, config if is_own_config else None, variants[0], "transformer")
    mode = "image" if variants[0].needs_image else "text or image" if variants[0].takes_image else "text"
    is_all_in_one = len(networks) > 1
    return Recognised(
        ("checkpoint", *networks) if is_all_in_one else ("transformer",),
        _names(variants),
        f"{_size_name(hidden_size)} ({mode}) {'all-in-one file' if is_all_in_one else 'transformer'}",
        has_experts=_has_experts(variants),
    )


def _vae(file: WeightFile) -> Recognised | None:
    channels = inspect_vae(file).shape("decoder.conv_in.weight", 2)[1]
    variants = [variant for variant in PUBLISHED if variant.vae.latent_channels == channels]
    if not variants:
        return None
    open_vae(file.path, None, variants[0].name, variants[0].vae_name, needs_encoder=False)
    return Recognised(("vae",), _names(variants), variants[0].vae_name)


def _lora_hidden_size(lora: LoraFile) -> int | None:
    """The width that most of its updates to Wan's blocks were made for."""
    starts = tuple(lora_halves(lora.modules).values())
    sizes: Counter[int] = Counter()
    for module in lora.modules:
        own = next((module.removeprefix(start) for start in starts if module.startswith(start)), module)
        target = lora_target(without_prefix(own), "weight") or ""
        if target.startswith("blocks.") and (shape := updated_shape(lora.tensors(module))):
            sizes[shape[0] if target.endswith("ffn.net.2.weight") else shape[1]] += 1
    return sizes.most_common(1)[0][0] if sizes else None


def _lora(file: WeightFile, hidden_size: int) -> Recognised:
    variants = identify.variants_for(hidden_size)
    halves = lora_halves(read_lora(file.path).modules)
    weights = catalogue.stand_ins(replace(variants[0].transformer, hidden_size=hidden_size).shapes(), "F16")
    for under in halves.values() or [""]:
        apply_lora(weights, file.path, 0, lora_target, under)
    return Recognised(
        ("lora",),
        _names(variants),
        f"For {_size_name(hidden_size)}",
        has_experts=_has_experts(variants),
        expert="both" if len(halves) == 2 else next(iter(halves), None),
    )
