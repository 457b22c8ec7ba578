"""A small real language model's perplexity with our quantizers and low-precision matmuls in its blocks' linear layers.

python -m benchmarks.quality.perplexity [--model HUB_ID] [--tokens N]

The text is the Python language reference that comes with Python. The model is downloaded from the hub.
"""

import argparse
import itertools
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from backends.engine.devices.device import open_device
from backends.engine.layers import Layer
from backends.engine.planning.low_precision import KernelConfig, LowPrecision, Roundable
from backends.engine.planning.plan import PhasePlan, Placement, Plan
from backends.engine.runtime import Engine
from backends.engine.weights.quantized import METHODS
from backends.engine.weights.reader import open_weights
from backends.units import GIB
from benchmarks.measure import Silent

WINDOW = 1024
SETTINGS = (
    *itertools.product(["none"], (None, "int8", "fp8", "fp16")),
    *itertools.product(METHODS, (None, "int8", "fp8")),
)


class OurLinear(torch.nn.Module):
    """One of the engine's layers, in the place of torch's."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._layer(x[0].contiguous())[None]


def plan_for(quantization: str, matmul: str | None) -> Plan:
    """The least plan that makes the engine use this quantization and matmul."""
    reading = PhasePlan("read", Placement(), {}, 0, 0, 1, "read", False, Roundable(0, 0, 0, 0, (0, 0)))
    phases = (reading,) if quantization == "none" else (replace(reading, name="quantize"), reading)
    low_precision = LowPrecision(KernelConfig(matmul) if matmul else None)
    return Plan("phase", quantization, "float32", "", 4 * GIB, 4 * GIB, phases, low_precision=low_precision)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16 * WINDOW)
    arguments = parser.parse_args()
    folder = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "model.safetensors", "merges.txt"]))
    device = open_device()
    text = "\n".join(sorted(set(topics.values())))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device.torch)
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt", verbose=False).input_ids.to(device.torch)
    windows = ids[:, : arguments.tokens].split(WINDOW, dim=1)

    def perplexity() -> float:
        return math.exp(sum(float(model(each, labels=each).loss) for each in windows) / len(windows))

    reference = perplexity()
    names = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and ".layers." in name]
    stored = open_weights(folder / "model.safetensors").weights
    weights = {key: weight for key, weight in stored.items() if key.rpartition(".")[0] in names}
    with tempfile.TemporaryDirectory() as cache:
        engine = Engine(device, Path(cache))
        for quantization, matmul in SETTINGS:
            with engine.run(plan_for(quantization, matmul), Silent()) as run:
                held = run.quantized({"blocks": weights})["blocks"]
                with run.phase("read") as phase:
                    block = phase.load(held)
                    for name in names:
                        model.set_submodule(name, OurLinear(phase.layers.linear(block, name)))
                    found = perplexity()
            row = {"quantization": quantization, "matmul": matmul, "perplexity": round(found, 3)}
            print(json.dumps(row | {"percent_over_reference": round(100 * (found / reference - 1), 2)}), flush=True)
        engine.close()


if __name__ == "__main__":
    main()
