"""SheetSage2's encoder: a window of sound to the frames that its decoder reads."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.adapters.components.component import Component
from backends.adapters.yue2.sheetsage.config import FEATURES, FFT_SIZE, HEAD_DIM, HOP, SheetSageConfig
from backends.adapters.yue2.sheetsage.layers import attend_unmasked, gelu_, layer_norm, linear
from backends.engine.kernels.norm.plain import rotate_halves
from backends.engine.planning.demand import chunks
from backends.engine.runtime import Phase
from backends.engine.streaming.block import Block
from backends.engine.streaming.store import BlockStore

ROPE_THETA = 10_000
SPECTROGRAM_FRAMES = 2000
"""Made at a time."""
CONVNEXT_EPS = 1e-6


class Encoder:
    """MERT-v2: ConvNeXt stages over a spectrogram, and then a Conformer."""

    def __init__(self, phase: Phase, model: Component[SheetSageConfig], store: BlockStore, dtype: torch.dtype) -> None:
        self._phase = phase
        self._model = model
        self._store = store
        self._dtype = dtype

    def encode(self, spectrogram: Tensor, report: Callable[[float], None], is_last: bool) -> Tensor:
        """From a window's `log_mel` to [frames, the decoder's size], both on the host."""
        config = self._model.config
        x = spectrogram.to(self._phase.device.torch, self._dtype)
        shares = self._phase.tensor(self._model.weights["layer_weight"], self._dtype).softmax(0)
        rope = _rope(len(x) // 4).to(x.device)
        mixed = x.new_zeros(len(rope), config.hidden_size)  # The decoder reads a blend of every layer's output.
        for index, (done, block) in enumerate(self._store.sweep(is_last)):
            layer = index - len(config.stage_depths)
            x = _stage(block, x, config.stage_depths[index]) if layer < 0 else self._conformer(block, x, rope)
            if layer >= -1:
                mixed.addcmul_(x, shares[layer + 1])
            report(done)
        return self._phase.linear(self._model.weights, "encoder_projection", self._dtype)(mixed).cpu()

    def log_mel(self, samples: Tensor) -> Tensor:
        """[frames, bands], in float32 and on the host, where every machine has the transform."""
        names = ("spectrogram.window", "mel_scale.fb", "mel_mean", "mel_std")
        window, filters, mean, deviation = (
            self._phase.tensor(self._model.weights[FEATURES + name]).cpu() for name in names
        )
        padded = F.pad(samples[None], (FFT_SIZE // 2, FFT_SIZE // 2), mode="reflect")[0]
        frames = padded.unfold(0, FFT_SIZE, HOP)[:-1]
        parts = chunks(0, len(frames), SPECTROGRAM_FRAMES)
        power = torch.cat([torch.fft.rfft(frames[part] * window).abs().square_() @ filters for part in parts])
        return (10 * power.clamp_min_(1e-10).log10_() - mean) / deviation.clamp_min(1e-5)

    def _conformer(self, block: Block, x: Tensor, rope: Tensor) -> Tensor:
        x.add_(_feed_forward(block, "ffn1", x), alpha=0.5)
        x += self._attention(block, layer_norm(block, "attn_layer_norm", x), rope)
        x += _convolution(block, layer_norm(block, "conv_module.layer_norm", x))
        x.add_(_feed_forward(block, "ffn2", x), alpha=0.5)
        return layer_norm(block, "final_layer_norm", x)

    def _attention(self, block: Block, x: Tensor, rope: Tensor) -> Tensor:
        query, key, value = (linear(block, f"attn.{name}_proj", x) for name in ("query", "key", "value"))
        for projected in (query, key):
            heads = projected.view(len(x), -1, HEAD_DIM)
            rotate_halves(heads.clone(), rope, out=heads)
        return linear(block, "attn.out_proj", attend_unmasked(self._phase, query, key, value))


def _rope(frames: int) -> Tensor:
    """[frames, pairs, (cos, sin)]."""
    angles = torch.arange(frames)[:, None] * (1 / ROPE_THETA ** (torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def _stage(block: Block, x: Tensor, depth: int) -> Tensor:
    """ConvNeXt layers, after halving the number of frames in all stages but the first."""
    if block.has("resampling_layer.0"):
        normed = layer_norm(block, "resampling_layer.0", x, CONVNEXT_EPS)
        x = linear(block, "resampling_layer.2", normed.unfold(0, 2, 2).flatten(1))
    for index in range(depth):
        x += _convnext(block, f"convnext_layers.{index}", x)
    return x


def _convnext(block: Block, name: str, x: Tensor) -> Tensor:
    x = _depthwise(block, f"{name}.depthwise_block.1", x).add_(block.tensor(f"{name}.depthwise_block.1.bias", x.dtype))
    name += ".pointwise_block"
    x = gelu_(linear(block, f"{name}.1", layer_norm(block, f"{name}.0", x, CONVNEXT_EPS)))
    # Global response normalization: each channel is scaled by its energy over the window, against the others'.
    energy = torch.linalg.vector_norm(x, dim=0, dtype=torch.float32)
    gain, bias = (block.tensor(f"{name}.3.{part}", torch.float32).flatten() for part in ("weight", "bias"))
    x.mul_(1 + gain * energy / (energy.mean() + CONVNEXT_EPS)).add_(bias)
    return linear(block, f"{name}.4", x)


def _feed_forward(block: Block, name: str, x: Tensor) -> Tensor:
    hidden = linear(block, f"{name}.w_1", layer_norm(block, f"{name}_layer_norm", x))
    return linear(block, f"{name}.w_2", gelu_(hidden))


def _convolution(block: Block, x: Tensor) -> Tensor:
    name = "conv_module.conv_block"
    x = _depthwise(block, f"{name}.3", F.glu(linear(block, f"{name}.1", x)))
    return linear(block, f"{name}.6", gelu_(layer_norm(block, f"{name}.4.1", x)))


def _depthwise(block: Block, name: str, x: Tensor) -> Tensor:
    kernel = block.tensor(f"{name}.weight", x.dtype)
    return F.conv1d(x.T, kernel, padding=kernel.shape[2] // 2, groups=len(kernel)).T.contiguous()
