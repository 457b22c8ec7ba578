"""diffusers' Wan autoencoder, for `compare`."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoencoderKLWan

from backends.engine.devices.shortage import short_of


class ReferenceVae(AutoencoderKLWan):
    """Turns diffusers' tiling on when a whole frame does not fit, so that the hours of denoising are not lost."""

    def encode(self, *arguments: Any, **named: Any) -> Any:
        return self._tiling_if_needed(super().encode, *arguments, **named)

    def decode(self, z: torch.Tensor, **named: Any) -> Any:
        self._decoded = z
        return self._tiling_if_needed(super().decode, z, **named)

    def last_latents(self) -> torch.Tensor:
        """What it last decoded, on the solver's scale."""
        mean, std = (torch.tensor(self.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
        return (self._decoded.cpu() - mean) / std

    def _tiling_if_needed(self, work: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        try:
            return work(*arguments, **named)
        except RuntimeError as error:
            if self.use_tiling or not short_of(error):
                raise
        self.clear_cache()
        self.enable_tiling()
        return work(*arguments, **named)
