"""From diffusers' and transformers' names to those in published single files.

Written apart from the product's tables, which go the other way, so that a slip in one shows.
"""

import re


def _substitute(name, *rules):
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def original_transformer(name):
    return _substitute(
        name,
        (r"^scale_shift_table", "head.modulation"),
        ("scale_shift_table", "modulation"),
        ("proj_out", "head.head"),
        (r"condition_embedder\.(text|time)_embedder\.linear_(\d)", lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}"),
        (r"condition_embedder\.time_proj", "time_projection.1"),
        ("attn1", "self_attn"),
        ("attn2", "cross_attn"),
        (r"to_out\.0", "o"),
        (r"\.to_", "."),
        (r"net\.0\.proj", "0"),
        (r"net\.2", "2"),
        ("norm2", "norm3"),
    )


def llama_cpp_text(name):
    return _substitute(
        name,
        ("shared", "token_embd"),
        (r"encoder\.final_layer_norm", "enc.output_norm"),
        (r"encoder\.block", "enc.blk"),
        (r"layer\.0\.SelfAttention\.relative_attention_bias", "attn_rel_b"),
        (r"layer\.0\.SelfAttention\.", "attn_"),
        (r"layer\.0\.layer_norm", "attn_norm"),
        (r"layer\.1\.layer_norm", "ffn_norm"),
        (r"layer\.1\.DenseReluDense\.(\w+)", lambda m: {"wi_0": "ffn_gate", "wi_1": "ffn_up", "wo": "ffn_down"}[m[1]]),
    )


def original_text(name):
    return _substitute(
        llama_cpp_text(name),
        ("token_embd", "token_embedding"),
        (r"enc\.output_norm", "norm"),
        (r"enc\.blk", "blocks"),
        ("attn_rel_b", "pos_embedding.embedding"),
        ("attn_norm", "norm1"),
        ("ffn_norm", "norm2"),
        ("attn_", "attn."),
        ("ffn_gate", "ffn.gate.0"),
        ("ffn_up", "ffn.fc1"),
        ("ffn_down", "ffn.fc2"),
    )


def original_vae(name, is_22, resnets=2):
    if is_22:
        stages = (
            (r"down_blocks\.(\d)\.downsampler", rf"downsamples.\1.downsamples.{resnets}"),
            (r"up_blocks\.(\d)\.upsampler", rf"upsamples.\1.upsamples.{resnets + 1}"),
            (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
        )
    else:
        stages = (
            ("down_blocks", "downsamples"),
            (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{int(m[1]) * (resnets + 2) + int(m[2])}"),
            (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{int(m[1]) * (resnets + 2) + resnets + 1}"),
        )
    return _substitute(
        name,
        *stages,
        (r"\.(norm1|conv1|norm2|conv2)\.", lambda m: f".residual.{dict(norm1=0, conv1=2, norm2=3, conv2=6)[m[1]]}."),  # noqa: C408
        ("conv_shortcut", "shortcut"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        ("conv_in", "conv1"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        ("post_quant_conv", "conv2"),
        ("quant_conv", "conv1"),
    )
