"""Checks a song request, and resolves its aliases, overrides and defaults into one spelling."""

import re
from typing import Any

import presets
from backends.adapters.request import given
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND, prompt_text
from backends.adapters.yue2.request import CONTEXT, MAX_CHARACTERS, Sampling, SongRequest
from backends.errors import BadInput
from backends.files import read_text

RESOLVED = ("tags", "abc_path", "max_minutes", "abc_sampling", "semantic_sampling", "prompt")


def default_sampling(stage: str) -> dict[str, Any]:
    values = presets.recipe("yue2", "official", stage)
    return {name: values[name] for name in Sampling.model_fields}


def default_steps() -> int:
    return int(presets.recipe("yue2", "official", "")["ode_steps"])


def default_guidance(cot: str) -> float:
    return 1.01 if cot == "off" else 1.0


def fill_in(request: SongRequest) -> SongRequest:
    style = request.tags if request.style is None else request.style
    score = request.abc if request.abc_path is None else read_text(request.abc_path, 4 * MAX_CHARACTERS)
    problems = (
        (style is None, 'The field "style" is missing. Add it: language, genre, instruments, voice and tempo.'),
        (request.tags is not None and request.tags != style, '"tags" is another name for "style". Keep one.'),
        (request.abc is not None and request.abc_path, 'The request has both "abc" and "abc_path". Keep one.'),
        (len(score or "") > MAX_CHARACTERS, f"The score is over {MAX_CHARACTERS:,} characters. Shorten it."),
        (score is not None and not score.strip(), 'The score is blank. Fill it in, or leave "abc" and "abc_path" out.'),
        (score is not None and request.cot == "off",
         'A score cannot be used with "cot" off. Set "cot" to full or melody, or leave the score out.'),
        (request.stage == "plan" and request.cot == "off",
         'With "cot" off there is no score to stop after. Set "cot" to full or melody, or leave "stage" out.'),
        (request.prompt not in (None, prompt_text(request.cot, style or "", request.lyrics)),
         'The field "prompt" is not the text that "cot", "style" and "lyrics" make. Leave it out.'),
    )  # fmt: skip
    for applies, message in problems:
        if applies:
            raise BadInput(message)
    stages = {stage: _sampling(request, stage) for stage in ("abc", "semantic")}
    config = request.config.model_copy(update=stages | {"ode_steps": request.config.ode_steps or default_steps()})
    guidance = default_guidance(request.cot) if request.cfg_scale is None else request.cfg_scale
    texts = {"lyrics": _without_margins(request.lyrics), "abc": score and _without_margins(score)}
    values = {"style": style, "config": config, "cfg_scale": guidance}
    return request.model_copy(update=dict.fromkeys(RESOLVED) | texts | values)


def _without_margins(text: str) -> str:
    """Blank lines before and after it would be tokens, and so give another song."""
    body = text.rstrip()
    last_line_end = "".join(text[len(body) :].partition("\n")[:2])
    return re.sub(r"\A\s*\n", "", body) + last_line_end


def _sampling(request: SongRequest, stage: str) -> Sampling:
    values = default_sampling(stage)
    for layer in filter(None, (getattr(request.config, stage), getattr(request, f"{stage}_sampling"))):
        values |= layer.model_dump(exclude_none=True)
    if stage == "semantic" and request.max_minutes:
        most = max(1, round(request.max_minutes * 60 * FRAMES_PER_SECOND))
        values |= {"max_tokens": most, "min_tokens": min(values["min_tokens"], most)}
    if values["min_tokens"] > values["max_tokens"]:
        raise BadInput(
            f'The {stage} "max_tokens" is {values["max_tokens"]}, under its "min_tokens" of {values["min_tokens"]}. '
            "Lower that too."
        )
    return Sampling(**values)


def check_length(request: SongRequest, prompt_tokens: int, supplied_score_tokens: int) -> None:
    """Counts a score that is still to be written at its longest, so that nothing is refused halfway."""
    parts = {"the style and lyrics take": prompt_tokens + 2, "the score takes": supplied_score_tokens}
    fixes = ["Shorten the lyrics"]
    if request.abc is None and request.cot != "off":
        parts["the score may take"] = given(given(request.config.abc).max_tokens)
        fixes.append('lower the score\'s "max_tokens"')
    if request.stage == "audio":
        parts["the song may take"] = max(given(given(request.config.semantic).max_tokens), 5)  # The solver's least.
        fixes.append('lower "max_minutes"')
    if sum(parts.values()) > CONTEXT:
        counts = ", ".join(f"{what} {count:,}" for what, count in parts.items() if count)
        raise BadInput(f"This is too long for YuE2's context of {CONTEXT:,} tokens: {counts}. {', or '.join(fixes)}.")
