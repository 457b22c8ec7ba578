"""What both families' `compare` needs for a clip that is made under controls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from backends.adapters.request import given
from backends.adapters.video.controls.clip import ControlledClip
from backends.adapters.video.controls.settings import TIME_STRIDE

if TYPE_CHECKING:
    from torch import Tensor

OURS_ALONE = ("crossfade", "match_brightness", "deflicker", "source_size")


def reference_problems(controls: ControlledClip, also_ours: Sequence[str] = ()) -> list[tuple[object, str]]:
    """For `refuse_any`. `also_ours` are further fields that the request sets and that diffusers lacks."""
    request = controls.request
    extras = [*also_ours, *(name for name in OURS_ALONE if getattr(request, name))]
    return [
        (request.stage != "video", 'It makes no controls. Leave out "stage".'),
        (extras, f"""It has nothing like "{'", "'.join(extras)}". Leave that out."""),
        (request.fit == "pad" and not request.source_size, 'It does not pad. Set "fit" to "crop".'),
    ]


def joined_latents(controls: ControlledClip, chunks: Sequence["Tensor"]) -> "Tensor":
    """From each chunk's [1, channels, frames, rows, columns], as diffusers' Transfer pipeline joins them."""
    import torch

    shared = -(-given(controls.request.overlap) // TIME_STRIDE)
    latents = torch.cat([chunk[:, :, shared if index else 0 :] for index, chunk in enumerate(chunks)], dim=2)
    return latents[:, :, : (controls.frames - 1) // TIME_STRIDE + 1]
