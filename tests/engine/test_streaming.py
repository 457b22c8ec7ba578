"""Whatever the placement, each block arrives whole and in order. With a GPU this runs on its streams."""

import random

import pytest
import torch

from backends.engine.devices.device import open_device
from backends.engine.kernels.plain import Kernels
from backends.engine.planning.plan import Placement
from backends.engine.streaming.store import BlockStore
from backends.engine.streaming.uploader import Uploader
from backends.engine.weights.reader import open_weights
from backends.engine.weights.stored import under
from backends.errors import JobFailed
from tests.support.files import save


def write_blocks(path, count, rng):
    torch.manual_seed(rng.randrange(1000))
    tensors = {f"{index}.{name}": torch.randn(rng.randint(1, 9000)) for index in range(count) for name in "ab"}
    save(path, tensors)
    weights = {
        name: weight.held_as("BF16" if name.endswith("a") else "F32")
        for name, weight in open_weights(path).weights.items()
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
            seen.append((block.tensor("a", torch.bfloat16).clone(), block.tensor("b", torch.float32).clone()))
    store.close()
    uploader.close()
    assert len(seen) == 4 * count
    for index, (a, b) in enumerate(seen):
        assert torch.equal(a.cpu(), tensors[f"{index % count}.a"].bfloat16())
        assert torch.equal(b.cpu(), tensors[f"{index % count}.b"])


@pytest.mark.parametrize(("in_ram", "rereads"), [(4, False), (0, True)])
def test_only_disk_mode_goes_back_to_the_file(tmp_path, in_ram, rereads):
    path = tmp_path / "a.safetensors"
    _, blocks = write_blocks(path, 6, random.Random(0))
    uploader = Uploader(open_device())
    store = BlockStore(blocks, Placement(2, 4, in_ram), uploader, Kernels())
    assert len(list(store.sweep(is_last=True))) == 6
    path.write_bytes(b"")  # Would crash a reader that had the file mapped.
    if rereads:
        with pytest.raises(JobFailed, match="changed while it was being read"):
            list(store.sweep())
    else:
        assert len(list(store.sweep())) == 6
    store.close()
    uploader.close()
