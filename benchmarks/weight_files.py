"""One A14B pass in 7 GiB from a plain file, beside the same from a ConvRot file and with adapters.

python -m benchmarks.weight_files FOLDER [--home DIR] [--write-only] [--all] [--speed SPEED] [--tiny]
"""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from backends.adapters.video.clip import Clip
from backends.adapters.wan.config import TransformerConfig
from backends.engine.planning.options import MemoryOptions
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.safetensors_file import read_safetensors, safetensors_header
from backends.engine.weights.stored import Shape, bytes_of
from backends.jobs.runner import Runner
from backends.store.home import Home
from benchmarks.cases import SUITES
from benchmarks.measure import recorded, relative_error, seconds_of
from benchmarks.passes import CAP_GIB, loaded
from benchmarks.weights import random_weight, write_safetensors
from tests.support.files import encode_convrot
from tests.support.spellings import original_transformer

SUITE = SUITES["a14b"]
CASES = (("plain", ""), ("convrot", ""), ("plain", "lokr"))
"""Each a file and an adapter. The others are compared with the first."""
FURTHER_CASES = (("convrot", "lokr"), ("plain", "dora"))
REPEATS = 2
LOKR_FACTOR = 8
DORA_RANK = 32


def is_block_matrix(name: str, shape: Shape) -> bool:
    return name.startswith("blocks.") and len(shape) == 2


def write_convrot(path: Path, config: TransformerConfig) -> None:
    """The plain file's weights, with the blocks' matrices as int8 ConvRot."""
    shapes = config.shapes()

    def tensors_of(name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        stored = original_transformer(name)
        if not is_block_matrix(name, shapes[name]):
            return {stored: weight}
        return {stored.removesuffix("weight") + end: part for end, part in encode_convrot(weight)[0].items()}

    index = {
        key: (TYPE_NAMES[tensor.dtype], tuple(tensor.shape))
        for name, shape in shapes.items()
        for key, tensor in tensors_of(name, torch.empty(shape, dtype=torch.bfloat16, device="meta")).items()
    }
    with path.open("wb") as file:
        file.write(safetensors_header(index, {}))
        file.truncate(file.tell() + sum(bytes_of(kind, torch.Size(shape).numel()) for kind, shape in index.values()))
    places, _ = read_safetensors(path)

    def write(name: str) -> None:
        with path.open("r+b") as file:
            for key, tensor in tensors_of(name, random_weight(name, shapes[name])).items():
                file.seek(places[key].offset)
                file.write(tensor.flatten().view(torch.uint8).cpu().numpy().data)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, shapes))


def write_adapter(path: Path, config: TransformerConfig, kind: str) -> None:
    """On every matrix of every block. The LoKr has two whole factors, as ai-toolkit trains it."""
    tensors = {}
    for name, shape in config.shapes().items():
        if not is_block_matrix(name, shape):
            continue
        rows, columns = shape
        parts = {"lokr_w1": (LOKR_FACTOR, LOKR_FACTOR), "lokr_w2": (rows // LOKR_FACTOR, columns // LOKR_FACTOR)}
        module = "diffusion_model." + original_transformer(name).removesuffix("weight")
        if kind == "dora":
            parts = {"lora_A.weight": (DORA_RANK, columns), "lora_B.weight": (rows, DORA_RANK)}
            tensors[f"{module}dora_scale"] = torch.ones(rows, 1, dtype=torch.bfloat16)
        tensors |= {module + end: 0.5 * random_weight(module + end, size).cpu() for end, size in parts.items()}
    save_file(tensors, path)


def write_files(folder: Path, config: TransformerConfig) -> None:
    if (folder / "written").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "plain.safetensors", config.shapes(), original_transformer)
    write_convrot(folder / "convrot.safetensors", config)
    for kind in ("lokr", "dora"):
        write_adapter(folder / f"{kind}.safetensors", config, kind)
    (folder / "written").touch()


def measure(folder: Path, home: Home, cases: Sequence[tuple[str, str]], clip: Clip, speed: str) -> None:
    runner = Runner(home)
    options = MemoryOptions(offload="disk", quantization="none", budget_gib=CAP_GIB, dtype="bfloat16")
    plain: tuple[float, torch.Tensor] | None = None
    for weights, adapter in cases:
        path = folder / f"{weights}.safetensors"
        loras = [{"path": f"{adapter}.safetensors", "expert": "high"}] if adapter else []
        with (
            recorded(weights=weights, adapter=adapter, speed=speed, budget=CAP_GIB) as row,
            loaded(runner, SUITE, path, clip, speed, options, row, loras=loras) as forward,
        ):
            velocity = forward()
            row["seconds"] = seconds_of(forward, REPEATS)
            plain = plain or (row["seconds"], velocity)
            row["ratio"] = round(row["seconds"] / plain[0], 3)
            row["change"] = relative_error(velocity, plain[1])  # ConvRot's rounding, or the adapter's effect.
    runner.engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for 45 GB of weights, which are written once")
    parser.add_argument("--home", type=Path, help="holds the calibration and the autotuning; FOLDER/home by default")
    parser.add_argument("--write-only", action="store_true")
    parser.add_argument("--all", action="store_true", help="also a LoKr on ConvRot, and a DoRA")
    parser.add_argument("--speed", default="exact")
    parser.add_argument("--tiny", action="store_true", help="a small model and clip, to try the benchmark itself")
    arguments = parser.parse_args()
    config = SUITE.variant.transformer
    clip = SUITE.cases[0].clip
    if arguments.tiny:
        config = replace(config, hidden_size=256, ffn_dim=512, layers=1)
        clip = Clip(32, 32, 1)
    folder = arguments.folder.resolve() / ("weight-files-tiny" if arguments.tiny else "weight-files")
    write_files(folder, config)
    if not arguments.write_only:
        home = Home((arguments.home or arguments.folder / "home").resolve())
        measure(folder, home, CASES + FURTHER_CASES if arguments.all else CASES, clip, arguments.speed)


if __name__ == "__main__":
    main()
