"""Each published format gives what the stock pipeline gives on the same weights, expanded by another reader."""

import io
from functools import partial

import numpy as np
import pytest
import sentencepiece
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers

from backends.adapters.wan.tokenizer import load_tokenizer
from backends.engine.weights.reader import open_weights
from tests.support import files, ggml, spellings
from tests.support.checkpoints import VOCABULARY, reference_pipeline, run_reference, tiny_transformer, tiny_vae
from tests.support.jobs import FIVE_B, I2V, T2V, error


def spelled(module, spell):
    return {spell(name): tensor for name, tensor in files.state_of(module).items()}


def assert_equal_to_reference(shoehorn, request, reference, **memory):
    job = shoehorn.run(request, **memory)
    assert error(job.latents, run_reference(reference, request)) < 1e-4
    return job


def test_our_original_names_are_the_ones_that_diffusers_converts():
    transformer, vae = tiny_transformer(T2V, 0), tiny_vae(T2V)
    for module, spell, convert in (
        (transformer, spellings.original_transformer, convert_wan_transformer_to_diffusers),
        (vae, partial(spellings.original_vae, is_22=False), convert_wan_vae_to_diffusers),
    ):
        converted = convert(spelled(module, spell))
        assert converted.keys() == module.state_dict().keys()
        assert all(torch.equal(converted[name], tensor) for name, tensor in module.state_dict().items())


SAFETENSORS = {
    "fp16": (files.as_16_bit, None),
    "bf16": (partial(files.as_16_bit, dtype=torch.bfloat16), None),
    "fp8 scale_weight": (files.as_fp8, "fp8"),
    "fp8 weight_scale": (partial(files.as_fp8, spelling="weight_scale"), "fp8"),
    "fp8 e5m2, no input scales": (partial(files.as_fp8, dtype=torch.float8_e5m2, input_scales=False), "fp8"),
    "fp8 unscaled": (partial(files.as_fp8, spelling=None), "fp8"),
    "nf4": (files.as_nf4, "nf4"),
    "nf4, plain scales": (partial(files.as_nf4, nested=False), "nf4"),
}


@pytest.mark.parametrize("kind", SAFETENSORS)
def test_safetensors(shoehorn, ask, tmp_path, kind):
    encode, lossy = SAFETENSORS[kind]
    request, paths = ask(steps=2), {}
    reference = reference_pipeline(request["checkpoint"])
    prefix = "model.diffusion_model." if kind == "fp8 weight_scale" else ""
    for name, spell in (
        ("transformer", lambda name: prefix + spellings.original_transformer(name)),
        ("text_encoder", spellings.original_text if kind == "fp8 unscaled" else str),
    ):
        stored, values = encode(spelled(getattr(reference, name), spell))
        files.load_into(getattr(reference, name), values, spell)
        paths[name] = files.save(tmp_path / "模型 files" / f"{name}.SafeTensors", stored)
    job = assert_equal_to_reference(shoehorn, request | {"files": paths}, reference)
    assert job.result["lossy"] == [f"{name} weights in {lossy}" for name in paths if lossy]


@pytest.mark.parametrize(
    ("model", "architecture", "small"), [(FIVE_B, "wan", "F16"), (T2V, "pig", "BF16"), (I2V, None, "F32")]
)
def test_gguf_files_with_no_checkpoint_beside_them(shoehorn, ask, tmp_path, model, architecture, small):
    request = ask(model, steps=3)
    reference = reference_pipeline(request.pop("checkpoint"), with_image=model == I2V)
    spell_vae = partial(spellings.original_vae, is_22=model == FIVE_B)
    components = {
        "text_encoder": spellings.llama_cpp_text,
        "vae": spell_vae,
        "transformer": spellings.original_transformer,
    }
    components |= {} if model == FIVE_B else {"transformer_2": spellings.original_transformer}
    request["files"] = {name: str(tmp_path / f"{name}.gguf") for name in components}
    for seed, (name, spell) in enumerate(components.items()):
        describe = partial(ggml.embed_vocabulary, vocabulary=VOCABULARY) if name == "text_encoder" else None
        module, path = getattr(reference, name), tmp_path / f"{name}.gguf"
        values = files.write_quantized_gguf(
            path, spelled(module, spell), list(ggml.BLOCKS), small, architecture, describe, seed
        )
        files.load_into(module, values, spell)
    budget = shoehorn.smallest_budget(request, "", offload="disk")
    job = assert_equal_to_reference(shoehorn, request, reference, offload="disk", budget_gib=budget)
    assert np.abs(job.frames - run_reference(reference, request, "np")[0] * 255).max() < 0.6
    assert all(type_name in job.result["lossy"][0] for type_name in ggml.BLOCKS)


