"""Wan's VAE over whole clips at once, in far fewer kernels than diffusers' chunk by chunk forward.

Tensors are [clips, frames, rows, columns, channels].
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.vae.config import Stage, VaeConfig


class BatchedVae:
    """Clips are [clips, frames, rows, columns, channels], in pixels or in latents."""

    def __init__(self, config: VaeConfig, weights: Mapping[str, Tensor]) -> None:
        self._config = config
        self._weights = weights

    def encode(self, clips: Tensor) -> Tensor:
        """The posterior's mean."""
        count, frames, rows, columns, _ = clips.shape
        patch = self._config.patch
        x = clips.to(self._weights["quant_conv.bias"].dtype)
        x = x.reshape(count, frames, rows // patch, patch, columns // patch, patch, 3)
        x = self._convolve("encoder.conv_in", x.permute(0, 1, 2, 4, 6, 5, 3).flatten(4))
        for stage in self._config.encoder_stages():
            x = self._shrink(stage, self._resnets(stage, x)) + _averaged(stage, x)
        x = self._convolve("encoder.conv_out", F.silu(self._norm("encoder.norm_out", self._middle("encoder", x))))
        return self._convolve("quant_conv", x)[..., : self._config.latent_channels]

    def decode(self, latents: Tensor) -> Tensor:
        x = self._convolve("post_quant_conv", latents.to(self._weights["post_quant_conv.bias"].dtype))
        x = self._middle("decoder", self._convolve("decoder.conv_in", x))
        for stage in self._config.decoder_stages():
            hidden = self._resnets(stage, x)
            x = self._enlarge(stage, hidden) + _repeated(stage, x) if stage.resampler else hidden
        x = self._convolve("decoder.conv_out", F.silu(self._norm("decoder.norm_out", x)))
        patch = self._config.patch
        return torch.unflatten(x, 4, (3, patch, patch)).permute(0, 1, 2, 6, 3, 5, 4).flatten(4, 5).flatten(2, 3)

    def _convolve(self, name: str, x: Tensor, stride: tuple[int, int, int] = (1, 1, 1)) -> Tensor:
        """Causal and size-keeping, unless strided."""
        weight = self._weights[f"{name}.weight"]
        bias = self._weights[f"{name}.bias"]
        weight = weight if weight.ndim == 5 else weight[:, :, None]
        frames, side = weight.shape[2:4]
        if frames == side == 1:
            return F.linear(x, weight.flatten(1), bias)
        halo = side // 2 if stride == (1, 1, 1) else 0
        if frames > 1 and stride == (1, 1, 1):
            x = F.pad(x, (0, 0, 0, 0, 0, 0, frames - 1, 0))
        x = x.contiguous().permute(0, 4, 1, 2, 3)
        return F.conv3d(x, weight, bias, stride, (0, halo, halo)).permute(0, 2, 3, 4, 1)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        scale: Tensor = x.shape[-1] ** 0.5 / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-12)
        return x * scale * self._weights[f"{name}.gamma"].flatten()

    def _resnet(self, name: str, x: Tensor) -> Tensor:
        hidden = self._convolve(f"{name}.conv1", F.silu(self._norm(f"{name}.norm1", x)))
        hidden = self._convolve(f"{name}.conv2", F.silu(self._norm(f"{name}.norm2", hidden)))
        return hidden + (x if x.shape == hidden.shape else self._convolve(f"{name}.conv_shortcut", x))

    def _resnets(self, stage: Stage, x: Tensor) -> Tensor:
        for name in stage.resnets:
            x = self._resnet(name, x)
        return x

    def _middle(self, half: str, x: Tensor) -> Tensor:
        x = self._resnet(f"{half}.mid_block.resnets.0", x)
        name = f"{half}.mid_block.attentions.0"
        q, k, v = self._convolve(f"{name}.to_qkv", self._norm(f"{name}.norm", x)).flatten(2, 3).chunk(3, dim=-1)
        attended = (q @ k.mT * q.shape[-1] ** -0.5).softmax(dim=-1) @ v
        return self._resnet(f"{half}.mid_block.resnets.1", x + self._convolve(f"{name}.proj", attended.view(x.shape)))

    def _shrink(self, stage: Stage, x: Tensor) -> Tensor:
        if stage.resampler:
            x = self._convolve(f"{stage.resampler}.resample.1", F.pad(x, (0, 0, 0, 1, 0, 1)), (1, 2, 2))
        if stage.resamples_time:
            x = torch.cat([x[:, :1], self._convolve(f"{stage.resampler}.time_conv", x, (2, 1, 1))], dim=1)
        return x

    def _enlarge(self, stage: Stage, x: Tensor) -> Tensor:
        if stage.resamples_time:
            halves = self._convolve(f"{stage.resampler}.time_conv", x[:, 1:]).unflatten(4, (2, -1))
            x = torch.cat([x[:, :1], halves.movedim(4, 2).flatten(1, 2)], dim=1)
        x = x[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2, -1).flatten(4, 5).flatten(2, 3)
        return self._convolve(f"{stage.resampler}.resample.1", x)


def _averaged(stage: Stage, x: Tensor) -> Tensor:
    """The encoder's shortcut: time, rows and columns folded into channels, then averaged in groups."""
    moments = 1 + stage.resamples_time
    cell = 2 if stage.resampler else 1
    x = F.pad(x, (0, 0, 0, 0, 0, 0, moments - 1, 0))
    x = x.unflatten(3, (-1, cell)).unflatten(2, (-1, cell)).unflatten(1, (-1, moments))
    x = x.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(4)
    return torch.unflatten(x, 4, (stage.channels, -1)).mean(dim=5)


def _repeated(stage: Stage, x: Tensor) -> Tensor:
    """The decoder's shortcut: channels repeated and dealt out over time, rows and columns."""
    moments = 1 + stage.resamples_time
    x = x[..., None].expand(*x.shape, stage.out_channels * moments * 4 // stage.in_channels).flatten(4)
    x = x.unflatten(4, (-1, moments, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return x.flatten(5, 6).flatten(3, 4).flatten(1, 2)[:, moments - 1 :]
