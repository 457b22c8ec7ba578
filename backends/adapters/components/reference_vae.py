"""diffusers' Wan autoencoder, for `compare`."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoencoderKLWan

from backends.engine.devices.shortage import short_of


class ReferenceVae(AutoencoderKLWan):
    """Turns diffusers' tiling on when a whole frame does not fit, so that the hours of denoising are not lost."""

    _decoded: tuple[torch.Tensor, ...] = ()

    def encode(self, *arguments: Any, **named: Any) -> Any:
        return self._tiling_if_needed(super().encode, *arguments, **named)

    def decode(self, z: torch.Tensor, **named: Any) -> Any:
        self._decoded += (z.cpu(),)
        return self._tiling_if_needed(super().decode, z, **named)

    def last_latents(self) -> torch.Tensor:
        """What it last decoded, on the solver's scale."""
        return self.decoded_latents()[-1]

    def decoded_latents(self) -> list[torch.Tensor]:
        """The same for each call."""
        mean, std = (torch.tensor(self.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
        return [(each - mean) / std for each in self._decoded]

    def _tiling_if_needed(self, work: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        try:
            return work(*arguments, **named)
        except RuntimeError as error:
            if self.use_tiling or not short_of(error):
                raise
        self.clear_cache()
        self.enable_tiling()
        return work(*arguments, **named)
