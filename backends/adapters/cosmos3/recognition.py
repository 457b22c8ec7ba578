"""Tells whether a file in an added folder is a Cosmos 3 transformer. Its sizes are checked by the job."""

from backends.adapters.cosmos3.config import EDGE, LABELS, NANO
from backends.adapters.recognition import Recognised
from backends.engine.weights.reader import WeightFile


def recognise(file: WeightFile) -> Recognised | None:
    """None for any other file."""
    if "norm_moe_gen.weight" not in file.weights:
        return None
    model = EDGE if any("k_norm_und_for_gen" in name for name in file.weights) else NANO
    return Recognised(("transformer",), (model,), f"{LABELS[model]} transformer")
