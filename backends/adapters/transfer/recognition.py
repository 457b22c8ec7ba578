"""Tells which of Transfer's parts a file in an added folder is. Its sizes are checked by the job."""

import re

from backends.adapters.recognition import Recognised
from backends.adapters.transfer.config import LABEL
from backends.adapters.transfer.request import MODEL
from backends.adapters.video.controls.clip import ESTIMATORS
from backends.engine.weights.reader import WeightFile
from backends.files import read_json_object

PARTS = (
    (r"^net(_ema)?\.control_embedder\.", "transformer", "transformer with its controlnet"),
    (r"^control_blocks\.0\.norm1\.linear_1\.", "controlnet", "controlnet"),
    (r"^img_context_proj\.0\.", "transformer", "transformer"),
)


def recognise(file: WeightFile) -> Recognised | None:
    """None for a file that is neither Transfer's nor one of the models that compute its controls."""
    names = "\n".join(file.weights)
    for mark, kind, title in PARTS:
        if re.search(mark, names, re.MULTILINE):
            return Recognised((kind,), (MODEL,), f"{LABEL} {title}")
    config = file.path.with_name("config.json")
    if file.path.name.startswith("model") and config.is_file():
        model_type = read_json_object(config).get("model_type")
        for name, (_, model_types) in ESTIMATORS.items():
            if model_type in model_types:
                return Recognised(("estimator",), (MODEL,), f"{model_type}, for estimators.{name}")
    return None
