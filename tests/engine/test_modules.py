"""Any `nn.Module` runs as a phase."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from backends.engine.modules import load_module, on_device
from backends.engine.planning import modules
from backends.engine.planning.demand import Setup
from backends.engine.planning.machine import this_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.planner import make_plan
from backends.engine.weights.reader import open_weights
from tests.support.jobs import Recorder


def build():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.Dropout(), nn.PReLU(16), nn.Conv2d(16, 8, 3))


@pytest.mark.parametrize(("offload", "loads"), [("phase", 2), ("none", 1)])
def test_a_module_gives_its_own_result_and_is_freed_unless_the_plan_keeps_it(
    shoehorn, tmp_path, monkeypatch, offload, loads
):
    monkeypatch.setattr(modules, "SLAB_BYTES", 2000)
    original = build().half().float().eval()
    save_file({name: each.half() for name, each in original.state_dict().items()}, tmp_path / "own.safetensors")
    weights = open_weights(tmp_path / "own.safetensors").weights
    assert len(list(modules.loading_groups(weights))) > 1
    estimate = modules.module_estimate("own", weights, "F32", [Setup(0)])
    held = sum(each.nbytes for each in original.parameters())
    assert held <= estimate.fixed_bytes < held + len(weights) * modules.ALLOCATION_BYTES

    engine = shoehorn.runner.engine
    plan = make_plan(lambda _: [estimate], this_machine(engine.device.card(), MemoryOptions()), offload, "none")
    picture = torch.rand(1, 3, 8, 8)
    loaded = []

    def load():
        loaded.append(load_module(phase, build, weights, torch.float32, channels_last=True))
        return loaded[-1]

    for _ in range(2):
        with engine.run(plan, Recorder(), "key") as run, run.phase("own") as phase, on_device(phase, load) as module:
            torch.testing.assert_close(module(picture), original(picture).detach())
        assert module[0].weight.is_meta == (offload != "none")
    assert len(loaded) == loads
