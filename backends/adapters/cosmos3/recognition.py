"""Tells whether a file in an added folder is a Cosmos 3 transformer. Its sizes are checked by the job."""

from backends.adapters.cosmos3.config import LABEL
from backends.adapters.cosmos3.request import MODEL
from backends.adapters.recognition import Recognised
from backends.engine.weights.reader import WeightFile


def recognise(file: WeightFile) -> Recognised | None:
    """None for any other file."""
    if "norm_moe_gen.weight" in file.weights:
        return Recognised(("transformer",), (MODEL,), f"{LABEL} transformer")
    return None
