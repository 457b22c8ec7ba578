"""NVIDIA's request JSON for Cosmos 3, respelled as ours, with its defaults. Our own fields may stand beside its."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from backends.adapters.cosmos3.config import EDGE
from backends.adapters.cosmos3.sizes import SIZES, sizes_by_ratio
from backends.adapters.nvidia_request import Respelled, lower_case, refuse_addresses, renamed, take_controls, text_in
from backends.adapters.request import Whole, nearest
from backends.adapters.video.controls.request import as_lines
from backends.adapters.video.controls.settings import TIME_STRIDE
from backends.errors import BadInput
from backends.media.footage import STILL_SUFFIXES

MARKS = ("model_mode", "vision_path")
ACTION_MODES = {
    "forward_dynamics": "forward_dynamics",
    "inverse_dynamics": "inverse_dynamics",
    "wam": "policy",
    "policy": "policy",
}
PICTURE_MODES = ("text2image", "text2video", "image2video", "video2video")
LACKING_MODES = {
    "image2image": "edit pictures with it",
    "audio_image2video": "follow a given sound with it",
    "reasoner": "run it as a language model",
}
CONTROLS = {"edge": "edge", "blur": "vis", "depth": "depth", "seg": "seg", "wsm": "wsm"}
RENAMED = {
    "num_steps": "steps",
    "num_frames": "frames",
    "enable_sound": "sound",
    "condition_video_keep": "video_keep",
    "num_video_frames_per_chunk": "chunk_frames",
    "num_conditional_frames": "overlap",
    "show_input": "compare_source",
    "show_control_condition": "compare_controls",
    "emphasize_control_in_prompt": "emphasize_controls",
}
RENAMED_IN_ACTIONS = {
    "domain_name": "domain",
    "action_path": "file",
    "image_size": "resolution",
    "view_point": "view_point",
}
WITHOUT_EFFECT = ("extra", "output_dir", "sigma_max", "video_save_quality", "image_save_quality", "raw_action_dim")
ONLY_AT: dict[str, list[object]] = {
    "num_outputs": [1],
    "normalize_cfg": [False],
    "autoregressive": [False],
    "prompt_upsampling": [False],
    "num_first_chunk_conditional_frames": [0],
    "share_vision_temporal_positions": [True],
    "condition_frame_indexes_vision": [[], [0], [0, 1]],
    "negative_metadata_mode": ["none", "same"],
    "guidance_interval": [],
    "control_guidance_interval": [],
    "defaults_file": [],
    "sound_path": [],
}
"""Settings that we follow only at these values, which are NVIDIA's defaults."""
USUAL_NEGATIVE_FILE = "neg_prompts.json"
"""NVIDIA's code holds this one, which the `official` recipe uses anyway."""
MAX_CONTROLLED_FRAMES = 5000
USUAL_FPS = 24
USUAL_ACTIONS = 16


def from_official(data: dict[str, Any], base: Path) -> Respelled:
    """Our fields, and the names of those that were dropped. A request of our own comes back as it is."""
    named = lower_case(data)
    if not named.keys() & MARKS:
        return data, ()
    mode = _mode(named)
    ignored = [
        name for name in named if name in WITHOUT_EFFECT or (name == "action_path" and mode != "forward_dynamics")
    ]
    named = {name: value for name, value in named.items() if name not in ignored}
    refuse_addresses(named)
    if controls := take_controls(named, CONTROLS):
        named["controls"] = controls
    _take_prompts(named, base, has_controls=bool(controls))
    _take_fixed(named)
    source = _take_source(named, mode)

    if mode in ACTION_MODES:
        fields = _take_actions(named, mode)
        unused = ["num_frames", "resolution", "aspect_ratio"]
    elif controls:
        fields = _take_size(named, "16,9") | {"max_frames": MAX_CONTROLLED_FRAMES}
        unused = ["num_frames", "fps"] if source else ["num_frames"]  # The footage sets them.
    else:
        fields = _take_size(named, "1,1" if mode == "text2image" else "16,9")
        fields |= {"frames": 1} if mode == "text2image" else {}
        fields |= {"video_keep": "first"} if "video" in source else {}
        unused = []
    ignored += [name for name in unused if named.pop(name, None) is not None]
    for name in ("num_frames", "num_video_frames_per_chunk"):
        if name in named and (count := _whole(named[name], name)) > 0:
            named[name] = count + (1 - count) % TIME_STRIDE  # NVIDIA's code rounds up.
    return fields | renamed(named, RENAMED) | source, tuple(ignored)


