"""Wan's text encoder and transformer for training: no look at a value on the host, and no work on padding."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backends.adapters.wan.config import PATCH, TEXT_TOKENS, TextConfig, TransformerConfig
from backends.adapters.wan.text_encoder import position_buckets
from backends.adapters.wan.transformer import rope_cos_sin
from backends.engine.embeddings import timestep_embedding
from training.captions import ROW_TOKENS

HIDDEN = -1e4
"""Added to the scores of keys that must not be seen."""


class BatchedTextEncoder:
    """UMT5's forward over a batch of captions."""

    def __init__(self, config: TextConfig, device: torch.device) -> None:
        self._config = config
        self._buckets = F.one_hot(position_buckets(ROW_TOKENS, config), config.buckets).to(device)

    def __call__(self, weights: Mapping[str, Tensor], ids: Tensor) -> Tensor:
        """[captions, tokens, width], with zeros for padding."""
        config = self._config
        table = weights["shared.weight"]

        def norm(name: str, x: Tensor) -> Tensor:
            return F.rms_norm(x, (config.hidden_size,), weights[f"{name}.weight"], config.eps)

        def linear(name: str, x: Tensor) -> Tensor:
            return F.linear(x, weights[f"{name}.weight"])

        # Matmuls in place of look-ups, whose gradients need a sort.
        x = (ids[..., None] == torch.arange(len(table), device=ids.device)).to(table.dtype) @ table
        padding = (ids == 0).to(x.dtype)
        for index in range(config.layers):
            layer = f"encoder.block.{index}.layer"
            name = f"{layer}.0.SelfAttention"
            normed = norm(f"{layer}.0.layer_norm", x)
            q, k, v = (_heads(linear(f"{name}.{part}", normed), config.heads) for part in "qkv")
            bias = self._buckets.to(x.dtype) @ weights[f"{name}.relative_attention_bias.weight"]
            scores = q @ k.mT + bias.permute(2, 0, 1) + HIDDEN * padding[:, None, None]
            x = x + linear(f"{name}.o", (scores.softmax(dim=-1) @ v).transpose(1, 2).flatten(2))
            name = f"{layer}.1.DenseReluDense"
            normed = norm(f"{layer}.1.layer_norm", x)
            gate = F.gelu(linear(f"{name}.wi_0", normed), approximate="tanh")
            x = x + linear(f"{name}.wo", gate * linear(f"{name}.wi_1", normed))
        return norm("encoder.final_layer_norm", x) * (1 - padding[..., None])


class BatchedTransformer:
    """Wan's forward over a batch of clips."""

    def __init__(self, config: TransformerConfig, grid: tuple[int, int, int], device: torch.device) -> None:
        """`grid` is in tokens: frames, rows and columns."""
        self._config = config
        cos, sin = rope_cos_sin(grid, config.head_dim).to(device).unbind(2)
        self._rope = torch.stack([torch.stack([cos, cos], dim=2), torch.stack([-sin, sin], dim=2)])[:, :, None]
        self._timestep_embeddings = timestep_embedding(range(1001), config.freq_dim).to(device)

    def __call__(
        self,
        weights: Mapping[str, Tensor],
        latents: Tensor,
        timesteps: Tensor,
        present: Tensor,
        text: Tensor,
        text_tokens: Tensor,
    ) -> Tensor:
        """The velocity of [clips, frames, rows, columns, channels] latents.

        `timesteps` (whole numbers) and `present` are [clips, frames]. A frame that is not present is not attended to,
        so that one batch holds clips of every length.
        """
        config = self._config
        dtype = text.dtype
        width = (config.hidden_size,)
        eps = config.eps
        cos, sin = self._rope.to(dtype)

        def linear(name: str, x: Tensor) -> Tensor:
            return F.linear(x, weights[f"{name}.weight"].flatten(1), weights[f"{name}.bias"])

        def rotated(x: Tensor) -> Tensor:
            pairs = x.unflatten(2, (config.heads, -1, 2))
            return torch.addcmul(pairs * cos, pairs.flip(4), sin).flatten(2)

        def attention(name: str, x: Tensor, context: Tensor | None, bias: Tensor) -> Tensor:
            tokens = x.flatten(1, 2)
            source = tokens if context is None else context
            q = F.rms_norm(linear(f"{name}.to_q", tokens), width, weights[f"{name}.norm_q.weight"], eps)
            k = F.rms_norm(linear(f"{name}.to_k", source), width, weights[f"{name}.norm_k.weight"], eps)
            if context is None:
                q = rotated(q)
                k = rotated(k)
            q, k, v = (_heads(part, config.heads) for part in (q, k, linear(f"{name}.to_v", source)))
            with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
                attended = F.scaled_dot_product_attention(q, k, v, bias[:, None, None])
            return linear(f"{name}.to_out.0", attended.transpose(1, 2).flatten(2)).view(x.shape)

        def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return torch.addcmul(shift, F.layer_norm(x, width, eps=eps), 1 + scale)

        time = linear("condition_embedder.time_embedder.linear_1", self._timestep_embeddings[timesteps].to(dtype))
        time = linear("condition_embedder.time_embedder.linear_2", F.silu(time))[:, :, None]
        block_time = linear("condition_embedder.time_proj", F.silu(time)).unflatten(3, (6, -1))
        text = F.gelu(linear("condition_embedder.text_embedder.linear_1", text), approximate="tanh")
        text = linear("condition_embedder.text_embedder.linear_2", text)

        cells = latents.to(dtype).unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
        x = linear("patch_embedding", cells.permute(0, 1, 2, 4, 6, 3, 5).flatten(4).flatten(2, 3))
        frame_bias = (HIDDEN * ~present)[:, :, None].expand(x.shape[:3]).flatten(1).to(dtype)
        # Wan attends to all the padding after a prompt. Its rows are alike, so a few weighted ones stand for them.
        used = text_tokens.sum(dim=1, keepdim=True)
        text_bias = (((TEXT_TOKENS - used) / (text.shape[1] - used)).log() * ~text_tokens).to(dtype)
        for index in range(config.layers):
            name = f"blocks.{index}"
            shift, scale, gate, *later = (block_time + weights[f"{name}.scale_shift_table"]).unbind(3)
            x = torch.addcmul(x, attention(f"{name}.attn1", modulated(x, shift, scale), None, frame_bias), gate)
            normed = F.layer_norm(x, width, weights[f"{name}.norm2.weight"], weights[f"{name}.norm2.bias"], eps)
            x = x + attention(f"{name}.attn2", normed, text, text_bias)
            shift, scale, gate = later
            hidden = F.gelu(linear(f"{name}.ffn.net.0.proj", modulated(x, shift, scale)), approximate="tanh")
            x = torch.addcmul(x, linear(f"{name}.ffn.net.2", hidden), gate)
        x = linear("proj_out", modulated(x, *(time[:, :, :, None] + weights["scale_shift_table"]).unbind(3)))
        x = x.view(*cells.shape[:3], cells.shape[4], PATCH, PATCH, -1)
        return x.transpose(3, 4).reshape(latents.shape)


def _heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, (heads, -1)).transpose(1, 2)
