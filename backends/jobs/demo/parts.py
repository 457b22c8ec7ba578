"""Writes a network of random weights, or a tokenizer, as a checkpoint's folder holds it. Nothing here needs torch."""

import base64
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from backends.adapters.yue2.protocol import TEXT_TOKENS
from backends.engine.weights.stored import Shape

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>")
VOCABULARY = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    """Makes its folder too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config), "utf-8")


def write_network(folder: Path, shapes: Mapping[str, Shape], config: Mapping[str, Any]) -> None:
    """The folder's name is the seed, so that two experts or controlnets differ."""
    write_config(folder / "config.json", config)
    generator = np.random.default_rng(zlib.crc32(folder.name.encode()))
    save_file({name: _random(name, shape, generator) for name, shape in shapes.items()}, folder / "model.safetensors")


def _random(name: str, shape: Shape, generator: np.random.Generator) -> NDArray[np.float16]:
    """Scaled so that activations neither die nor overflow, and sound does not clip."""
    values = generator.random(shape, np.float32) * 2 - 1
    if name.endswith("weight_g"):
        values = 0.4 + 0.1 * values
    elif sum(side > 1 for side in shape) > 1:
        values *= math.sqrt(3 / math.prod(shape[1:]))
    else:
        values = 0.1 * values + ("norm" in name and not name.endswith("bias"))
    return values.astype(np.float16)


def write_byte_tokenizer(folder: Path) -> None:
    """One token for each byte, so that any text can be read."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, "utf-8")


def write_tiktoken(path: Path) -> None:
    """Every byte, and enough pieces that ordinary text never makes to fill the real vocabulary."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"~%x" % rank for rank in range(256, TEXT_TOKENS)]
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces)))
