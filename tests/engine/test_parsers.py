"""A damaged header is read or refused, never a crash, and what is read lies inside the file."""

import struct

import gguf
import numpy as np
import pytest
import torch

from backends.engine.weights.reader import open_weights
from backends.errors import BadInput
from tests.support import files, ggml
from tests.support.fuzz import check_read_or_refused, damaged_bytes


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
    elif kind in ("torch", "old torch"):
        torch.save({"params": weight, "steps": torch.tensor(3)}, path, _use_new_zipfile_serialization=kind == "torch")
    else:
        files.save(path, files.as_nf4(weight)[0] if kind == "nf4" else files.as_fp8(weight, "weight_scale")[0])
    return path.read_bytes()


@pytest.mark.parametrize("kind", ["gguf", "nf4", "fp8", "old torch"])
def test_mutated_files(tmp_path, kind):
    whole = sample(tmp_path, kind)

    def attempt(chance):
        data, path = damaged_bytes(chance, whole), tmp_path / f"{chance.getrandbits(64)}"
        path.write_bytes(data)
        try:
            weights = open_weights(path).weights
        finally:
            path.unlink()
        assert all(t.offset + t.file_bytes <= len(data) for weight in weights.values() for t in weight.tensors())

    check_read_or_refused(600, attempt)


@pytest.mark.parametrize("kind", ["gguf", "fp8"])
def test_every_truncation_is_refused(tmp_path, kind):
    whole = sample(tmp_path, kind)
    for length in [*range(0, 600, 7), len(whole) - 40]:
        (tmp_path / f"{length}").write_bytes(whole[:length])
        with pytest.raises(BadInput, match="Download it again"):
            open_weights(tmp_path / f"{length}")


@pytest.mark.parametrize("kind", ["torch", "old torch"])
def test_nested_tensors_in_both_forms_of_torch_save(tmp_path, kind):
    sample(tmp_path, kind)
    expected = torch.load(tmp_path / "sample", weights_only=True)["params"]["a.weight"]
    [(name, weight)] = open_weights(tmp_path / "sample").weights.items()
    assert (name, weight.shape, weight.data.read_bytes()) == ("params.a.weight", (16, 256), expected.numpy().tobytes())


def test_an_unsupported_ggml_type_is_named(tmp_path):
    path = ggml.write_gguf(tmp_path / "a.gguf", {"w": (np.zeros((1, 66), np.uint8), "IQ2_XXS")})
    with pytest.raises(BadInput, match=r"IQ2_XXS.*Q8_0"):
        open_weights(path)


def test_gguf_as_its_own_writer_can_make_it(tmp_path):
    tokens = ["雨a" * (number % 23) for number in range(300)]

    def describe(writer):
        writer.add_custom_alignment(64)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_token_list(tokens)

    path = ggml.write_gguf(
        tmp_path / "a.gguf", {"a": np.ones(3, "f4"), "b": np.arange(2, dtype="f4")}, describe=describe
    )
    file = open_weights(path)
    assert file.metadata["tokenizer.ggml.tokens"] == tokens
    assert (file.metadata["nested"], file.weights["b"].data.read_bytes()) == ([(1, 2), (3,)], struct.pack("<2f", 0, 1))


def test_gguf_that_we_cannot_read_is_not_called_damaged(tmp_path):
    tensors = {"w": np.ones(3, "f4")}
    whole = ggml.write_gguf(tmp_path / "a.gguf", tensors).read_bytes()
    part = ggml.write_gguf(
        tmp_path / "b", tensors, describe=lambda w: w.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 2)
    )
    cases = {
        "big-endian": whole[:4] + struct.pack(">I", 3) + whole[8:],
        "version 4": whole[:4] + struct.pack("<I", 4) + whole[8:],
        "stores w as type 140": whole.replace(struct.pack("<IQI", 1, 3, 0), struct.pack("<IQI", 1, 3, 140)),
        "split GGUF": part.read_bytes(),
        "limit of 50,000 tensors": whole[:8] + struct.pack("<Q", 50_001) + whole[16:],
    }
    for number, (words, content) in enumerate(cases.items()):
        (tmp_path / str(number)).write_bytes(content)
        with pytest.raises(BadInput, match=words):
            open_weights(tmp_path / str(number))


def test_tensors_that_share_bytes_are_refused(tmp_path):
    files.save(tmp_path / "a", {"a": torch.ones(1), "b": torch.ones(1)})
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes().replace(b"[4,8]", b"[2,6]"))
    with pytest.raises(BadInput, match="overlap"):
        open_weights(tmp_path / "a")
