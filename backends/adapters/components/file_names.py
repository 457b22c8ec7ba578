"""What a weight file's name says and its tensors cannot: which expert it is for, and whether it is distilled."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

Expert = Literal["high", "low", "both"]

_SUFFIX = re.compile(r"\.(safetensors|sft|gguf|pth?|ckpt)$", re.IGNORECASE)
_JARGON = (
    r"(?:t?i2v|t2[vi]|flf2v|lightx2v|a?14b|5b|h26[45]|e[45]m[23](?:fn)?|i?q\d(?:_[a-z0-9]{1,2}(?![a-z]))*|\d+[kp])"
    r"(?![a-z])"
)
_WORD = re.compile(rf"(?i:{_JARGON})|[高低]噪|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|(?:(?![高低]噪)[^\W\d_a-zA-Z])+")
_TECHNICAL = re.compile(
    rf"{_JARGON}|\d+|[ervx]|wan|video|lora|lokr|loha|dora|model|models|adapter|diffusion|pytorch|weights|expert|rank|"
    r"dim|ep|epoc|epochs?|steps?|ver|version|final|fp|bf|mbf|int|nf|scaled|quanto|convrot|comfy|comfyui|kj|of|cfg"
)
_LEVELS: dict[str, Expert] = {
    "high": "high", "highnoise": "high", "hn": "high", "h": "high", "高噪": "high",
    "low": "low", "lownoise": "low", "ln": "low", "l": "low", "低噪": "low",
}  # fmt: skip
_EVERYDAY_AFTER = re.compile(
    r"angles?|key|poly|res|resolution|quality|detail|light|contrast|speed|motion|tide|heels?|five|fashion|school|"
    r"jump|kick|rise|rider|gravity|energy|tech|fps|vram|def|definition|fi|fidelity|view|shot|saturation"
)
_EVERYDAY_BEFORE = re.compile(r"sky|fly|flying|knee|thigh|waist|ultra|super|very|lay|too|how|so|get|aim")
_DISTILLED = re.compile(
    r"lightx2v|distill|fastwan|causvid|accvid|self[ _-]?forcing|(?<![\d.ver])[2-8][ _-]?steps?(?![a-z])", re.IGNORECASE
)


@dataclass(frozen=True)
class NamedExpert:
    """The expert that a name points to."""

    expert: Expert
    word: str
    """As the name has it."""
    is_guess: bool
    """Only "high noise" and "low noise" leave no doubt."""


@lru_cache(maxsize=1 << 14)
def _words(name: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(_SUFFIX.sub("", name)))


def _lowered(name: str) -> list[str]:
    return [word.lower() for word in _words(name)]


def _is_technical(word: str) -> bool:
    return bool(_TECHNICAL.fullmatch(word))


def _is_plain(word: str) -> bool:
    """Whether a word says something about a file's subject."""
    return not (_is_technical(word) or word in _LEVELS or word == "noise")


def named_expert(path: Path) -> NamedExpert | None:
    """From the file's name or its folder's. An everyday "high" or "low", as in "low_poly", names none."""
    return (
        _stated(path.name)
        or _guessed(path.name)
        or _in_folder(path.parent.name)
        or _shown_by_other_half(path, _unclear(path.name))
    )


def everyday_level(path: Path) -> str | None:
    """The "high" or "low" in a name that `named_expert` makes nothing of."""
    return next((word for word in _words(path.name) if word.lower() in ("high", "low")), None)


def _stated(name: str) -> NamedExpert | None:
    words = _lowered(name)
    if both := re.search(r"\b(high( and)? low|low( and)? high|highlow)\b", " ".join(words)):
        return NamedExpert("both", both[0], is_guess=True)
    stated = {
        _LEVELS[word]
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if word in ("highnoise", "lownoise", "高噪", "低噪") or (word in ("high", "low") and following == "noise")
    }
    if len(stated) > 1:
        return NamedExpert("both", "high noise, low noise", is_guess=True)
    return next((NamedExpert(level, f"{level} noise", is_guess=False) for level in stated), None)


def _candidates(name: str) -> Iterator[tuple[str, list[str]]]:
    """Each word that may name an expert, with the words after it. The last comes first."""
    words = _lowered(name)
    for index in reversed(range(len(words))):
        is_everyday = (index > 0 and _EVERYDAY_BEFORE.fullmatch(words[index - 1])) or (
            index + 1 < len(words) and _EVERYDAY_AFTER.fullmatch(words[index + 1])
        )
        if words[index] in _LEVELS and not (is_everyday and words[index] in ("high", "low")):
            yield _words(name)[index], words[index + 1 :]


