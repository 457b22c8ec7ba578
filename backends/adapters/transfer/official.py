"""NVIDIA's request JSON, respelled as ours. Our own fields may stand beside its."""

from pathlib import Path
from typing import Any

from backends.adapters.nvidia_request import Respelled, lower_case, refuse_addresses, renamed, take_controls, text_in
from backends.errors import BadInput

DEFAULTS = {"seed": 2025, "source_size": True}
RENAMED = {
    "video_path": "video",
    "num_steps": "steps",
    "num_video_frames_per_chunk": "chunk_frames",
    "num_conditional_frames": "overlap",
    "image_context_path": "style_image",
    "context_frame_index": "style_frame",
    "keep_input_resolution": "source_size",
    "show_input": "compare_source",
    "show_control_condition": "compare_controls",
}
CONTROLS = ("edge", "vis", "depth", "seg")
WITHOUT_EFFECT = ("sigma_max", "guided_generation_step_threshold", "guided_generation_foreground_labels")
"""NVIDIA's sampler never reads the first, and the others only qualify a mask that is refused."""
WITHOUT_EFFECT_IF_DISTILLED = ("guidance", "negative_prompt")
REFUSED = {
    "guided_generation_mask": "Shoehorn has no guided generation. Leave it out; a control's mask may serve instead.",
    "guardrail": "this model's licence requires the guardrail, so it has no switch. Leave the field out.",
}


def from_official(data: dict[str, Any], base: Path) -> Respelled:
    """Our fields, and the names of those that were dropped. A request of our own comes back as it is."""
    named = lower_case(data)
    for name in REFUSED.keys() & named.keys():
        raise BadInput(f'The field "{name}" cannot be honoured: {REFUSED[name]}')
    if "video_path" not in named:
        return data, ()
    refuse_addresses(named)
    if (path := named.pop("prompt_path", None)) is not None and "prompt" not in named:
        named["prompt"] = text_in(path, "prompt_path", base)
    controls = take_controls(named, {name: name for name in CONTROLS})
    if not controls:
        raise BadInput(f'The request has no control. Add one of {", ".join(CONTROLS)}, such as "edge": {{}}.')
    without_effect: tuple[str, ...] = WITHOUT_EFFECT
    if str(named.get("recipe")).strip().lower() == "distilled":
        without_effect += WITHOUT_EFFECT_IF_DISTILLED
    ignored = tuple(name for name in named if name in without_effect)
    fields = renamed({name: value for name, value in named.items() if name not in ignored}, RENAMED)
    return DEFAULTS | fields | {"controls": controls}, ignored
