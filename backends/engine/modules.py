"""Runs an ordinary `nn.Module` as a phase. `planning.modules` has its estimate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from backends.engine.planning.modules import loading_groups
from backends.engine.runtime import Phase
from backends.engine.weights.stored import Weights

Module = TypeVar("Module", bound=nn.Module)


@contextmanager
def on_device(phase: Phase, load: Callable[[], Module]) -> Iterator[Module]:
    """The module that `load` returns, on the device and ready for inference.

    It is freed when the phase ends. If the plan offloads nothing it stays, and the next job does not call `load`.
    """

    def hold() -> dict[str, Module]:
        return {"module": load().to(phase.device.torch).eval().requires_grad_(False)}

    held: dict[str, Module] = {}
    module = None
    try:
        with phase.holding(hold) as held:
            module = held["module"]
            yield module
    finally:
        if module is not None and not held:
            module.to_empty(device="meta")  # The caller's variable still points at it.


def load_module(
    phase: Phase,
    build: Callable[[], Module],
    weights: Weights,
    dtype: torch.dtype,
    channels_last: bool = False,
) -> Module:
    """Builds a module without values, and reads its whole state dict from `weights`, in any format that we read."""
    with torch.device("meta"):
        module = build()
    state: dict[str, Tensor] = {}
    for group in loading_groups(weights):
        block = phase.load(group)
        for name, weight in group.items():
            is_image_kernel = channels_last and len(weight.shape) == 4
            layout = torch.channels_last if is_image_kernel else torch.contiguous_format
            state[name] = block.tensor(name, dtype).clone(memory_format=layout)
        block.release()
    module.load_state_dict(state, assign=True)
    return module
