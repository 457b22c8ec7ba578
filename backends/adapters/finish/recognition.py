"""Tells whether a file in an added folder is an interpolator or an upscaler that finishing runs."""

from contextlib import suppress

from backends.adapters.finish.request import MODEL
from backends.adapters.recognition import Recognised
from backends.adapters.video.finishing.rife_config import read_rife
from backends.adapters.video.finishing.upscaler_config import read_upscaler
from backends.engine.weights.reader import WeightFile
from backends.errors import BadInput


def recognise(file: WeightFile) -> Recognised | None:
    """None for any other network."""
    with suppress(BadInput):
        scale = read_upscaler(file.path, "finish.upscaler").config.scale
        return Recognised(("upscaler",), (MODEL,), f"Upscaler, {scale}x")
    with suppress(BadInput):
        read_rife(file.path, "finish.interpolator")
        return Recognised(("interpolator",), (MODEL,), "RIFE interpolator")
    return None
