"""Valid random GGML blocks, since the `gguf` package cannot write K-quants, and a writer for them."""

import math

import gguf
import numpy as np
import torch

# Type -> (where its float16 scale lies, where its float16 offset lies, the values' deviation at a scale of one,
# and the offset in scales that centres them on zero).
BLOCKS = {
    "Q4_0": (0, None, 4.6, 0),
    "Q4_1": (0, 2, 4.6, -7.5),
    "Q5_0": (0, None, 9.2, 0),
    "Q5_1": (0, 2, 9.2, -15.5),
    "Q8_0": (0, None, 74, 0),
    "Q2_K": (80, 82, 14, 1.5),
    "Q3_K": (108, None, 43, 0),
    "Q4_K": (0, 2, 258, 7.5),
    "Q5_K": (0, 2, 527, 15.5),
    "Q6_K": (208, None, 1366, 0),
    "IQ4_NL": (0, None, 67, 0),
    "IQ4_XS": (0, None, 1240, 0),
}


def random_blocks(type_name, shape, generator):
    """Bytes, as [rows, bytes per row], whose values have about the deviation that keeps activations level."""
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    scale_at, offset_at, deviation, centring = BLOCKS[type_name]
    count = math.prod(shape) // values
    where = {"generator": generator, "device": generator.device}
    blocks = torch.randint(0, 256, (count, nbytes), dtype=torch.uint8, **where)
    scale = (0.5 + torch.rand(count, 1, **where)) / deviation / math.sqrt(shape[-1])
    blocks[:, scale_at : scale_at + 2] = scale.half().view(torch.uint8)
    if offset_at is not None:
        blocks[:, offset_at : offset_at + 2] = (scale * centring).half().view(torch.uint8)
    return blocks.view(shape[0], -1).cpu().numpy()


def write_gguf(path, tensors, architecture="wan", describe=None):
    """`tensors` maps names to arrays, or to (bytes, type name). `describe` may add metadata to the writer."""
    writer = gguf.GGUFWriter(path, architecture or "none")
    if architecture is None:
        del writer.kv_data[0]["general.architecture"]
    if describe:
        describe(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def embed_vocabulary(writer, vocabulary):
    """`vocabulary` is (piece, score) pairs that start with padding, end of text and unknown."""
    writer.add_tokenizer_model("t5")
    writer.add_token_list([piece for piece, _ in vocabulary])
    writer.add_token_scores([float(score) for _, score in vocabulary])
    writer.add_token_types([3, 3, 2] + [1] * (len(vocabulary) - 3))
    writer.add_add_space_prefix(True)
    writer.add_eos_token_id(1)
    writer.add_pad_token_id(0)


def read_with_gguf(path):
    """Every tensor in float32, by the `gguf` package's own reader and arithmetic."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: torch.from_numpy(np.array(gguf.dequantize(t.data, t.tensor_type), np.float32)) for t in tensors}
