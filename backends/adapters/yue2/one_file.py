"""ComfyUI's YuE2: both halves, the VAE and the tokenizer in one file, with fused projections and no configs."""

import re
from pathlib import Path

from backends.adapters.yue2.config import (
    ACOUSTIC_HALF,
    FUSED,
    HEAD,
    PLACES,
    ROLES,
    TOKEN_HALF,
    TOKEN_TABLE,
    OobleckConfig,
    TransformerConfig,
    stored_vae_name,
)
from backends.engine.weights.stored import Weight, Weights, under
from backends.errors import BadInput

TOKEN_PREFIX = "text_encoders."
ACOUSTIC_PREFIX = "model.diffusion_model."
VAE_PREFIX = "vae."
TOKENIZER = "text_encoders.yue2_tokenizer_json"
_LAYER_WEIGHT = re.compile(r"(model\.layers\.\d+\.)(.+)\.weight")


def is_one_file(weights: Weights) -> bool:
    """By its tensors' names."""
    return f"{ACOUSTIC_PREFIX}vae2llm.weight" in weights and f"{TOKEN_PREFIX}{TOKEN_TABLE}" in weights


def as_published(path: Path, weights: Weights) -> dict[str, Weight]:
    """The transformer's weights under the names that its makers give them. No bytes are read."""
    renamed: dict[str, Weight] = {}
    for half, prefix in ((ACOUSTIC_HALF, ACOUSTIC_PREFIX), (TOKEN_HALF, TOKEN_PREFIX)):
        own = under(weights, prefix)
        names = {pair[TOKEN_HALF]: pair[half] for pair in ROLES.values()}
        for name, weight in own.items():
            if match := _LAYER_WEIGHT.fullmatch(name):
                layer, module = match.groups()
                parts = _split(path, own, layer, module) if module in FUSED else {module: weight}
                renamed |= {f"{layer}{names.get(part, part)}.weight": each for part, each in parts.items()}
            else:
                renamed[HEAD if name == f"model.{HEAD}" else name] = weight
    return renamed


def _split(path: Path, weights: Weights, layer: str, module: str) -> dict[str, Weight]:
    """A fused projection's parts. The last two are equal, and the queries are as many as attention puts out."""
    fused = weights[f"{layer}{module}.weight"]
    out = weights.get(f"{layer}{ROLES['out'][TOKEN_HALF]}.weight")
    if fused.nf4 or out is None or len(fused.shape) != 2 or len(out.shape) != 2:
        raise BadInput(f"{path} stores {layer}{module} in a way that cannot be split. Use the bf16 or int8 edition.")
    counts = [out.shape[1]] if len(FUSED[module]) == 3 else []
    counts += 2 * [max(0, fused.shape[0] - sum(counts)) // 2]
    return {
        ROLES[role][TOKEN_HALF]: fused.rows(sum(counts[:index]), counts[index])
        for index, role in enumerate(FUSED[module])
    }


def transformer_config(path: Path, weights: Weights) -> TransformerConfig:
    """From weights under their published names. What no tensor shows is as in the published config."""
    try:
        shapes = {role: weights[f"model.layers.0.{pair[TOKEN_HALF]}.weight"].shape for role, pair in ROLES.items()}
        [head_dim] = shapes["norm_q"]
        return TransformerConfig(
            hidden_size=shapes["norm1"][0],
            intermediate_size=shapes["up"][0],
            num_hidden_layers=len({match[1] for name in weights if (match := _LAYER_WEIGHT.fullmatch(name))}),
            num_attention_heads=shapes["q"][0] // head_dim,
            num_key_value_heads=shapes["k"][0] // head_dim,
            head_dim=head_dim,
            vocab_size=weights[TOKEN_TABLE].shape[0],
            max_latent_frames=weights[PLACES].shape[0],
        )
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise BadInput(f"{path} is laid out as ComfyUI's YuE2, but its tensors are not that model's.") from error


def vae_config(path: Path, weights: Weights) -> OobleckConfig:
    """From the weights under `VAE_PREFIX`, or those of a VAE's file that has no config beside it."""
    try:
        blocks = range(len(OobleckConfig().decoder_config.strides))
        inputs = [weights[stored_vae_name(f"decoder.block.{index}.conv_t1.weight_v")].shape[0] for index in blocks]
        channels = weights[stored_vae_name("decoder.snake1.alpha")].count
        decoder = {"channels": channels, "c_mults": [count // channels for count in reversed(inputs)]}
        return OobleckConfig.model_validate({"decoder_config": decoder})
    except (LookupError, ValueError, ZeroDivisionError) as error:
        raise BadInput(f'{path} holds a VAE that is not YuE2\'s. Set "files.vae" to the YuE2-Vae folder.') from error
