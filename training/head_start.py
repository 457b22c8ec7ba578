"""First weights that already do what a network would otherwise spend much of a short run finding."""

import math

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch.nn import Module

SIDEWAYS = ((0, 0, 1), (0, 0, -1), (0, 1, 0), (0, -1, 0))
"""Offsets in frames, rows and columns."""
GATE_ROWS = [2, 5]
SMALLEST_LOG_VARIANCE = -30.0


@torch.no_grad()
def start_vae(vae: AutoencoderKLWan) -> None:
    """The residual branches start silent, and the path around them keeps a signal's size."""
    for name, parameter in vae.named_parameters():
        if name.endswith(("conv2.weight", "proj.weight", "bias")):
            parameter.zero_()
        elif name.endswith("weight") and name != "decoder.conv_out.weight":
            torch.nn.init.orthogonal_(parameter)
    for first in (vae.encoder.conv_in, vae.decoder.conv_in):  # Or the norms would magnify bare ground.
        first.bias.normal_(std=0.3)
    # The posterior has no variance: training adds noise of its own.
    vae.quant_conv.weight[vae.z_dim :] = 0
    vae.quant_conv.bias[vae.z_dim :] = SMALLEST_LOG_VARIANCE


@torch.no_grad()
def start_transformer(transformer: WanTransformer3DModel) -> None:
    """Passes the noise through, opens the gates, and aims some heads at their neighbours."""
    _pass_noise_through(transformer)
    for index, block in enumerate(transformer.blocks):
        block.scale_shift_table[:, GATE_ROWS] += 0.5
        for head, offset in enumerate((*SIDEWAYS, ((-1, 1)[index % 2], 0, 0))):
            _aim(block.attn1, head, offset, transformer.config.attention_head_dim)
        for norm in (block.attn2.norm_q, block.attn2.norm_k):  # Or 500 rows of padding drown a caption's few words.
            norm.weight *= 1.5


def _pass_noise_through(transformer: WanTransformer3DModel) -> None:
    """At high noise the velocity is nearly the input. A constant beside it keeps the norms from erasing its size."""
    embedding = transformer.patch_embedding
    head = transformer.proj_out
    values, width = head.weight.shape
    basis = torch.linalg.qr(torch.randn(width, values + 1)).Q
    embedding.weight.copy_(math.sqrt(width / values) * basis[:, 1:].reshape(embedding.weight.shape))
    embedding.bias.copy_(math.sqrt(width) * basis[:, 0])
    # Channels come first in the embedding's input, and last in the head's output.
    head.weight.copy_(embedding.weight.flatten(2).permute(2, 1, 0).flatten(0, 1) * math.sqrt(2) * values / width)


def _aim(attention: Module, head: int, offset: tuple[int, int, int], head_dim: int) -> None:
    """Makes a head look at one neighbour, through each axis's fastest rotary pair, which turns a radian a token."""
    spatial = 2 * (head_dim // 6)
    for start, steps in zip((0, head_dim - 2 * spatial, head_dim - spatial), offset, strict=True):
        pair = slice(head * head_dim + start, head * head_dim + start + 2)
        for part, angle in (("q", steps), ("k", 0)):
            projection = attention.get_submodule(f"to_{part}")
            projection.get_parameter("weight")[pair] = 0
            projection.get_parameter("bias")[pair] = 3 * torch.tensor([math.cos(angle), math.sin(angle)])
            attention.get_parameter(f"norm_{part}.weight")[pair] = 2
