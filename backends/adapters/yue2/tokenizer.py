"""Qwen's byte-level tokenizer, from qwen.tiktoken or from inside ComfyUI's file. No text can make a special token."""

import base64
import hashlib
import json
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from backends.adapters.yue2.protocol import TEXT_TOKENS
from backends.engine.weights.stored import StoredTensor
from backends.errors import BadInput
from backends.files import fingerprint, read_text
from backends.units import MIB

PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MAX_FILE_BYTES = 4 * MIB
"""Qwen's has 2.4."""
MAX_JSON_BYTES = 32 * MIB
"""Qwen's has 11."""


class Tokenizer:
    """Raises `ValueError` for ranks that are not Qwen's."""

    def __init__(self, ranks: dict[bytes, int]) -> None:
        import tiktoken

        if sorted(ranks.values()) != list(range(TEXT_TOKENS)) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError(f"it does not hold Qwen's {TEXT_TOKENS:,} tokens")
        self.key = hashlib.sha256(b" ".join(sorted(ranks, key=ranks.__getitem__))).hexdigest()
        """Identifies the vocabulary, whatever file it came from."""
        self._encoding = tiktoken.Encoding("qwen", pat_str=PIECES, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        """Accents give the same tokens however they are stored."""
        return self._encoding.encode_ordinary(unicodedata.normalize("NFC", text))

    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that are no character become U+FFFD."""
        return self._encoding.decode(ids, errors="replace")


def open_tokenizer(path: Path) -> Tokenizer:
    """From a file of tiktoken's."""
    try:
        return _load(path, fingerprint([path]))
    except (OSError, ValueError) as error:
        raise BadInput(f"The tokenizer {path} is missing or damaged ({error}). Download it again.") from error


@lru_cache(maxsize=1)
def _load(path: Path, _fingerprint: str) -> Tokenizer:
    words = read_text(path, MAX_FILE_BYTES).split()
    return Tokenizer({base64.b64decode(piece): int(rank) for piece, rank in zip(words[::2], words[1::2], strict=True)})


@lru_cache(maxsize=1)
def embedded_tokenizer(tensor: StoredTensor) -> Tokenizer:
    """From a tensor whose bytes are a tokenizer.json."""
    # There each byte is a printable character: itself if it is one, and else the next from U+0100 on.
    printable = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = dict(enumerate(others, 256))
    try:
        if tensor.file_bytes > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES // MIB} MiB")
        vocabulary = json.loads(tensor.read_bytes())["model"]["vocab"].items()
        return Tokenizer(
            {piece.translate(byte_of).encode("latin-1"): rank for piece, rank in vocabulary if rank < TEXT_TOKENS}
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"The tokenizer inside {tensor.path} is damaged ({error}). Download it again.") from error
