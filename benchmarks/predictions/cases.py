"""The jobs. Each model's first is run as a user's first would be."""

from dataclasses import dataclass
from typing import Any

import presets
from backends.engine.planning.options import MemoryOptions

A14B = "wan22-t2v-a14b"
FIVE_B = "wan22-ti2v-5b"
COSMOS = "cosmos3-nano"
TRANSFER = "cosmos-transfer25"
YUE = "yue2-3b"
MODELS = (A14B, FIVE_B, COSMOS, TRANSFER, YUE)
BUSY_FREE_GIB = 5.5
TOKENS_A_MINUTE = 1500


@dataclass(frozen=True)
class Case:
    model: str
    label: str
    fields: dict[str, Any]
    """Here `image` and `style_image` are booleans, and `video` is a count of frames."""
    options: MemoryOptions
    is_plain: bool = False
    is_warm: bool = False
    """It finds the weights that the case before it left on the card."""
    free_gib: float | None = None
    group: str = "timed"
    """The other groups show only their memory."""

    @property
    def speed(self) -> str:
        return str(self.fields.get("speed", "exact"))


def _clip(size: str, steps: int, **fields: Any) -> tuple[str, dict[str, Any]]:
    sides = dict(zip(("width", "height", "frames"), map(int, size.split("x")), strict=True))
    extras = [name for name in ("image", "style_image") if name in fields] + list(fields.get("controls", ()))
    return " ".join([size, *extras]), sides | {"steps": steps} | fields


def _footage(size: str, steps: int, *controls: str, chunks: int = 1, **fields: Any) -> tuple[str, dict[str, Any]]:
    label, fields = _clip(size, steps, controls={name: {} for name in controls}, **fields)
    frames = fields.pop("frames")
    if chunks > 1:
        label += f" x{chunks}"
    return label, fields | {"chunk_frames": frames, "video": 1 + chunks * (frames - 1)}


def _song(minutes: float, score: int, steps: int, **fields: Any) -> tuple[str, dict[str, Any]]:
    """Random weights would end a stage by chance, and a plan counts each at its longest."""
    lengths = {"abc": score or 1, "semantic": int(minutes * TOKENS_A_MINUTE)}
    config = {stage: {"min_tokens": count, "max_tokens": count} for stage, count in lengths.items()}
    label = " ".join([f"{minutes:g} min", *(name for name in fields if name != "speed")])
    return label, {"cot": "full" if score else "off", "config": config | {"ode_steps": steps}} | fields


def _case(
    model: str, job: tuple[str, dict[str, Any]], budget: float, offload: str, quantization: str = "none", **marks: Any
) -> Case:
    return Case(model, *job, MemoryOptions(offload=offload, quantization=quantization, budget_gib=budget), **marks)


