"""Sound latents to a waveform, in overlapping pieces whose kept parts are exact."""

import torch
import torch.nn.functional as F
from torch import Tensor

from backends.engine.audio_vae.config import DILATIONS, AudioVaeConfig
from backends.engine.planning.demand import chunks
from backends.engine.runtime import Phase
from backends.engine.weights.stored import Weights
from backends.errors import JobFailed


def decode_sound(phase: Phase, config: AudioVaeConfig, weights: Weights, latents: Tensor) -> Tensor:
    """[channels, frames] to [speakers, samples] in -1..1, on the host."""

    def load() -> dict[str, Tensor]:
        loaded = {name.removeprefix("decoder."): phase.tensor(weight) for name, weight in weights.items()}
        for name in [name for name in loaded if name.endswith(".weight_v")]:  # Weight norm is folded in once.
            loaded[name].mul_(loaded[name[:-1] + "g"] / loaded[name].norm(dim=(1, 2), keepdim=True))
        return loaded

    frames = latents.shape[1]
    reach = config.reach()
    pieces = []
    with phase.holding(load) as loaded, phase.device.full_precision():
        for part in chunks(0, frames, phase.settings["chunk_frames"]):
            first = max(0, part.start - reach)
            wave = _decode(loaded, config, latents[None, :, first : part.stop + reach].to(phase.device.torch))
            pieces.append(wave[0, :, (part.start - first) * config.hop : (part.stop - first) * config.hop].cpu())
            phase.report(part.stop / frames)
    wave = torch.cat(pieces, dim=1)
    if wave.isnan().any():
        raise JobFailed("The sound decoder gave NaN, so its weights are damaged. Download them again.")
    return wave.clamp_(-1, 1)


def _decode(weights: dict[str, Tensor], config: AudioVaeConfig, x: Tensor) -> Tensor:
    def snake(name: str, x: Tensor) -> Tensor:
        return (x * weights[f"{name}.alpha"].exp()).sin_().square_().div_(weights[f"{name}.beta"].exp() + 1e-9).add_(x)

    def conv(name: str, x: Tensor, dilation: int = 1) -> Tensor:
        kernel = weights[f"{name}.weight_v"]
        return F.conv1d(
            x, kernel, weights.get(f"{name}.bias"), padding=kernel.shape[2] // 2 * dilation, dilation=dilation
        )

    x = conv("conv1", x)
    for index, (*_, stride) in enumerate(config.stages()):
        block = f"block.{index}"
        kernel = weights[f"{block}.conv_t1.weight_v"]
        bias = weights[f"{block}.conv_t1.bias"]
        padding = stride % 2 if config.pads_odd_strides else 0
        x = F.conv_transpose1d(snake(f"{block}.snake1", x), kernel, bias, stride, (stride + 1) // 2, padding)
        for number, dilation in enumerate(DILATIONS, 1):
            unit = f"{block}.res_unit{number}"
            x += conv(
                f"{unit}.conv2", snake(f"{unit}.snake2", conv(f"{unit}.conv1", snake(f"{unit}.snake1", x), dilation))
            )
    return conv("conv2", snake("snake1", x))
