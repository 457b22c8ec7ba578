"""Weight files of finishing networks, and clips whose every frame is known."""

import json
import zlib
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import save_file

from backends.media.video import write_frames

RECORDINGS = Path(__file__).with_name("finishing.npz")
"""Written by `record_finishing.py`."""
MOMENT = 0.4
EVERY = 13
"""Of a network's result, only one value in so many is recorded."""


@cache
def recorded(case):
    """A reference network's names and shapes, and its result for `seeded_weights` and `network_pictures`."""
    with np.load(RECORDINGS) as recordings:
        return json.loads(recordings[f"{case} shapes"].tobytes()), torch.from_numpy(recordings[case])


def seeded_weights(shapes):
    """The same on every machine, and large enough for each layer to show in the result."""

    def values(name, shape):
        uniform = np.random.RandomState(zlib.crc32(name.encode())).random_sample(shape) * 2 - 1
        return torch.from_numpy(uniform * (1.5 / np.sqrt(np.prod(shape[1:])) if shape[2:] > [1] else 0.3)).float()

    return {name: values(name, list(shape)) for name, shape in shapes.items()}


def weight_file(case, folder):
    save_file(seeded_weights(recorded(case)[0]), folder / f"{case}.safetensors")
    return folder / f"{case}.safetensors"


@cache
def scenery(seed=0, width=640, height=256):
    """Detail at every scale, as in a photograph."""
    random = np.random.RandomState(seed)
    layers = (random.randn(height // cell, width // cell, 3) * cell**0.5 for cell in (2, 4, 8, 16, 64))
    field = sum(cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers)
    return (128 + 5 * field).clip(0, 255).astype(np.uint8)


def pan(count, step=4, size=(96, 64), seed=0):
    """A camera that moves `step` pixels a frame."""
    return np.stack([scenery(seed)[: size[1], step * index : step * index + size[0]] for index in range(count)])


def network_pictures():
    """Two of [1, 3, 43, 50], which no network's stride divides."""
    random = np.random.RandomState(0)
    rows, columns = np.mgrid[:43, :53]
    waves = [np.sin(rows * a + columns * b) for a, b in random.random_sample((3, 2))]
    wide = torch.from_numpy(0.5 + 0.4 * np.stack(waves) + 0.1 * random.random_sample((3, 43, 53))).float()[None]
    return wide[..., :50].contiguous(), wide[..., 3:].contiguous()


def save_clip(frames, folder, video_format="png", fps=16, sound=None):
    folder.mkdir(parents=True, exist_ok=True)
    return write_frames(frames, folder, video_format, fps, sound)


def psnr(found, expected):
    return float(10 * np.log10(255**2 / max(np.mean((found.astype(float) - expected) ** 2), 1e-9)))