LONG = "A red robot walks down a wet street at night, lit by shop windows. " * 25
COMBINATIONS = (
    _case(A14B, _clip("832x480x33", 4, recipe="lightning", speed="fastest"), 7, "auto"),
    _case(A14B, _clip("1024x1024x1", 12), 20, "phase"),
    _case(A14B, _clip("640x368x49", 4, recipe="lightning", speed="draft"), 3, "stream"),
    _case(A14B, _clip("1280x720x9", 6, prompt=LONG, speed="fast"), 32, "none"),
    _case(A14B, _clip("960x544x25", 4, recipe="lightning"), 5, "disk", is_plain=True),
    _case(FIVE_B, _clip("1280x704x121", 3, speed="fastest"), 7, "auto"),
    _case(FIVE_B, _clip("832x480x49", 16, image=True), 16, "phase", is_plain=True),
    _case(FIVE_B, _clip("640x352x33", 30), 24, "none", "int8"),
    _case(FIVE_B, _clip("960x544x33", 16), 24, "none", "int8", is_warm=True),
    _case(FIVE_B, _clip("1280x704x49", 6, image=True, speed="fast"), 12, "phase", "nf4"),
    _case(FIVE_B, _clip("1024x1024x1", 40), 14, "stream"),
    _case(FIVE_B, _clip("960x544x81", 6, speed="draft"), 4.5, "disk", "int8"),
    _case(COSMOS, _clip("832x480x121", 4, speed="fast"), 6, "auto"),
    _case(COSMOS, _clip("512x512x9", 70), 8, "auto"),
    _case(COSMOS, _clip("1280x720x1", 50, prompt=LONG, speed="fastest"), 14, "none"),
    _case(COSMOS, _clip("1280x720x49", 4, image=True, speed="draft"), 12, "phase"),
    _case(COSMOS, _clip("640x640x61", 10, speed="fastest"), 3.75, "stream"),
    _case(COSMOS, _clip("960x960x1", 60), 9, "disk"),
    _case(COSMOS, _clip("832x480x25", 24, prompt=LONG, speed="fastest"), 10, "phase", is_plain=True),
    _case(TRANSFER, _footage("768x432x93", 2, "edge"), 7, "auto"),
    _case(TRANSFER, _footage("640x384x29", 4, "edge", "vis", chunks=2, speed="fast"), 16, "phase"),
    _case(TRANSFER, _footage("640x384x21", 4, "depth", "seg", style_image=True), 16, "phase"),
    _case(TRANSFER, _footage("1280x704x29", 3, "edge", speed="fastest"), 16, "phase", "int8"),
    _case(TRANSFER, _footage("480x480x61", 5, "edge"), 3, "stream", is_plain=True),
    _case(YUE, _song(1, 512, 32, speed="fastest"), 8, "phase"),
    _case(YUE, _song(1, 256, 16, cfg_scale=1.5), 6, "auto", "nf4"),
    _case(YUE, _song(1.5, 400, 16, kv_cache="int8", speed="fast"), 2.75, "auto", "int8"),
    _case(YUE, _song(1, 0, 32), 12, "none", is_plain=True),
)
LARGEST = tuple(
    _case(model, job, 7, "auto", group="largest", is_plain=True)
    for model, job in (
        (A14B, _clip("1280x720x81", 1, recipe="lightning")),
        (FIVE_B, _clip("1280x704x121", 1, image=True)),
        (COSMOS, _clip("1280x720x189", 1, prompt=LONG)),
        (TRANSFER, _footage("1280x704x93", 1, "edge")),
        (YUE, ("6 min, a supplied score", _song(6, 1, 1, abc="z" * 4096, check_score=False)[1])),
    )
)
WHOLE_JOBS = {
    name: _case(model, job, 7, "auto")
    for name, (model, job) in {
        "a14b": (A14B, _clip("832x480x81", 4, recipe="lightning")),
        "5b": (FIVE_B, _clip("1280x704x121", 2)),
        "cosmos": (COSMOS, _clip("832x480x121", 4)),
        "distilled": (TRANSFER, _footage("1280x704x93", 4, "edge", recipe="distilled")),
        "song": (YUE, _song(3, 1500, 32)),
    }.items()
}
"""For `benchmarks.whole_job`. Each video takes four passes or steps."""


def preset_cases() -> list[Case]:
    """Each preset's default jobs with fewer steps, the smallest budget first."""
    cards = sorted(presets.card_classes().values(), key=lambda card: card.budget_gib)
    cases = []
    for card, free_gib in [(presets.card_classes()["8gb"], BUSY_FREE_GIB), *((card, None) for card in cards)]:
        options = MemoryOptions(preset=card.name, ram_budget_gib=0.7 * card.ram_gib)
        video, transfer, music = (dict(card.defaults[tab]) for tab in ("video", "transfer", "music"))
        longest_score = presets.recipe("yue2", music["recipe"], "abc")["max_tokens"]
        jobs: tuple[dict[str, Any], ...] = (
            video | {"steps": 1},
            transfer | {"steps": 1, "video": transfer["chunk_frames"]},
            music | _song(music["max_minutes"], longest_score, 2)[1],
        )
        label = f"{card.name}, {free_gib} GiB free" if free_gib else card.name
        group = "busy" if free_gib else "presets"
        cases += [Case(fields["model"], label, fields, options, free_gib=free_gib, group=group) for fields in jobs]
    return cases
