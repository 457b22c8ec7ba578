"""Every family's heaviest phases at full size, planned for a card that need not be here."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from PIL import Image

from backends.adapters import parse_request
from backends.engine.devices.device import Device
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.low_precision import KernelConfig, LowPrecision
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.planner import make_plan
from backends.engine.rehearsal import rehearse
from backends.jobs.planning import prepare
from backends.store.home import Home
from tests.support.jobs import Recorder
from tests.support.live_bytes import LiveBytes

RTX_30 = LowPrecision(KernelConfig("int8", 1), KernelConfig("8-bit", 2))


class Card(Device):
    cores = 28
    has_wide_matmul = True


def full_size_task(fields, folder, quantization="none"):
    """With the default weights' stand-ins."""
    fields = dict(fields)
    for name in ("image", "video"):
        if fields.get(name) is True:
            (folder / "frames").mkdir(exist_ok=True)
            Image.new("RGB", (64, 36)).save(folder / "frames" / "0.png")
            fields[name] = "frames/0.png" if name == "image" else "frames"
    options = MemoryOptions(quantization=quantization)
    return prepare(parse_request(fields, folder), options, Home(folder / "home"))


@dataclass(frozen=True)
class Rehearsal:
    """One phase of a task on an 8 GB card."""

    task: object
    phase: str
    is_fused: bool = True
    quantization: str = "none"
    dtype: str = "bfloat16"
    low_precision: LowPrecision = RTX_30

    def plan(self, **settings):
        """With only the setups that have these settings."""
        machine = nominal_machine(MemoryOptions(preset="8gb", dtype=self.dtype))
        low_precision = self.low_precision if self.is_fused else LowPrecision(KernelConfig("int8"))
        machine = replace(
            machine, has_fused_kernels=self.is_fused, has_expandable_segments=self.is_fused, low_precision=low_precision
        ).at(self.task.request.speed)
        demands = [each for each in self.task.demands(self.quantization, self.dtype) if each.name == self.phase]
        setups = tuple(setup for setup in demands[0].setups if settings.items() <= setup.settings.items())
        return make_plan(lambda _: [replace(demands[0], setups=setups)], machine, "disk", self.quantization)

    def estimate(self, plan):
        """The working memory that the plan counts, before its margins."""
        phase = plan.phase(self.phase)
        demand = next(each for each in self.task.demands(self.quantization, self.dtype) if each.name == self.phase)
        setup = next(each for each in demand.setups if each.settings == phase.settings)
        counted = setup.lean_bytes if self.is_fused and setup.lean_bytes is not None else setup.vram_bytes
        return counted + setup.exact_bytes + demand.fixed_bytes + plan.low_precision.extra_bytes(setup.roundable)

    def peak(self, plan, until=1.0):
        """The working memory that its tensors really hold. Buffers of bytes are the weights as they are stored."""
        with LiveBytes(lambda tensor: tensor.is_meta and (tensor.dtype, tensor.ndim) != (torch.uint8, 1)) as counter:
            counter.phase = self.phase
            self.run(plan, until)
        return counter.peaks[self.phase]

    def run(self, plan, until=1.0):
        """`until` is a share of the phase. Like blocks need only run once."""
        kernels = Kernels()
        if self.is_fused:
            from backends.engine.kernels.fused import FusedKernels

            kernels = FusedKernels()

        def stop(progress):
            if progress.fraction > until:
                raise StopRehearsal

        with suppress(StopRehearsal):
            rehearse(plan, plan.phase(self.phase), kernels, Card(), Recorder(stop))


class StopRehearsal(Exception): ...
