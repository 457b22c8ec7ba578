"""Every published spelling of Wan's tensors, translated to diffusers' and transformers' names."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Literal

# Original module -> diffusers module.
_TOP = {
    "patch_embedding": "patch_embedding",
    "text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "time_projection.1": "condition_embedder.time_proj",
    "head.head": "proj_out",
    "head.modulation": "scale_shift_table",
}
_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_BLOCK = {
    "norm3": "norm2",
    "ffn.0": "ffn.net.0.proj",
    "ffn.2": "ffn.net.2",
    "modulation": "scale_shift_table",
    **{f"self_attn.{old}": f"attn1.{new}" for old, new in _ATTENTION.items()},
    **{f"cross_attn.{old}": f"attn2.{new}" for old, new in _ATTENTION.items()},
}
_MODULATION = "scale_shift_table"


@cache
def _flattened(in_block: bool) -> dict[str, str]:
    """kohya writes underscores for dots, so both spellings are matched with their dots flattened."""
    table = _BLOCK if in_block else _TOP
    return {spelling.replace(".", "_"): new for old, new in table.items() for spelling in (old, new)}


def _transformer_module(name: str) -> str | None:
    flat = name.replace(".", "_")
    if match := re.fullmatch(r"blocks_(\d{1,4})_(.+)", flat):
        module = _flattened(True).get(match[2])
        return module and f"blocks.{int(match[1])}.{module}"
    return _flattened(False).get(flat)


def transformer_name(name: str) -> str:
    """diffusers' name for a tensor of the transformer, or the name as it is if it has none."""
    name = re.sub(r"^(model\.)?diffusion_model\.", "", name)
    stem, _, part = name.rpartition(".")
    if part in ("weight", "bias"):
        module = _transformer_module(stem)
        return f"{module}.{part}" if module else name
    return _transformer_module(name) or name


def lora_target(module: str, part: str) -> str | None:
    """The weight that a LoRA's `module` and `part` ("weight", "bias" or "modulation") refer to."""
    target = _transformer_module(f"{module}.modulation" if part == "modulation" else module)
    if target is None or target.endswith(_MODULATION):
        return None if part == "bias" else target
    return f"{target}.{part}"


def lora_halves(modules: Iterable[str]) -> dict[Literal["high", "low"], str]:
    """How each expert's keys start, in a LoRA that tells them apart. Empty for one that does not.

    ai-toolkit writes `transformer_1` and `transformer_2`, and diffusers `transformer` and `transformer_2`.
    """
    starts = {match[1]: match[0] for module in modules if (match := re.match(r".*?transformer(_[12]|)[._]", module))}
    if not starts.keys() & {"_1", "_2"}:
        return {}
    found: dict[Literal["high", "low"], str | None] = {
        "high": starts.get("_1", starts.get("")),
        "low": starts.get("_2"),
    }
    return {level: start for level, start in found.items() if start}


_TEXT_LAYERS = {
    "0.layer_norm": ("attn_norm", "norm1"),
    **{f"0.SelfAttention.{part}": (f"attn_{part}", f"attn.{part}") for part in "qkvo"},
    "0.SelfAttention.relative_attention_bias": ("attn_rel_b", "pos_embedding.embedding"),
    "1.layer_norm": ("ffn_norm", "norm2"),
    "1.DenseReluDense.wi_0": ("ffn_gate", "ffn.gate.0"),
    "1.DenseReluDense.wi_1": ("ffn_up", "ffn.fc1"),
    "1.DenseReluDense.wo": ("ffn_down", "ffn.fc2"),
}  # transformers' name -> (llama.cpp's, Wan's own)
_TEXT_LAYER_OF = {spelling: new for new, spellings in _TEXT_LAYERS.items() for spelling in spellings}
_TEXT_ENDS = {
    **dict.fromkeys(("token_embd.weight", "token_embedding.weight", "encoder.embed_tokens.weight"), "shared.weight"),
    **dict.fromkeys(("enc.output_norm.weight", "norm.weight"), "encoder.final_layer_norm.weight"),
}


def text_name(name: str) -> str:
    """transformers' name for a tensor of UMT5, or the name as it is if it has none."""
    name = name.removeprefix("umt5xxl.").removeprefix("transformer.")
    match = re.fullmatch(r"(?:enc\.blk|blocks)\.(\d+)\.(.+)\.weight", name)
    if match and match[2] in _TEXT_LAYER_OF:
        return f"encoder.block.{match[1]}.layer.{_TEXT_LAYER_OF[match[2]]}.weight"
    return _TEXT_ENDS.get(name, name)
