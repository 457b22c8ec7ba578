"""The order in which the transformer's blocks and the controlnets' run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from backends.adapters.transfer.config import STYLE_ROLES, ControlConfig, TextConfig, TransformerConfig
from backends.engine.weights.stored import Weight, Weights, under

MAIN = "transformer"


@dataclass(frozen=True)
class Nets:
    config: TransformerConfig
    weights: Mapping[str, Weights]
    """`MAIN`'s, and each control's."""
    attends_to_image: bool = True

    def order(self) -> list[tuple[str, str]]:
        """Each block's net and prefix. A control's block runs when its residual is due, so none has to be kept."""
        every = self.config.controlnet_block_every_n
        order = []
        joints = ControlConfig(n_controlnet_blocks=self.config.num_layers).block_prefixes()
        for index, prefix in enumerate(self.config.block_prefixes()):
            order.append((MAIN, prefix))
            if index % every == 0:
                order += [(name, joints[index // every]) for name in self.weights if name != MAIN]
        return order

    def blocks(self, type_name: str, has_style: bool) -> list[dict[str, Weight]]:
        """With no style image all its tokens are equal, so attending to them needs no queries or keys."""
        unused: tuple[str, ...] = () if has_style else STYLE_ROLES
        if not self.attends_to_image:
            unused = (*STYLE_ROLES, "attn2.v_img.weight")
        blocks = (under(self.weights[net], prefix) for net, prefix in self.order())
        return [
            {name: weight.held_as(type_name) for name, weight in block.items() if name not in unused}
            for block in blocks
        ]

    def quantizable(self) -> dict[str, dict[str, Weight]]:
        """The blocks' matrices, but for the small ones that set every token's scale."""
        return {
            net: {name: weight for name, weight in weights.items() if "_blocks." in name and ".norm" not in name}
            for net, weights in self.weights.items()
        }

    def replacing(self, parts: Mapping[str, Weights]) -> "Nets":
        """With each net's weights in `parts` in place of its own."""
        return replace(self, weights={net: {**weights, **parts[net]} for net, weights in self.weights.items()})


def text_type(type_name: str) -> str:
    """Qwen2.5's hidden states overflow float16."""
    return "F32" if type_name == "F16" else type_name


def text_blocks(config: TextConfig, weights: Weights, type_name: str) -> list[dict[str, Weight]]:
    """The text encoder's layers, by role."""
    return [{role: weights[name].held_as(type_name) for role, name in layer.items()} for layer in config.block_names()]