def _guessed(name: str) -> NamedExpert | None:
    for word, after in _candidates(name):
        if len(word) == 1:
            is_marker = not any(map(_is_plain, after)) and bool(re.search(rf"[ _.(-]{word}(?![A-Za-z])", name))
        else:
            is_shouted = word.isupper() and any(letter.islower() for letter in _SUFFIX.sub("", name))
            is_marker = len(word) == 2 or is_shouted or not any(map(_is_plain, after[:1]))
        if is_marker:
            return NamedExpert(_LEVELS[word.lower()], word, is_guess=True)
    return None


def _in_folder(name: str) -> NamedExpert | None:
    if match := re.match(r"(high|low)([ _-]?noise|$)", name.lower()):
        return NamedExpert(_LEVELS[match[1]], name, is_guess=not match[2])
    return None


def _unclear(name: str) -> str | None:
    return next((word for word, _ in _candidates(name)), None)


def _shown_by_other_half(path: Path, word: str | None) -> NamedExpert | None:
    """A file "high_orbit" is for the high-noise expert if "low_orbit" lies beside it."""
    if word is None:
        return None
    level = _LEVELS[word.lower()]
    others = filter(None, (_unclear(other.name) for other in _alike(path)))
    is_shown = any(_LEVELS[theirs.lower()] != level for theirs in others)
    return NamedExpert(level, word, is_guess=True) if is_shown else None


def _alike(path: Path) -> list[Path]:
    """The other files of its folder that have its subject."""
    try:
        names = [name for name in os.listdir(path.parent) if name.endswith(path.suffix) and name != path.name]
    except OSError:
        return []
    return [path.parent / name for name in names if _subject(name) == _subject(path.name)]


@lru_cache(maxsize=1 << 14)
def _subject(name: str) -> tuple[str, ...]:
    """The name without its expert and without numbers, since the halves of a pair often differ in their epoch."""
    return tuple(word for word in _lowered(name) if _is_plain(word) or word in ("i2v", "t2v"))


def _full_subject(name: str) -> tuple[str, ...]:
    return tuple(word for word in _lowered(name) if word not in _LEVELS and word != "noise")


def _home(path: Path) -> Path:
    """The folder that both halves lie under."""
    return path.parent.parent if _in_folder(path.parent.name) else path.parent


def pair_up(highs: Sequence[Path], lows: Sequence[Path]) -> dict[Path, Path]:
    """Each high-noise file's low-noise half: the one beside it whose name differs least, if only one does."""
    pairs: dict[Path, Path] = {}
    for subject in (_full_subject, _subject):
        taken = {*pairs, *pairs.values()}
        groups: dict[object, tuple[list[Path], list[Path]]] = {}
        for side, paths in enumerate((highs, lows)):
            for path in paths:
                if path not in taken:
                    groups.setdefault((_home(path), path.suffix, subject(path.name)), ([], []))[side].append(path)
        pairs |= {high[0]: low[0] for high, low in groups.values() if len(high) == len(low) == 1}
    return pairs


def half_beside(path: Path, expert: Expert) -> Path | None:
    """The other half of a pair, if it is in the same folder."""
    others = [
        other for other in _alike(path) if (named := named_expert(other)) and named.expert not in (expert, "both")
    ]
    return pair_up([path], others).get(path)


def pair_name(path: Path) -> str:
    """A name for both halves. "high_noise_model" says nothing of its own, so there it is the folder's."""
    named = named_expert(path)
    word = re.escape(named.word).replace(r"\ ", "[ _.-]?") if named else "$^"
    marker = rf"[ _.-]*(?:(?<![a-z])|(?=[A-Z]))(?i:{word}|[高低]噪声?)(?![a-z])"
    name = re.sub(rf"^(.*[^ _.-]|){marker}", r"\1", _SUFFIX.sub("", path.name), count=1).strip(" _.-")
    is_generic = all(word in ("model", "adapter", "lora", "pytorch", "weights") for word in _lowered(name))
    return _home(path).name if is_generic else name


def is_named_distilled(path: Path) -> bool:
    """Whether the name is that of a model or LoRA for few steps. "lightning_strike" and "2000steps" are not."""
    has_subject = any(map(_is_plain, _lowered(path.name)))
    return _says_distilled(path.name) or (not has_subject and _says_distilled(_home(path).name))


def _says_distilled(name: str) -> bool:
    plain = [word for word in _lowered(name) if _is_plain(word)]
    words = ["0", *_lowered(name), "0"]
    stands_alone = any(
        word in ("lightning", "turbo") and not (_is_plain(before) or _is_plain(after))
        for before, word, after in zip(words, words[1:], words[2:], strict=False)
    )
    return stands_alone or "seko" in plain or bool(_DISTILLED.search(name))