def _whole(value: object, name: str) -> int:
    """As a request's own fields read it, so that 58.0 and "58" are 58."""
    try:
        return TypeAdapter(Whole).validate_python(value)
    except ValidationError as error:
        raise BadInput(f'The field "{name}" is {ascii(value)[:60]}. It must be a whole number.') from error


def _mode(named: dict[str, Any]) -> str:
    mode = str(named.pop("model_mode", "")).strip().lower()
    if mode in LACKING_MODES:
        raise BadInput(f'The "model_mode" is {mode}, but Shoehorn does not {LACKING_MODES[mode]}. Use another mode.')
    if mode and mode not in (*PICTURE_MODES, *ACTION_MODES):
        advice = nearest(mode, (*PICTURE_MODES, *ACTION_MODES))
        raise BadInput(f'The field "model_mode" is {mode[:60]!r}, which is unknown. {advice}')
    return mode


def _take_fixed(named: dict[str, Any]) -> None:
    has_metadata = named.pop("negative_prompt_keep_metadata", True) or named.get("negative_metadata_mode") == "same"
    named.setdefault("negative_metadata", bool(has_metadata))
    for name, values in ONLY_AT.items():
        if name in named and (value := named.pop(name)) not in values:
            raise BadInput(f'The field "{name}" is {ascii(value)[:60]}, which Shoehorn cannot honour. Leave it out.')


def _take_prompts(named: dict[str, Any], base: Path, has_controls: bool) -> None:
    if (path := named.pop("prompt_path", None)) is not None and "prompt" not in named:
        named["prompt"] = text_in(path, "prompt_path", base, compacts_json=has_controls)
    path = named.pop("negative_prompt_file", USUAL_NEGATIVE_FILE)
    if path != USUAL_NEGATIVE_FILE and "negative_prompt" not in named:
        named["negative_prompt"] = text_in(path, "negative_prompt_file", base, compacts_json=True)


def _take_source(named: dict[str, Any], mode: str) -> dict[str, Any]:
    path = named.pop("vision_path", None)
    if path is None:
        has_source = named.keys() & {"image", "video", "controls"} or mode in ("text2image", "text2video")
        if not has_source:
            raise BadInput(f'{mode} starts from a picture or a video. Add "vision_path".')
        return {}
    is_picture = str(path).strip().lower().endswith(STILL_SUFFIXES) and "controls" not in named
    return {"image" if is_picture else "video": path}


def _take_size(named: dict[str, Any], usual_ratio: str) -> dict[str, Any]:
    is_edge = str(named.get("model")).strip().lower() == EDGE
    resolution = as_lines(named.pop("resolution", "480" if is_edge else "720"))
    if resolution not in SIZES:
        raise BadInput(f'The field "resolution" is {resolution[:60]!r}. Use one of: {", ".join(SIZES)}.')
    sizes = sizes_by_ratio(resolution)
    ratio = str(named.pop("aspect_ratio", usual_ratio)).replace(" ", "")
    if ratio not in sizes:
        raise BadInput(f'The field "aspect_ratio" is {ratio[:60]!r}. Use one of: {"; ".join(sizes)}.')
    width, height = sizes[ratio]
    return {"width": width, "height": height}


def _take_actions(named: dict[str, Any], mode: str) -> dict[str, Any]:
    actions = {"resolution": "256"} | lower_case(named.pop("actions", {}), "actions") | {"mode": ACTION_MODES[mode]}
    actions |= {ours: named.pop(theirs) for theirs, ours in RENAMED_IN_ACTIONS.items() if theirs in named}
    if "domain" not in actions:
        raise BadInput(f'{mode} needs to know what moves. Add "domain_name".')
    count = _whole(named.pop("action_chunk_size", USUAL_ACTIONS), "action_chunk_size")
    return {"actions": actions, "frames": count + 1, "fps": USUAL_FPS}
