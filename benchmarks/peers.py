"""One transformer pass in stock diffusers: resident, group-offloaded, and under mmgp. None is capped."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from diffusers import GGUFQuantizationConfig, WanTransformer3DModel

from backends.adapters.video.clip import Clip
from backends.adapters.wan.config import PATCH
from benchmarks.cases import ACCURACY_CLIP, TIMESTEP, Suite
from benchmarks.measure import recorded, relative_error, seconds_of
from benchmarks.weights import DEVICE, random_weight


def _load(suite: Suite, path: Path, device: str) -> Any:
    config = suite.variant.transformer
    saved = {"num_attention_heads": config.heads, "ffn_dim": config.ffn_dim, "num_layers": config.layers}
    saved |= {"in_channels": config.in_channels, "out_channels": config.out_channels}
    if path.suffix == ".gguf":
        (path.parent / "config.json").write_text(json.dumps(saved | {"_class_name": "WanTransformer3DModel"}))
        quantization = GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
        return WanTransformer3DModel.from_single_file(
            str(path), config=str(path.parent), quantization_config=quantization, torch_dtype=torch.bfloat16
        ).to(device)
    with init_empty_weights():
        model = WanTransformer3DModel(**saved)
    state = {}
    for name, shape in config.shapes().items():  # The file's values, in the types that `from_pretrained` gives.
        is_precise = any(part in model._keep_in_fp32_modules for part in name.split("."))
        state[name] = random_weight(name, shape).to(device, torch.float32 if is_precise else torch.bfloat16)
    model.load_state_dict(state, assign=True)
    return model.to(device).eval()


def _pass(model: Any, suite: Suite, clip: Clip, dtype: torch.dtype = torch.bfloat16) -> Callable[[], torch.Tensor]:
    latents, prompt = (tensor[None].to(DEVICE, dtype) for tensor in suite.inputs(clip))
    # The 5B's pipeline gives every token its own timestep.
    shape = (1, math.prod(clip.token_grid(suite.variant.vae, PATCH))) if suite.variant.boundary is None else (1,)
    timestep = torch.full(shape, TIMESTEP, device=DEVICE)
    return torch.no_grad()(lambda: model(latents, timestep, prompt, return_dict=False)[0][0])


def _time_cases(model: Any, suite: Suite, contender: str) -> None:
    for case in suite.cases:
        with recorded(weights=suite.name, clip=case.label, contender=contender) as row:
            forward = _pass(model, suite, case.clip)
            # A long pass is warmed up in full only for the baseline; the others have just run the shorter one.
            if contender == "stock" or case is suite.cases[0] or case.repeats > 1:
                forward()
            row["seconds"] = seconds_of(forward, case.repeats)


def reference(suite: Suite, path: Path, skipped: Sequence[str]) -> None:
    """Prints diffusers' rows for the suite."""
    model = _load(suite, path, DEVICE)
    _time_cases(model, suite, "stock")
    if "accuracy" not in skipped:
        _compare_velocities(model, suite, path)
    if "offload" not in skipped:
        model.to("cpu")
        model.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level", use_stream=DEVICE != "cpu")
        _time_cases(model, suite, "group offload")


def _compare_velocities(model: Any, suite: Suite, path: Path) -> None:
    with recorded(weights=suite.name, contender="accuracy") as row:
        found = _pass(model, suite, ACCURACY_CLIP)().cpu()
        if path.suffix == ".gguf":
            expected = found
            row["reference"] = "stock bfloat16"
        else:
            types = {name: parameter.dtype for name, parameter in model.named_parameters()}
            expected = _pass(model.float(), suite, ACCURACY_CLIP, torch.float32)().cpu()
            row["reference"] = "float32"
            row["stock"] = relative_error(found, expected)
            for name, parameter in model.named_parameters():
                parameter.data = parameter.data.to(types[name])
        for ours in path.parent.glob("velocity-*.npy"):
            row[ours.stem.removeprefix("velocity-")] = relative_error(torch.from_numpy(np.load(ours)), expected)


def mmgp(suite: Suite, path: Path) -> None:
    """Prints the rows of diffusers' model under mmgp's offloading."""
    from mmgp import offload  # GPL: a peer here, never a dependency.

    model = _load(suite, path, "cpu").bfloat16()
    offload.all(
        {"transformer": model}, pinnedMemory=True, quantizeTransformer=False, budgets={"*": 100}, verboseLevel=0
    )
    _time_cases(model, suite, "mmgp")
