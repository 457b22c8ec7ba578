"""The frames that a clip starts from, brought to its size with the filters that the model's own code uses."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from backends.adapters.cosmos3.actions.clip import ActionClip
from backends.adapters.cosmos3.job import ClipJob
from backends.adapters.request import given
from backends.media.images import open_image
from backends.media.video_input import end_frames


def given_frames(job: ClipJob) -> Iterator[Tensor]:
    """Those of the request's `image` or `video`, each as [rows, columns, 3] in -1..1."""
    request = job.request
    size = request.clip.width, request.clip.height
    if job.actions:
        yield from _on_the_canvas(job.actions)
    elif request.image:
        yield _cover(open_image(request.image), *size)
    else:
        for picture in end_frames(given(request.video), job.given_frames, given(request.video_keep), "video"):
            yield _stretched(picture, size) if request.recipe == "diffusers" else _cover(picture, *size)


def _stretched(picture: Image.Image, size: tuple[int, int]) -> Tensor:
    return torch.from_numpy(np.array(picture.resize(size, Image.Resampling.BILINEAR))) / 127.5 - 1


def _cover(picture: Image.Image, width: int, height: int) -> Tensor:
    """Scaled to cover the size, and cropped in the centre."""
    scale = max(width / picture.width, height / picture.height)
    rows = math.ceil(scale * picture.height)
    columns = math.ceil(scale * picture.width)
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None].float()
    pixels = F.interpolate(pixels, (rows, columns), mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    top = round((rows - height) / 2)
    left = round((columns - width) / 2)
    return pixels[top : top + height, left : left + width].round().clamp(0, 255) / 127.5 - 1


def _on_the_canvas(clip: ActionClip) -> Iterator[Tensor]:
    """In its top left corner. The rest is a mirror image, or the edge drawn out where that would not reach."""
    width, height = clip.content
    right = clip.canvas[0] - width
    bottom = clip.canvas[1] - height
    padding = "reflect" if right < width and bottom < height else "replicate"
    for frame in clip.footage.frames(range(clip.given_frames)):
        pixels = _stretched(Image.fromarray(frame), clip.read_size).permute(2, 0, 1)[None]
        if clip.content != clip.read_size:
            pixels = F.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        yield F.pad(pixels, (0, right, 0, bottom), padding)[0].permute(1, 2, 0)
