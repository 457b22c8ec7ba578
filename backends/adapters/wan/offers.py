"""Wan's models as the page's tabs list them."""

import presets
from backends.adapters.offer import Offer
from backends.adapters.video.source_clip import rate_for
from backends.adapters.wan.settings import can_continue
from backends.adapters.wan.variants import VARIANTS, Variant

PURPOSES = {
    "wan22-ti2v-5b": "Quick videos and pictures, from text or a photo",
    "wan22-t2v-a14b": "The best videos and pictures from text",
    "wan22-i2v-a14b": "The best videos from a photo",
    "wan21-t2v-14b": "The older model, for its LoRAs and merges",
    "wan21-t2v-1.3b": "The smallest download, from text",
    "starter": "Try everything at once, with no download",
}
SIZES = {"Draft": (512, 288), "480p": (832, 480), "720p": (1280, 720)}
EXAMPLE_PROMPTS = (
    "A red fox trots through fresh snow at sunrise, its breath steaming. The camera follows at its side.",
    "A paper boat drifts down a rainy street at night, past the reflections of neon signs. Low camera, slow motion.",
    "An old potter shapes a bowl on a wheel in a sunlit workshop. Close-up of wet hands, dust in the light.",
)
RESTYLING = 0.6
CONTINUING_FIELDS = ("video", "join", "hold_colour")
RESTYLING_FIELDS = ("strength", "shots.strength")


def _sizes(variant: Variant) -> dict[str, tuple[int, int]]:
    if variant.folder:
        return {"Tiny": variant.trained_sizes[0]}
    widest, tallest = max(variant.trained_sizes)
    return {name: (width, min(height, tallest)) for name, (width, height) in SIZES.items() if width <= widest}


def _lacking(variant: Variant) -> tuple[str, ...]:
    return ("recipe=svi", "shots.recipe=svi") if variant.boundary is None else ()


def _generating(variant: Variant) -> Offer:
    seconds = variant.trained_frames / presets.recipe("wan", "official", variant.name)["fps"]
    examples = [{"prompt": prompt} for prompt in variant.example_prompts or EXAMPLE_PROMPTS]
    return Offer(
        "video",
        variant.name,
        PURPOSES[variant.name],
        leaves_out=(*RESTYLING_FIELDS, *_lacking(variant), *(() if can_continue(variant) else CONTINUING_FIELDS)),
        needs=("prompt", ("image", "video")) if variant.needs_image else ("prompt",),
        sizes=_sizes(variant),
        rate=lambda _, video, usual: rate_for(video, usual) if video else usual,
        longest_seconds=seconds if can_continue(variant) else None,
        makes_images=not variant.needs_image,
        examples=() if variant.needs_image else examples,
    )


def _restyling(variant: Variant) -> Offer:
    return Offer(
        "transfer",
        variant.name,
        "Restyle a clip, or refine a draft" if variant.folder is None else PURPOSES[variant.name],
        button="Restyle or refine",
        start={"strength": RESTYLING},
        leaves_out=("join", *_lacking(variant)),
        needs=("video", "prompt"),
        examples=[{"prompt": prompt} for prompt in variant.example_prompts],
    )


OFFERS = (*map(_generating, VARIANTS.values()), *map(_restyling, VARIANTS.values()))
