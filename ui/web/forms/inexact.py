"""What is lossy in a job, for someone who has never heard of Q4_K. The result's JSON keeps the exact terms."""

import re
from collections.abc import Sequence

WEIGHTS = re.compile(r"(.+) weights in \D*([2-68]).*")
"""The part, and the bits of its main encoding, such as the 4 of Q4_K or NF4."""
PARTS = {"text_encoder": "the text encoder", "text tower": "the text encoder", "vae": "the VAE"}
SHARES = {"2": "a sixth", "3": "a fifth", "4": "a quarter", "5": "a third", "6": "two fifths", "8": "half"}
"""Of the size in 16 bits, by bits."""
REPHRASED = (
    (r"(?:matrix products|attention in 8 bits).*", "some of the arithmetic is rounded, for speed"),
    (r"block-sparse attention.*", "each part of the picture heeds only the parts that matter most to it, for speed"),
    (r"passes: (\d+) of (\d+) skipped.*", r"\1 of the model's \2 runs are skipped, for speed"),
    (r"key-value cache in int8", "the model's memory of the song so far is compressed to half its size"),
)


def inexact_note(lossy: Sequence[str]) -> str:
    """One sentence for a plan's or a result's `lossy`."""
    return f"Not exact: {'; '.join(dict.fromkeys(map(_plainly, lossy)))}."


def _plainly(entry: str) -> str:
    if found := WEIGHTS.fullmatch(entry):
        return f"{PARTS.get(found[1], 'the model')} is compressed to about {SHARES[found[2]]} of its size"
    for pattern, words in REPHRASED:
        if found := re.fullmatch(pattern, entry):
            return found.expand(words)
    return entry
