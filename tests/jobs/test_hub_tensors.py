"""A few tensors are fetched out of a checkpoint's shards."""

import json
from dataclasses import replace

import pytest
import torch
from huggingface_hub import scan_cache_dir
from safetensors.torch import load_file, save

from backends.adapters.contract import HubTensors
from backends.errors import BadInput, Cancelled, JobFailed
from backends.store import hub_cache, hub_tensors
from backends.store.hub import Gated, fetch
from tests.support.hub import using_hub
from tests.support.jobs import Recorder

SHARDS = {
    "a.safetensors": {"body": torch.ones(100_000), "head.weight": torch.arange(600.0).view(20, 30).bfloat16()},
    "b.safetensors": {"head.bias": torch.arange(20.0), "tail": torch.ones(100_000)},
    "c.safetensors": {"other": torch.ones(9)},
}
HEADS = HubTensors(
    "me/big", "shoehorn/heads.safetensors", 1500, index="part/index.json", tensors=("head.bias", "head.weight")
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with using_hub(tmp_path, monkeypatch) as server:
        weight_map = {name: shard for shard, tensors in SHARDS.items() for name in tensors}
        server.files[HEADS.repo, HEADS.index] = json.dumps({"weight_map": weight_map}).encode()
        server.files |= {(HEADS.repo, f"part/{shard}"): save(tensors) for shard, tensors in SHARDS.items()}
        yield server


def test_only_their_bytes_are_sent_and_the_file_is_found_and_removed_like_any_other(hub, monkeypatch):
    monkeypatch.setattr(hub_tensors, "PIECE_BYTES", 500)
    sent = []
    hub.spoil = lambda body: sent.append(len(body)) or body
    fetch([HEADS], Recorder())
    expected = {
        "head.bias": SHARDS["b.safetensors"]["head.bias"],
        "head.weight": SHARDS["a.safetensors"]["head.weight"],
    }
    torch.testing.assert_close(load_file(hub_cache.find(HEADS)), expected, atol=0, rtol=0)
    assert sum(sent) < 2000
    assert not any("c.safetensors" in path for _, path in hub.requests)
    assert scan_cache_dir(hub_cache.root()).warnings == []

    sent.clear()
    fetch([HEADS], Recorder())
    assert sent == []
    assert hub_cache.delete(HEADS) > 1280
    assert hub_cache.find(HEADS) is None


def test_a_missing_tensor_is_refused_and_never_filled_in(hub):
    with pytest.raises(BadInput, match=r"me/big has no head\.scale"):
        fetch([replace(HEADS, tensors=("head.bias", "head.scale"))], Recorder())
    assert hub_cache.find(HEADS) is None


@pytest.mark.parametrize("shard", [save({"other": torch.ones(9)}), b"<html>Please sign in</html>"])
def test_a_shard_that_is_not_as_its_index_says_is_named(hub, shard):
    hub.files[HEADS.repo, "part/a.safetensors"] = shard
    with pytest.raises(JobFailed, match=r"part/a\.safetensors of me/big does not match"):
        fetch([HEADS], Recorder())
    assert hub_cache.find(HEADS) is None


def test_a_gate_is_met_first_and_a_cancel_leaves_no_file(hub, monkeypatch):
    hub.gated.add(HEADS.repo)
    with pytest.raises(Gated):
        fetch([HEADS], Recorder())
    hub.gated.clear()

    def cancel(progress):
        if progress.detail.endswith(" MB"):
            raise Cancelled

    monkeypatch.setattr("backends.store.hub.REPORT_SECONDS", 0)
    with pytest.raises(Cancelled):
        fetch([HEADS], Recorder(cancel))
    assert not list(hub_cache.root().rglob("*heads*"))
