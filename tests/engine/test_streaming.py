"""Whatever the placement, each block arrives whole and in order. With a GPU this runs on its streams."""

import random
from pathlib import Path

import pytest
import torch

from backends.engine.devices.device import open_device
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.plan import Placement
from backends.engine.streaming.store import BlockStore
from backends.engine.streaming.uploader import Uploader
from backends.engine.weights.costs import source_of
from backends.engine.weights.host import TYPE_NAMES
from backends.engine.weights.layout import Cast, Layout
from backends.engine.weights.reader import open_weights
from backends.engine.weights.stored import StoredTensor, Weight, under
from backends.errors import JobFailed
from tests.support.files import save

HELD_AS = {"a": torch.bfloat16, "b": torch.bfloat16, "c": torch.float16, "d": torch.float32}
"""Each is stored in any of these types, so that every cast occurs, beside every other."""


def write_blocks(path, count, rng):
    torch.manual_seed(rng.randrange(1000))
    tensors = {
        f"{index}.{name}": torch.randn(rng.randint(1, 9000)).to(rng.choice(list(HELD_AS.values())))
        for index in range(count)
        for name in HELD_AS
    }
    save(path, tensors)
    weights = {
        name: weight.held_as(TYPE_NAMES[HELD_AS[name[-1]]]) for name, weight in open_weights(path).weights.items()
    }
    return tensors, [under(weights, f"{index}.") for index in range(count)]


@pytest.mark.parametrize("staged", [False, True], ids=["as the device is", "through a ring that cannot be pinned"])
@pytest.mark.parametrize("seed", range(12))
def test_every_pass_sees_every_block(tmp_path, seed, staged):
    rng, device = random.Random(seed), open_device()
    if staged:
        device.is_gpu, device.pin = True, lambda nbytes: None
    count = rng.randint(1, 9)
    tensors, blocks = write_blocks(tmp_path / "a.safetensors", count, rng)
    resident = rng.randint(0, count)
    in_ram = rng.randint(0, count - resident)
    uploader = Uploader(device, slab_bytes=4096)
    store = BlockStore(
        blocks, Placement(resident, count - resident, in_ram, rng.randint(0, in_ram)), uploader, Kernels()
    )
    busy, seen = torch.randn((2048 if device.torch.type != "cpu" else 8,) * 2, device=device.torch), []
    for _ in range(4):
        for _, block in store.sweep(is_last=rng.random() < 0.5):
            busy @ busy  # Keeps the device behind the host, where a missing wait would show.
            seen.append({name: block.tensor(name, dtype).clone() for name, dtype in HELD_AS.items()})
    store.close()
    uploader.close()
    assert len(seen) == 4 * count
    for index, found in enumerate(seen):
        for name, dtype in HELD_AS.items():
            assert torch.equal(found[name].cpu(), tensors[f"{index % count}.{name}"].to(dtype))


def test_a_float16_file_costs_the_host_no_cast_and_the_device_one_launch_for_neighbours():
    weights = {
        str(index): Weight((100,), StoredTensor(Path("a"), 400 * index, stored, (100,))).held_as("BF16")
        for index, stored in enumerate(["F16", "F16", "F32", "F16", "BF16", "F16"])
    }
    runs = [(0, 512), (768, 1024), (1280, 1536)]
    assert Layout(weights).casts == [Cast(start, stop, "F16", "BF16") for start, stop in runs]
    assert source_of(weights).cast_bytes == 400


@pytest.mark.parametrize(("in_ram", "rereads"), [(4, False), (0, True)])
def test_only_disk_mode_goes_back_to_the_file(tmp_path, in_ram, rereads):
    path = tmp_path / "a.safetensors"
    _, blocks = write_blocks(path, 6, random.Random(0))
    uploader = Uploader(open_device())
    store = BlockStore(blocks, Placement(2, 4, in_ram), uploader, Kernels())
    assert len(list(store.sweep(is_last=True))) == 6
    path.write_bytes(b"")  # Would crash a reader that had the file mapped.
    if rereads:
        with pytest.raises(JobFailed, match="changed or was removed"):
            list(store.sweep())
    else:
        assert len(list(store.sweep())) == 6
    store.close()
    uploader.close()
