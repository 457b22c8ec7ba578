"""Latents to frames. Each frame is finished and handed on before the next is begun."""

from collections.abc import Iterator

import torch
from torch import Tensor

from backends.engine.vae.config import Stage, VaeConfig
from backends.engine.vae.layers import Layers


class Decoder:
    def __init__(self, config: VaeConfig, layers: Layers) -> None:
        self._config, self._layers, self._stages = config, layers, config.decoder_stages()
        self._enter, self._leave = layers.causal("decoder.conv_in"), layers.causal("decoder.conv_out")
        self._middle = layers.middle("decoder.mid_block")
        self._resnets = {stage: [layers.resnet(name) for name in stage.resnets] for stage in self._stages}
        self._split_time = {
            stage: layers.causal(f"{stage.resampler}.time_conv") for stage in self._stages if stage.resamples_time
        }

    def frames(self, latent: Tensor, is_first: bool) -> Iterator[Tensor]:
        """The frames of one [height, width, channels] latent frame, as [height, width, 3] near -1..1."""
        x = self._middle(self._enter(self._layers.convolve("post_quant_conv", [latent])))
        return self._ascend(0, x, is_first)

    def _ascend(self, depth: int, entered: Tensor, is_first: bool) -> Iterator[Tensor]:
        stage, x = self._stages[depth], entered
        for resnet in self._resnets[stage]:
            x = resnet(x)
        if stage.resampler is None:
            yield self._unpatch(self._leave(self._layers.activate("decoder.norm_out", x)))
        elif stage.resamples_time and not is_first:
            for moment, half in enumerate(self._split_time[stage](x).chunk(2, dim=2)):
                yield from self._ascend(depth + 1, self._enlarge(stage, half, entered, moment), is_first)
        else:
            # The clip's first frame is not split in time, and stands where a second half would.
            yield from self._ascend(depth + 1, self._enlarge(stage, x, entered, int(stage.resamples_time)), is_first)

    def _enlarge(self, stage: Stage, x: Tensor, entered: Tensor, moment: int) -> Tensor:
        out = self._layers.enlarge(f"{stage.resampler}.resample.1", x)
        if self._config.has_shortcuts:
            # The stage's input, its channels repeated and dealt out over time, rows and columns.
            cells = 8 if stage.resamples_time else 4
            repeats = stage.out_channels * cells // stage.in_channels
            first_cell = torch.arange(stage.out_channels, device=x.device) * cells + 4 * moment
            for cell in range(4):
                out[cell // 2 :: 2, cell % 2 :: 2].add_(entered[:, :, (first_cell + cell) // repeats])
        return out

    def _unpatch(self, x: Tensor) -> Tensor:
        (height, width, _), patch = x.shape, self._config.patch
        return x.view(height, width, 3, patch, patch).permute(0, 4, 1, 3, 2).reshape(height * patch, width * patch, 3)
