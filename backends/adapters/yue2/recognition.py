"""Tells which of YuE2's parts a file in an added folder is."""

from backends.adapters.recognition import Recognised
from backends.adapters.yue2 import one_file
from backends.adapters.yue2.config import TransformerConfig, stored_vae_name
from backends.adapters.yue2.loras import attach_loras, parts_of
from backends.adapters.yue2.request import MODEL, Lora
from backends.adapters.yue2.sheetsage.config import is_sheetsage, open_sheetsage
from backends.engine.weights.lora_file import sort_keys
from backends.engine.weights.reader import WeightFile, take_weights
from backends.engine.weights.stored import placeholders
from backends.errors import BadInput


def recognise(file: WeightFile) -> Recognised | None:
    """None for a file that is not YuE2's."""
    if one_file.is_one_file(file.weights):
        weights = one_file.as_published(file.path, file.weights)
        take_weights(file.path, weights, one_file.transformer_config(file.path, weights).shapes())
        return Recognised(("checkpoint", "transformer", "vae"), (MODEL,), "YuE2 all-in-one file")
    if "vae2llm.weight" in file.weights and any(".nar_" in name for name in file.weights):
        return Recognised(("transformer",), (MODEL,), "YuE2 transformer")
    if stored_vae_name("decoder.snake1.alpha") in file.weights:
        one_file.vae_config(file.path, file.weights)
        return Recognised(("vae",), (MODEL,), "YuE2 VAE")
    if is_sheetsage(file.weights):
        open_sheetsage(file.path)
        return Recognised(("transcriber",), (MODEL,), "SheetSage2 transcriber")
    if parts_of(sort_keys(file)) and (any("nar_" in name for name in file.weights) or _fits_published(file)):
        return Recognised(("lora",), (MODEL,), "For YuE2")
    return None


def _fits_published(file: WeightFile) -> bool:
    """Any language model's LoRA has the token half's names, so only the sizes tell."""
    weights = placeholders(TransformerConfig().shapes())
    try:
        attach_loras(weights, [Lora.model_construct(path=file.path, strength=0)])
    except BadInput:
        return False
    return True
