"""Latents to frames. Each frame is finished and handed on before the next is begun."""

from collections.abc import Iterator

import torch
from torch import Tensor

from backends.engine.vae.config import VaeConfig
from backends.engine.vae.layers import Layers
from backends.engine.vae.strips import stage_rows


class Decoder:
    """Makes one strip of each frame."""

    def __init__(self, config: VaeConfig, layers: Layers, latent_rows: int, strip: range) -> None:
        self._config = config
        self._layers = layers
        self._stages = config.decoder_stages()
        self._strip = strip
        self._rows = stage_rows(config, latent_rows, strip)
        self._enter = layers.causal("decoder.conv_in")
        self._leave = layers.causal("decoder.conv_out")
        self._middle = layers.middle("decoder.mid_block")
        self._resnets = {stage: [layers.resnet(name) for name in stage.resnets] for stage in self._stages}
        self._split_time = {
            stage: layers.causal(f"{stage.resampler}.time_conv") for stage in self._stages if stage.resamples_time
        }

    def frames(self, latent: Tensor, is_first: bool) -> Iterator[Tensor]:
        """The frames of one [height, width, channels] latent frame, as [height, width, 3] near -1..1."""
        x = self._middle(self._enter(self._layers.convolve("post_quant_conv", [latent])))
        return self._ascend(0, _cut(x, 0, self._rows[0]), is_first)

    def _ascend(self, depth: int, entered: Tensor, is_first: bool) -> Iterator[Tensor]:
        stage = self._stages[depth]
        x = entered
        for resnet in self._resnets[stage]:
            x = resnet(x)
        if stage.resampler is None:
            x = self._leave(self._layers.activate("decoder.norm_out", x))
            yield self._unpatch(_cut(x, self._rows[depth].start, self._strip))
        elif stage.resamples_time and not is_first:
            for moment, half in enumerate(self._split_time[stage](x).chunk(2, dim=2)):
                yield from self._ascend(depth + 1, self._enlarge(depth, half, entered, moment), is_first)
        else:
            # The clip's first frame is not split in time, and stands where a second half would.
            yield from self._ascend(depth + 1, self._enlarge(depth, x, entered, int(stage.resamples_time)), is_first)

    def _enlarge(self, depth: int, x: Tensor, entered: Tensor, moment: int) -> Tensor:
        """The next stage's input."""
        stage = self._stages[depth]
        rows = self._rows[depth]
        wanted = self._rows[depth + 1]
        needed = range(max(wanted.start // 2 - 1, rows.start), min(-(-wanted.stop // 2) + 1, rows.stop))
        x, entered = (_cut(tensor, rows.start, needed) for tensor in (x, entered))
        out = self._layers.enlarge(f"{stage.resampler}.resample.1", x)
        if self._config.has_shortcuts:
            # The stage's input, its channels repeated and dealt out over time, rows and columns.
            cells = 8 if stage.resamples_time else 4
            repeats = stage.out_channels * cells // stage.in_channels
            first_cell = torch.arange(stage.out_channels, device=x.device) * cells + 4 * moment
            for cell in range(4):
                out[cell // 2 :: 2, cell % 2 :: 2].add_(entered[:, :, (first_cell + cell) // repeats])
        return _cut(out, 2 * needed.start, wanted)

    def _unpatch(self, x: Tensor) -> Tensor:
        height, width, _ = x.shape
        patch = self._config.patch
        return x.view(height, width, 3, patch, patch).permute(0, 4, 1, 3, 2).reshape(height * patch, width * patch, 3)


def _cut(x: Tensor, first_row: int, rows: range) -> Tensor:
    """Some rows of the picture, from a tensor that begins at `first_row`."""
    return x[rows.start - first_row : rows.stop - first_row]
