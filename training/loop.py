"""One stage of training. On a GPU, a whole step is recorded once and replayed."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from backends.engine.devices.device import Device
from training.optimiser import Optimiser

WARM_UP_SHARE = 0.02
DECAY_SHARE = 0.7
STEPS_BEFORE_RECORDING = 3
STEPS_BETWEEN_WAITS = 10
REPORTS = 15


@dataclass(frozen=True)
class Budget:
    """How long one stage trains, and on how many clips at a time."""

    steps: int
    seconds: float
    """If time runs out faster than steps, the rate follows the clock, and the run is no longer repeatable."""
    batch: int
    rate: float


def compute_type(device: Device) -> torch.dtype:
    return torch.bfloat16 if device.is_gpu else torch.float32


def cast(network: torch.nn.Module, device: Device) -> dict[str, Tensor]:
    """The network's parameters in the type of the arithmetic. Gradients still reach the originals."""
    return {name: parameter.to(compute_type(device)) for name, parameter in network.named_parameters()}


def fit(
    stage: str,
    parameters: Mapping[str, Tensor],
    draw: Callable[[], list[Tensor]],
    losses: Callable[..., dict[str, Tensor]],
    budget: Budget,
    device: Device,
) -> None:
    """`losses` takes what `draw` gives, and draws nothing itself. Their sum is minimised."""
    deadline = time.monotonic() + budget.seconds
    optimiser = Optimiser(parameters, compute_type(device))
    batch = draw()
    totals: dict[str, Tensor] = {}

    def step() -> None:
        optimiser.forget_gradients()
        parts = losses(*batch)
        torch.stack(list(parts.values())).sum().backward()
        optimiser.step()
        for name, part in parts.items():
            if name not in totals:
                totals[name] = torch.zeros_like(part)
            totals[name].add_(part.detach())

    replay = _recorded(step) if device.torch.type == "cuda" else None
    print(f"{stage}: {'replaying a recorded step' if replay else 'running unrecorded'}", flush=True)
    started = time.monotonic()
    done = 0
    progress = 0.0
    reports = 0
    reported = 0
    for total in totals.values():
        total.zero_()
    while progress < 1:
        optimiser.rate.fill_(budget.rate * min((progress + 1e-3) / WARM_UP_SHARE, 1, (1 - progress) / DECAY_SHARE))
        for held, fresh in zip(batch, draw(), strict=True):
            held.copy_(fresh)
        (replay or step)()
        done += 1
        # Reading a loss also keeps the clock from running ahead of the card.
        if done % STEPS_BETWEEN_WAITS == 0 and not math.isfinite(sum(map(float, totals.values()))):
            raise SystemExit(f"The {stage} loss is not finite at step {done}. Lower --{stage}-rate.")
        elapsed = time.monotonic() - started
        # The clock starts a little behind, so that a slow first step does not touch the schedule.
        progress = max(done / budget.steps, 1.02 * elapsed / max(deadline - started, budget.seconds / 2) - 0.02)
        if progress * REPORTS >= reports + 1:
            means = "  ".join(f"{name} {float(total) / (done - reported):.5f}" for name, total in totals.items())
            print(f"{stage}: step {done}/{budget.steps}  {elapsed:.1f} s  {means}", flush=True)
            reports = int(progress * REPORTS)
            reported = done
            for total in totals.values():
                total.zero_()
    if done < budget.steps:
        print(f"{stage}: out of time. To repeat this run, pass --{stage}-steps {done} and more seconds.", flush=True)


def _recorded(step: Callable[[], None]) -> Callable[[], None] | None:
    """The first steps, at a rate of zero, make the optimiser's state and load the kernels."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(STEPS_BEFORE_RECORDING):
            step()
        try:
            with torch.cuda.graph(graph, stream=stream):
                step()
        except RuntimeError as error:
            print(f"The step could not be recorded: {error}", flush=True)
            return None
        finally:
            torch.cuda.synchronize()
    return graph.replay
