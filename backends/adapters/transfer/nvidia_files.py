"""NVIDIA's own weight files. Each holds a transformer and one controlnet, under NVIDIA's names."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from backends.adapters.components.component import Component
from backends.adapters.transfer.config import ControlConfig, TransformerConfig
from backends.engine.weights.reader import WeightFile, open_torch_weights, open_weights, take_weights
from backends.engine.weights.stored import Shape, Weight, placeholders, under
from backends.errors import BadInput

DISTILLED_FOLDER = "distilled/general/edge"
DISTILLED_NAME = "41f07f13-f2e4-4e34-ba4c-86f595acbc20_ema_bf16.pt"
DISTILLED_REVISION = "bbaeedb2b57cc8b14a44653099e2551adb69dcc7"
DISTILLED_BYTES = 4_716_000_000
# From the names of diffusers' models to NVIDIA's, in this order.
RENAMED = {
    r"^transformer_blocks": "blocks",
    r"^patch_embed(_base)?\.proj": "x_embedder.proj.1",
    r"^time_embed\.t_embedder": "t_embedder.1",
    r"^time_embed\.norm": "t_embedding_norm",
    r"^norm_out\.linear_": "final_layer.adaln_modulation.",
    r"^proj_out": "final_layer.linear",
    r"norm1\.linear_": "adaln_modulation_self_attn.",
    r"norm2\.linear_": "adaln_modulation_cross_attn.",
    r"norm3\.linear_": "adaln_modulation_mlp.",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "output_proj",
    r"to_([qkv])": r"\1_proj",
    r"norm_([qk])": r"\1_norm",
    r"ff\.net\.0\.proj": "mlp.layer1",
    r"ff\.net\.2": "mlp.layer2",
}


def is_nvidias(path: Path) -> bool:
    """Whether it is one of NVIDIA's files, as published or converted to another container."""
    marks = ("net.control_embedder.", "net_ema.control_embedder.")
    return path.suffix.lower() == ".pt" or any(name.startswith(marks) for name in open_weights(path).weights)


def open_file(path: Path) -> WeightFile:
    """Its header."""
    return open_torch_weights(path) if path.suffix.lower() == ".pt" else open_weights(path)


def open_nets(
    path: Path | None, config: TransformerConfig, is_distilled: bool
) -> tuple[Component[TransformerConfig], Component[ControlConfig]]:
    """Stand-ins if there is no file yet. The controlnet shares the transformer's embedders and text projection."""
    control = ControlConfig.beside(config)
    shapes = config.shapes()
    control_shapes = control.shapes()
    if is_distilled:
        shapes = _without_style(shapes)
        control_shapes = _without_style(control_shapes)
    if path is None:
        return Component(config, placeholders(shapes)), Component(control, placeholders(control_shapes))
    file = open_file(path)
    weights = under(file.weights, "net_ema.") or under(file.weights, "net.")
    has_style = "img_context_proj.0.weight" in weights
    if is_distilled and (has_style or not weights):
        raise BadInput(f"{path} is not NVIDIA's distilled edge model. Use the file in {DISTILLED_FOLDER}.")
    if not is_distilled and not has_style:
        raise BadInput(
            f'{path} is not one of the models in NVIDIA\'s folder general. For the distilled one, set "recipe" to '
            '"distilled".'
        )

    def taken(needed: Mapping[str, Shape], is_control: bool) -> dict[str, Weight]:
        names = {name: stored_name(name, is_control) for name in needed}
        found = take_weights(path, weights, {names[name]: shape for name, shape in needed.items()})
        return {name: found[stored] for name, stored in names.items()}

    return Component(config, taken(shapes, False), file), Component(control, taken(control_shapes, True), file)


def _without_style(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Unlike its teacher, the distilled model has no attention to a style image."""
    return {name: shape for name, shape in shapes.items() if "img" not in name}


@cache
def stored_name(name: str, is_control: bool) -> str:
    """NVIDIA's name for a weight of the transformer or of the controlnet."""
    if is_control and name == "patch_embed.proj.weight":
        return "control_embedder.proj.1.weight"
    for ours, theirs in RENAMED.items():
        name = re.sub(ours, theirs, name)
    return name
