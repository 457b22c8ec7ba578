"""A prompt as the model was trained to read it: with the clip's size and length, in Qwen's chat format."""

import json
from pathlib import Path
from typing import Any

from backends.adapters.components.chat_tokenizer import open_chat_tokenizer
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.request import given
from backends.errors import BadInput
from backends.files import parse_json

SYSTEM_PROMPT = "You are a helpful assistant who will generate {} from a give prompt."  # The slip is in the training.
CLOSING_TOKENS = ("<|im_end|>", "<|vision_start|>")
ASPECT_RATIOS = ((1, 1), (4, 3), (3, 4), (16, 9), (9, 16))


def as_caption(text: str) -> dict[str, Any] | None:
    """The JSON object that the text is, if it is one."""
    try:
        value = parse_json(text, "The prompt")
    except BadInput:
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
    tokenizer = open_chat_tokenizer(folder)
    return [*tokenizer.encode(messages, opens_answer=True), *map(tokenizer.id_of, CLOSING_TOKENS)]
