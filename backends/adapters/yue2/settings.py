"""Checks a song request, and resolves its aliases, overrides and defaults into one spelling."""

import re
from typing import Any

import presets
from backends.adapters.request import given
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND, prompt_text
from backends.adapters.yue2.request import CONTEXT, Sampling, SongRequest
from backends.errors import BadInput

RESOLVED = ("tags", "max_minutes", "abc_sampling", "semantic_sampling", "prompt")
SOLVER_LEAST_TOKENS = 5


def default_sampling(stage: str) -> dict[str, Any]:
    """The makers' values for "abc" or "semantic"."""
    values = presets.recipe("yue2", "official", stage)
    return {name: values[name] for name in Sampling.model_fields}


def default_steps() -> int:
    """The makers' number of solver steps."""
    return int(presets.recipe("yue2", "official", "")["ode_steps"])


def default_guidance(cot: str) -> float:
    """The makers' guidance, which is slight and only for a song without a score."""
    return 1.01 if cot == "off" else 1.0


def check_sources(request: SongRequest) -> None:
    """Refuses fields that contradict each other about where the score comes from, or what is made of it."""
    sources = [name for name in ("abc", "abc_path", "cover") if getattr(request, name) is not None]
    if len(sources) > 1:
        raise BadInput(f'The request has both "{sources[0]}" and "{sources[1]}". Keep one.', field=sources[1])
    if request.keep_seconds is not None and not request.continue_from:
        raise BadInput('"keep_seconds" needs "continue_from", the take to keep them of.', field="keep_seconds")
    if request.continue_from and request.stage == "plan":
        raise BadInput('A take has its score already. Leave out "stage" or "continue_from".', field="continue_from")


def fill_in(request: SongRequest) -> SongRequest:
    """For a request whose score file has been read, and that has taken over what it keeps of an earlier take."""
    style = request.tags if request.style is None else request.style
    if request.lyrics is None:
        raise BadInput('The field "lyrics" is missing. Add it.', field="lyrics")
    if style is None:
        raise BadInput(
            'The field "style" is missing. Add it: language, genre, instruments, voice and tempo.', field="style"
        )
    if request.tags not in (None, style):
        raise BadInput('"tags" is another name for "style". Keep one.', field="tags")
    if request.prompt not in (None, prompt_text(request.cot, style, request.lyrics)):
        raise BadInput(
            'The field "prompt" is not the text that "cot", "style" and "lyrics" make. Leave it out.', field="prompt"
        )
    if request.cot == "off":
        _require_no_score(request)

    stages = {stage: _sampling(request, stage) for stage in ("abc", "semantic")}
    values = {
        "style": style,
        "lyrics": _without_margins(request.lyrics),
        "abc": request.abc and _without_margins(request.abc),
        "config": request.config.model_copy(update=stages | {"ode_steps": request.config.ode_steps or default_steps()}),
        "cfg_scale": default_guidance(request.cot) if request.cfg_scale is None else request.cfg_scale,
    }
    return request.model_copy(update=dict.fromkeys(RESOLVED) | values)


def _require_no_score(request: SongRequest) -> None:
    fix = 'Set "cot" to full or melody, or leave'
    if request.abc is not None or request.cover:
        raise BadInput(f'A score cannot be used with "cot" off. {fix} the score out.', field="cot")
    if request.stage == "plan":
        raise BadInput(f'With "cot" off there is no score to stop after. {fix} "stage" out.', field="cot")
    for edit in ("transpose", "instrumental"):
        if getattr(request, edit):
            raise BadInput(f'"{edit}" changes the score, and with "cot" off there is none. {fix} it out.', field=edit)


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
            "Lower that too.",
            field=f"config.{stage}.max_tokens",
        )
    return Sampling(**values)


def check_length(request: SongRequest, prompt_tokens: int, score_tokens: int | None) -> None:
    """A score that is still to be made (None) counts at its longest, so that nothing is refused halfway."""
    parts = {"the style and lyrics take": prompt_tokens + 2}
    fixes = ["Shorten the lyrics"]
    if score_tokens is None:
        parts["the score may take"] = given(given(request.config.abc).max_tokens)
        fixes.append('lower the score\'s "max_tokens"')
    else:
        parts["the score takes"] = score_tokens
    if request.stage == "audio":
        parts["the song may take"] = max(given(given(request.config.semantic).max_tokens), SOLVER_LEAST_TOKENS)
        fixes.append('lower "max_minutes"')
    if sum(parts.values()) > CONTEXT:
        counts = ", ".join(f"{what} {count:,}" for what, count in parts.items() if count)
        raise BadInput(f"This is too long for YuE2's context of {CONTEXT:,} tokens: {counts}. {', or '.join(fixes)}.")
