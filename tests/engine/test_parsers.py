"""A damaged header is read or refused, never a crash, and what is read lies inside the file."""

import random

import numpy as np
import pytest
import torch

from backends.engine.weights.reader import open_weights
from backends.errors import BadInput
from tests.support import files, ggml


def sample(folder, kind):
    weight = {"a.weight": torch.randn(16, 256, generator=torch.Generator().manual_seed(0))}
    path = folder / "sample"
    if kind == "gguf":
        vocabulary = [("<pad>", 0), ("</s>", 0), ("<unk>", 0), ("a", -1)]
        files.write_quantized_gguf(
            path,
            weight | {"b": torch.ones(3)},
            ["Q4_K"],
            describe=lambda writer: ggml.embed_vocabulary(writer, vocabulary),
        )
    else:
        files.save(path, files.as_nf4(weight)[0] if kind == "nf4" else files.as_fp8(weight, "weight_scale")[0])
    return path.read_bytes()


@pytest.mark.parametrize("kind", ["gguf", "nf4", "fp8"])
def test_mutated_files(tmp_path, kind):
    rng, whole, refusals = random.Random(0), sample(tmp_path, kind), 0
    for attempt in range(600):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([rng.randrange(600), len(data) - 1 - rng.randrange(200)])
            data[at] = rng.choice([0, 255, rng.randrange(256), rng.choice(b'019-,"[]{}.e')])
        path = tmp_path / f"{attempt}"
        path.write_bytes(data)
        try:
            weights = open_weights(path).weights
        except BadInput as refusal:
            refusals += str(path) in str(refusal)
        else:
            assert all(t.offset + t.file_bytes <= len(data) for weight in weights.values() for t in weight.tensors())
    assert 150 < refusals < 600


@pytest.mark.parametrize("kind", ["gguf", "fp8"])
def test_every_truncation_is_refused(tmp_path, kind):
    whole = sample(tmp_path, kind)
    for length in [*range(0, 600, 7), len(whole) - 40]:
        (tmp_path / f"{length}").write_bytes(whole[:length])
        with pytest.raises(BadInput, match="Download it again"):
            open_weights(tmp_path / f"{length}")


def test_an_unsupported_ggml_type_is_named(tmp_path):
    path = ggml.write_gguf(tmp_path / "a.gguf", {"w": (np.zeros((1, 18), np.uint8), "IQ4_NL")})
    with pytest.raises(BadInput, match=r"IQ4_NL.*Q8_0"):
        open_weights(path)
