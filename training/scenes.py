"""Clips of one coloured shape that slides over a grey ground."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

SIDE = 64
FRAMES = 17
COLOURS = {
    "red": (230, 30, 30),
    "green": (30, 205, 30),
    "blue": (30, 50, 230),
    "yellow": (240, 225, 30),
    "purple": (175, 30, 215),
    "white": (245, 245, 245),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
# For each shape of size 1: its area, and how far it reaches from its centre along an axis.
AREAS = (3.1416, 4.0, 2.0297)
REACHES = (1.0, 1.0, 1.25)
SIZES = (8.5, 11.5)
"""In pixels."""
TRAVELS = (18.0, 24.0)
"""In pixels."""
GROUND_RANGE = 0.04
"""Around mid grey, which is 0."""


class Scene(NamedTuple):
    """What one clip shows."""

    colour: str
    shape: str
    direction: str

    @property
    def prompt(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"

    @property
    def indices(self) -> tuple[int, int, int]:
        """The places of its colour, shape and direction in their lists."""
        return list(COLOURS).index(self.colour), SHAPES.index(self.shape), list(DIRECTIONS).index(self.direction)

    @property
    def is_held_out(self) -> bool:
        """One scene in six, chosen so that every pair of words is still seen."""
        colour, shape, direction = self.indices
        return (colour + 2 * shape + direction) % len(COLOURS) == 1


SCENES = [Scene(*words) for words in itertools.product(COLOURS, SHAPES, DIRECTIONS)]
TRAINED = [scene for scene in SCENES if not scene.is_held_out]


def outlines(x: Tensor, y: Tensor, size: Tensor) -> Tensor:
    """For each shape, along a new first axis: how far outside it these offsets from its centre lie."""
    triangle = torch.maximum(y, 0.866 * x.abs() - 0.5 * y) - 0.625 * size
    return torch.stack([torch.hypot(x, y) - size, torch.maximum(x.abs(), y.abs()) - size, triangle])


class Painter:
    """Draws on its generator's device."""

    def __init__(self, scenes: list[Scene], generator: torch.Generator) -> None:
        self.generator = generator
        self.device = generator.device
        self._shapes = torch.tensor([SHAPES.index(scene.shape) for scene in scenes], device=self.device)
        self._reaches = torch.tensor(REACHES, device=self.device)[self._shapes]
        self._colours = torch.tensor([COLOURS[scene.colour] for scene in scenes], device=self.device) / 127.5 - 1
        self._headings = torch.tensor([DIRECTIONS[scene.direction] for scene in scenes], device=self.device)
        self._moments = torch.linspace(0, 1, FRAMES, device=self.device)[:, None]
        self._pixels = torch.arange(SIDE, device=self.device) + 0.5

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.generator)

    def whole(self, limit: int, count: int) -> Tensor:
        """`count` random integers below `limit`."""
        return torch.randint(limit, (count,), device=self.device, generator=self.generator)

    def clips(self, scenes: Tensor, may_leave: Tensor | None = None) -> Tensor:
        """[clips, frames, rows, columns, 3] in -1..1. A shape that `may_leave` starts anywhere, as in users' images."""
        count = len(scenes)
        size = self.uniform(*SIZES, count, 1)
        travel = self._headings[scenes] * self.uniform(*TRAVELS, count, 1)
        margin = size * self._reaches[scenes, None] + 1
        kept = travel if may_leave is None else travel * ~may_leave[:, None]
        start = margin + (-kept).clamp_min(0) + self.uniform(0, 1, count, 2) * (SIDE - 2 * margin - kept.abs())
        x, y = (self._pixels - (start[:, None] + self._moments * travel[:, None])[..., None]).unbind(2)
        outside = outlines(x[:, :, None, :], y[:, :, :, None], size[:, :, None, None])
        cover = (0.5 - outside[self._shapes[scenes], torch.arange(count, device=self.device)]).clamp(0, 1)
        ground = self.uniform(-GROUND_RANGE, GROUND_RANGE, count, 1)
        colour = self._colours[scenes] + self.uniform(-0.07, 0.07, count, 3)
        return torch.addcmul(
            ground.view(count, 1, 1, 1, 1), cover[..., None], (colour - ground).view(count, 1, 1, 1, 3)
        )
