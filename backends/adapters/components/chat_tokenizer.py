"""A Qwen tokenizer folder with its chat template, read without importing transformers where that is possible."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from backends.errors import BadInput
from backends.files import fingerprint, read_json_object, read_text
from backends.units import MIB


@dataclass(frozen=True)
class ChatTokenizer:
    """A tokenizer, and the template that turns messages into its text."""

    folder: Path
    tokenizer: Tokenizer
    template: Template

    def encode(self, messages: Sequence[dict[str, Any]], opens_answer: bool) -> list[int]:
        """The chat's ids. `opens_answer` adds the start of the assistant's turn."""
        try:
            chat = self.template.render(messages=messages, add_generation_prompt=opens_answer, add_vision_id=False)
            return list(self.tokenizer.encode(chat, add_special_tokens=False).ids)
        except Exception as error:  # A template can raise anything, and tokenizers raises the bare base class.
            raise _damaged(self.folder, error) from error

    def id_of(self, token: str) -> int:
        """Of a special token, which differs between tokenizers."""
        found = self.tokenizer.token_to_id(token)
        if found is None:
            raise _damaged(self.folder, f"it has no {token}")
        return int(found)


def _damaged(folder: Path, reason: object) -> BadInput:
    return BadInput(f"The tokenizer in {folder} is missing or damaged ({reason}). Download it again.")


def open_chat_tokenizer(folder: Path) -> ChatTokenizer:
    """Loaded once for each version of the folder."""
    try:
        return _load(folder, fingerprint([folder]))
    except Exception as error:
        raise _damaged(folder, error) from error


@lru_cache(maxsize=2)
def _load(folder: Path, _fingerprint: str) -> ChatTokenizer:
    if (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    elif (folder / "vocab.json").is_file():
        from transformers import Qwen2Tokenizer  # Slow to import.

        tokenizer = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    else:
        raise FileNotFoundError("it has neither tokenizer.json nor vocab.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return ChatTokenizer(folder, tokenizer, environment.from_string(_template_source(folder)))


def _template_source(folder: Path) -> str:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja", MIB)
    for holder in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        if holder.is_file() and (source := read_json_object(holder).get("chat_template")):
            return str(source)
    raise FileNotFoundError("it has no chat_template.jinja")
