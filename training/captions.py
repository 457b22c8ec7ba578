"""The ways to say a scene, and a tokenizer with one token for each word."""

import random

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor

from training.scenes import COLOURS, DIRECTIONS, SHAPES, Scene

PAD = "<pad>"
END = "</s>"
UNKNOWN = "<unk>"
VERBS = ("moving", "moves", "sliding", "slides", "going", "goes")
FILLERS = ("a", "the", "to", "on", "grey", "background", ".", ",")
WORDS = (PAD, END, UNKNOWN, *COLOURS, *SHAPES, *DIRECTIONS, *VERBS, *FILLERS)
"""Shoehorn takes the second for the end of a text, as in UMT5."""
ROW_TOKENS = 16
"""A caption, its end and at least one token of padding."""
PHRASINGS = 200
EMPTY_SHARE = 0.1
PLAIN_SHARE = 0.4


def word_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, WORDS.index(END))])
    return tokenizer


def caption(scene: Scene, chance: random.Random) -> str:
    """Empty ones teach the negative branch of guidance. Loose ones leave things out and add unknown words."""
    kind = chance.random()
    if kind < EMPTY_SHARE + PLAIN_SHARE:
        return "" if kind < EMPTY_SHARE else scene.prompt
    motion = f"{chance.choice(VERBS)} {chance.choice(('', '', 'to the'))} {scene.direction}"
    parts = [part for part in (scene.colour, scene.shape, motion) if chance.random() < 0.88]
    if chance.random() < 0.15:
        chance.shuffle(parts)
    ending = chance.choice(("", "", ".", ",", "on a grey background"))
    words = " ".join([chance.choice(("a", "a", "the", "")), *parts, ending]).split()
    for _ in range(chance.choice((0, 0, 1, 2, 3))):
        words.insert(chance.randint(0, len(words)), "something")
    return " ".join(words)


def caption_table(scenes: list[Scene], seed: int) -> Tensor:
    """Token ids as [scenes, phrasings, tokens], padded with zeros."""
    chance = random.Random(seed)
    tokenizer = word_tokenizer()
    tokenizer.enable_truncation(ROW_TOKENS - 1)
    tokenizer.enable_padding(length=ROW_TOKENS)
    rows = [[tokenizer.encode(caption(scene, chance)).ids for _ in range(PHRASINGS)] for scene in scenes]
    return torch.tensor(rows)
