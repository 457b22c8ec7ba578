"""A prompt as the model was trained to read it: with the clip's size and length, in Qwen's chat format.

The sentences in quotes here are the training's, down to their slips.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from backends.adapters.components.chat_tokenizer import open_chat_tokenizer
from backends.adapters.cosmos3.components import Components
from backends.adapters.cosmos3.official import CONTROLS
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.cosmos3.sizes import nearest_ratio
from backends.adapters.request import given
from backends.adapters.video.clip import Clip
from backends.errors import BadInput
from backends.files import parse_json

SYSTEM_PROMPT = "You are a helpful assistant who will generate {} from a give prompt."
CONTROLS_SYSTEM_PROMPT = (
    "You are a helpful assistant that generates images or videos following the user's instructions and control "
    "signals (edge maps, blur, depth, or segmentation)."
)
EMPHASIS = (
    " Follow the {0} control video precisely: shape, contour, silhouette, position, and motion of every visible "
    "structure must align with the {0} signal at every frame."
)
FRAMINGS = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
}
CLOSING_TOKENS = ("<|im_end|>", "<|vision_start|>")


@dataclass(frozen=True)
class Texts:
    """What the model reads."""

    prompt: str
    negative: str
    system: str | None


def as_caption(text: str) -> dict[str, Any] | None:
    """The JSON object that the text is, if it is one."""
    try:
        value = parse_json(text, "The prompt")
    except BadInput:
        return None
    return value if isinstance(value, dict) else None


def checked_text(prompt: str) -> str:
    """For the guardrail, from which escapes in JSON would hide words."""
    caption = as_caption(prompt)
    return prompt if caption is None else json.dumps(caption, ensure_ascii=False)


def clip_texts(request: CosmosRequest, found: Components) -> Texts:
    """For an image or a video."""
    clip = request.clip
    fps = given(request.fps)
    if request.recipe == "official":
        return Texts(*_official_pair(request, clip, fps, _facts(clip, fps)), system=None)
    prompt = _followed_by(request.prompt, _facts(clip, fps))
    negative = _followed_by(given(request.negative_prompt), _facts(clip, fps, "is not"))
    return Texts(prompt, negative, _system_prompt(request, found))


def control_texts(request: CosmosRequest, chunk: Clip) -> Texts:
    """For each chunk of a video made under controls. diffusers adds nothing to these."""
    if request.recipe == "diffusers":
        return Texts(request.prompt, given(request.negative_prompt), CONTROLS_SYSTEM_PROMPT)
    fps = round(given(request.fps))
    prompt, negative = _official_pair(request, chunk, fps, _facts(chunk, fps, still="video"))
    if request.emphasize_controls:
        prompt += EMPHASIS.format(
            ", ".join(theirs for theirs, ours in CONTROLS.items() if ours in request.used_controls)
        )
    return Texts(prompt, negative, CONTROLS_SYSTEM_PROMPT)


def action_texts(request: CosmosRequest, canvas: Clip, found: Components) -> Texts:
    """The task, in the caption that the action heads were trained with."""
    fps = given(request.fps)
    minutes, seconds = divmod(round(canvas.frames / fps), 60)
    task = request.prompt.strip()
    caption = {
        "cinematography": {"framing": FRAMINGS[given(request.actions).view_point]},
        "actions": [
            {
                "time": f"0:00-{minutes}:{seconds:02d}",
                "description": task if task.endswith((".", "!", "?")) else f"{task}.",
            }
        ],
    }
    return Texts(_with_metadata(caption, canvas, fps), given(request.negative_prompt), _system_prompt(request, found))


def token_ids(texts: Texts, is_guided: bool, found: Components, is_final: bool) -> list[list[int]]:
    """For the prompt and, with guidance, the negative prompt. Until a download, only their lengths are right."""
    read = [texts.prompt, texts.negative] if is_guided else [texts.prompt]
    if found.folder is None or not is_final:
        return [[0] * (len(text) // 3 + 32) for text in read]
    tokenizer = open_chat_tokenizer(found.folder / "text_tokenizer")
    system = [{"role": "system", "content": texts.system}] if texts.system else []
    closing = [tokenizer.id_of(token) for token in CLOSING_TOKENS]
    ids = [tokenizer.encode([*system, {"role": "user", "content": text}], opens_answer=True) + closing for text in read]
    if max(map(max, ids)) >= found.transformer.config.vocab_size:
        raise BadInput(f"The tokenizer in {found.folder} has more tokens than its transformer. Download it again.")
    return ids


def _system_prompt(request: CosmosRequest, found: Components) -> str | None:
    if request.recipe == "diffusers" and found.index.get("default_use_system_prompt", True):
        return SYSTEM_PROMPT.format("images" if request.frames == 1 else "videos")
    return None


def _official_pair(request: CosmosRequest, clip: Clip, fps: float, facts: list[str]) -> tuple[str, str]:
    """NVIDIA's code gives the negative prompt, JSON or not, the same sentences as a plain prompt."""
    caption = as_caption(request.prompt)
    prompt = _followed_by(request.prompt.strip(), facts) if caption is None else _with_metadata(caption, clip, fps)
    negative = given(request.negative_prompt)
    if request.negative_metadata:
        negative = _followed_by(negative.strip(), facts).lstrip(".").strip()
    return prompt, negative


def _with_metadata(caption: dict[str, Any], clip: Clip, fps: float) -> str:
    timing = {"duration": f"{int(clip.frames / fps)}s", "fps": float(fps)}
    if clip.frames == 1:
        caption = {name: value for name, value in caption.items() if name not in timing}
        timing = {}
    size = {"resolution": {"H": clip.height, "W": clip.width}, "aspect_ratio": nearest_ratio(clip.width, clip.height)}
    return json.dumps(caption | timing | size)


def _facts(clip: Clip, fps: float, verb: str = "is", still: str = "image") -> list[str]:
    size = f"{verb} of {clip.height}x{clip.width} resolution."
    if clip.frames == 1:
        return [f"This {still} {size}"]
    return [f"The video {verb} {clip.frames / fps:.1f} seconds long and {verb} of {fps:.0f} FPS.", f"This video {size}"]


def _followed_by(text: str, sentences: Iterable[str]) -> str:
    for sentence in sentences:
        text = f"{text.rstrip('.')}. {sentence}" if text.rstrip(".") else sentence
    return text
