"""UMT5's tokenizer, from a checkpoint's folder or from inside the text encoder's file."""

import html
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ftfy
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from backends.engine.weights.reader import WeightFile
from backends.errors import BadInput

Tokenize = Callable[[str], list[int]]
END_OF_TEXT = 1
GGML_UNKNOWN = 2
GGML_BYTE = 6


def clean(prompt: str) -> str:
    """As in training: mended Unicode, no HTML escapes, single spaces."""
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


def load_tokenizer(path: Path | None, encoder: WeightFile) -> Tokenize:
    """Gives a text's ids, without the end-of-text token."""
    try:
        if path and path.suffix == ".json":
            return _ids_from(Tokenizer.from_buffer(path.read_bytes()))
        if path or "spiece_model" in encoder.weights:
            proto = path.read_bytes() if path else encoder.weights["spiece_model"].data.read_bytes()
            processor = SentencePieceProcessor(model_proto=proto)
            return lambda text: list(processor.encode(text))
        return _ids_from(_from_gguf(encoder.metadata))
    except Exception as error:  # tokenizers raises the bare base class.
        raise BadInput(f"The tokenizer in {path or encoder.path} is damaged ({error}). Download it again.") from error


def _ids_from(tokenizer: Tokenizer) -> Tokenize:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def _from_gguf(metadata: dict[str, Any]) -> Tokenizer:
    pieces, scores, kinds = (list(metadata[f"tokenizer.ggml.{key}"]) for key in ("tokens", "scores", "token_type"))
    unknown = kinds.index(GGML_UNKNOWN) if GGML_UNKNOWN in kinds else pieces.index("<unk>")
    tokenizer = Tokenizer(models.Unigram(list(zip(pieces, scores, strict=True)), unknown, GGML_BYTE in kinds))
    if charsmap := metadata.get("tokenizer.ggml.precompiled_charsmap"):
        tokenizer.normalizer = normalizers.Precompiled(bytes(byte & 255 for byte in charsmap))
    prefix = "always" if metadata.get("tokenizer.ggml.add_space_prefix", True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix)
    return tokenizer
