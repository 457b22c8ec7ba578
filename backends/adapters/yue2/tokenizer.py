"""Qwen's byte-level tokenizer, from the checkpoint's qwen.tiktoken. No text can make a special token."""

import base64
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from backends.adapters.yue2.protocol import TEXT_TOKENS
from backends.errors import BadInput
from backends.files import fingerprint, read_text
from backends.units import MIB

PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MAX_FILE_BYTES = 4 * MIB
"""Qwen's has 2.4."""


class Tokenizer:
    def __init__(self, ranks: dict[bytes, int]) -> None:
        import tiktoken

        self._encoding = tiktoken.Encoding("qwen", pat_str=PIECES, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        return self._encoding.encode_ordinary(unicodedata.normalize("NFC", text))

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(ids, errors="replace")


def open_tokenizer(path: Path) -> Tokenizer:
    try:
        return _load(path, fingerprint([path]))
    except (OSError, ValueError) as error:
        raise BadInput(f"The tokenizer {path} is missing or damaged ({error}). Download it again.") from error


@lru_cache(maxsize=1)
def _load(path: Path, _fingerprint: str) -> Tokenizer:
    words = read_text(path, MAX_FILE_BYTES).split()
    ranks = {base64.b64decode(piece): int(rank) for piece, rank in zip(words[::2], words[1::2], strict=True)}
    if sorted(ranks.values()) != list(range(TEXT_TOKENS)) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError(f"it does not hold Qwen's {TEXT_TOKENS:,} tokens")
    return Tokenizer(ranks)