@pytest.mark.parametrize("model", [FIVE_B, I2V])
def test_vae_in_the_original_naming(shoehorn, ask, pictures, tmp_path, model):
    request = ask(model, image=pictures["image"], steps=1)
    path = files.save(
        tmp_path / "vae.safetensors", spelled(tiny_vae(model), partial(spellings.original_vae, is_22=model == FIVE_B))
    )
    assert np.array_equal(shoehorn.run(request | {"files": {"vae": path}}).frames, shoehorn.run(request).frames)


def test_comfy_shape_records_override_the_stored_shape(tmp_path):
    values = np.arange(512, dtype=np.float32).reshape(2, 256)
    describe = lambda writer: writer.add_array("comfy.gguf.orig_shape.w", [8, 16, 1, 2, 2])  # noqa: E731
    path = ggml.write_gguf(tmp_path / "a.gguf", {"w": values}, describe=describe)
    assert open_weights(path).weights["w"].shape == (8, 16, 1, 2, 2)


def test_embedded_tokenizers_agree_with_sentencepiece(tmp_path):
    lines = ["a red fox runs in the snow", "the blue cat sits, and the fox runs", "猫 in the red snow"] * 20
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=proto, vocab_size=288, hard_vocab_limit=False, byte_fallback=True,
        pad_id=0, eos_id=1, bos_id=2, unk_id=3, normalization_rule_name="identity", minloglevel=2,
    )  # fmt: skip
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    ids = range(reference.vocab_size())

    def describe(writer):
        writer.add_token_list([reference.id_to_piece(index) for index in ids])
        writer.add_token_scores([reference.get_score(index) for index in ids])
        writer.add_token_types([6 if reference.is_byte(i) else 2 if i == 3 else 3 if i < 3 else 1 for i in ids])

    files.save(tmp_path / "a.safetensors", {"spiece_model": torch.tensor(list(proto.getvalue()), dtype=torch.uint8)})
    ggml.write_gguf(tmp_path / "a.gguf", {"w": np.zeros(4, np.float32)}, "t5encoder", describe)
    for name in ("a.safetensors", "a.gguf"):
        tokenize = load_tokenizer(None, open_weights(tmp_path / name))
        for text in ("the red cat, in snow", "猫 and Ωmega 🦊", ""):
            assert tokenize(text) == reference.encode(text)


def reference_quantizer(method, tensor):
    if method == "nf4":
        return files.as_nf4({"w": tensor}, nested=False)[1]["w"]
    scale = tensor.abs().amax(1, keepdim=True) / (448 if method == "fp8" else 127)
    return ((tensor / scale).to(torch.float8_e4m3fn).float() if method == "fp8" else (tensor / scale).round()) * scale


@pytest.mark.parametrize("method", ["fp8", "int8", "nf4"])
def test_quantizing_equals_a_reference_and_happens_once(shoehorn, ask, method, monkeypatch):
    monkeypatch.setattr("backends.engine.weights.quantized.SLICE_VALUES", 3 << 14)  # Uneven slices.
    request = ask(T2V, steps=3)
    reference = reference_pipeline(request["checkpoint"])
    exact = run_reference(reference, request)
    for tensor in (*reference.transformer.blocks.parameters(), *reference.transformer_2.blocks.parameters()):
        if tensor.ndim == 2:
            tensor.data = reference_quantizer(method, tensor.data)
    first = assert_equal_to_reference(shoehorn, request, reference, quantization=method)
    assert error(first.latents, exact) > 1e-3
    assert first.result["lossy"] == [f"transformer weights in {method}", f"transformer_2 weights in {method}"]

    second = shoehorn.run(request, quantization=method, offload="disk")
    assert ("quantize" in first.result["seconds"], "quantize" in second.result["seconds"]) == (True, False)
    assert torch.equal(first.latents, second.latents)

    cached = next((shoehorn.home.cache / "quantized").iterdir())
    cached.write_bytes(cached.read_bytes()[:-10])
    assert torch.equal(shoehorn.run(request, quantization=method).latents, first.latents)
