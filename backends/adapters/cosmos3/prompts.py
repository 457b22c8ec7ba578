"""A prompt as the model was trained to read it: with the clip's size and length, in Qwen's chat format."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.request import given
from backends.errors import BadInput
from backends.files import fingerprint, read_json_object

SYSTEM_PROMPT = "You are a helpful assistant who will generate {} from a give prompt."  # The slip is in the training.
CLOSING_TOKENS = ("<|im_end|>", "<|vision_start|>")
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


def as_caption(text: str) -> dict[str, Any] | None:
    """The JSON object that the text is, if it is one."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def with_clip_facts(text: str, request: CosmosRequest, is_negative: bool) -> str:
    clip, fps = request.clip, given(request.fps)
    caption = as_caption(text) if request.recipe == "official" else None
    if caption is not None:
        if not is_negative:
            ratio = min(ASPECT_RATIOS, key=lambda sides: abs(sides[0] / sides[1] - clip.width / clip.height))
            caption |= {"resolution": {"H": clip.height, "W": clip.width}, "aspect_ratio": f"{ratio[0]},{ratio[1]}"}
            caption |= {"duration": f"{int(clip.frames / fps)}s", "fps": float(fps)} if clip.frames > 1 else {}
        return json.dumps(caption)
    verb = "is not" if is_negative else "is"
    facts = [f"The video {verb} {clip.frames / fps:.1f} seconds long and {verb} of {fps:.0f} FPS."] * (clip.frames > 1)
    facts.append(f"This {'video' if clip.frames > 1 else 'image'} {verb} of {clip.height}x{clip.width} resolution.")
    for fact in facts:
        text = f"{text.rstrip('.')}. {fact}" if text.rstrip(".") else fact
    return text


def token_ids(folder: Path, text: str, is_image: bool, with_system_prompt: bool) -> list[int]:
    system = [{"role": "system", "content": SYSTEM_PROMPT.format("images" if is_image else "videos")}]
    messages = [*system * with_system_prompt, {"role": "user", "content": text}]
    try:
        tokenizer, template = _load(folder, fingerprint(folder.iterdir()))
        chat = template.render(messages=messages, add_generation_prompt=True, add_vision_id=False)
        closing = [int(tokenizer.token_to_id(token)) for token in CLOSING_TOKENS]  # type: ignore[arg-type]
        return [*tokenizer.encode(chat, add_special_tokens=False).ids, *closing]
    except Exception as error:  # tokenizers raises the bare base class.
        raise BadInput(f"The tokenizer in {folder} is missing or damaged ({error}). Download it again.") from error


@lru_cache(maxsize=2)
def _load(folder: Path, _fingerprint: str) -> tuple[Tokenizer, Any]:
    if (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    else:
        from transformers import Qwen2Tokenizer  # Slow to import; needed only for vocab.json with merges.txt.

        (folder / "vocab.json").stat()  # Without it, transformers would make an empty tokenizer.
        tokenizer = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if (folder / "chat_template.jinja").is_file():
        source = (folder / "chat_template.jinja").read_text("utf-8-sig")
    else:
        holder = "chat_template.json" if (folder / "chat_template.json").is_file() else "tokenizer_config.json"
        source = read_json_object(folder / holder)["chat_template"]
    return tokenizer, ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
