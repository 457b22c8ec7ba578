"""Chooses each token on the device, from state that also lives there, so that a recorded step can include it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

FIXED_POINT = 2.0**40
"""Probabilities are summed as integers, because a GPU's running sum of floats differs from run to run."""
DRAW_BITS = 24
LARGEST_SCORE = 1e30


@dataclass(frozen=True)
class Rules:
    """Tokens are numbered by their row of the logits."""

    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    penalty_window: int
    min_tokens: int
    max_tokens: int
    end: int
    forbidden: range = range(0)
    guidance: float = 1.0
    always_kept: int = 1
    """How many of the best survive `top_p`."""


class Sampler:
    """One stage's choices so far, and its random draws."""

    def __init__(self, rules: Rules, choices: int, seed: int, device: torch.device) -> None:
        self.rules = rules
        self._choices = choices
        self.count = torch.zeros(1, dtype=torch.long, device=device)
        # It opens with a window of a token that does not exist.
        self.history = torch.full((rules.penalty_window + rules.max_tokens,), choices, device=device)
        self.checksum = torch.zeros((), device=device)
        """Not finite once any logit has not been."""
        self._window = torch.arange(rules.penalty_window, device=device)
        self._ones = torch.ones(rules.penalty_window, device=device)
        # Drawn on the CPU, one at a time, so neither the card nor the limit changes them.
        generator = torch.Generator("cpu").manual_seed(seed)
        self._draws = torch.randint(1 << DRAW_BITS, (rules.max_tokens,), generator=generator).to(device)

    def tokens(self, start: int, stop: int) -> list[int]:
        """Waits for the device."""
        return self.history[self.rules.penalty_window :][start:stop].tolist()

    def recall(self, tokens: Sequence[int]) -> None:
        """Goes on as if it had chosen these. Their count is all of its random state."""
        self.history[self.rules.penalty_window :][: len(tokens)] = self.history.new_tensor(tokens)
        self.count += len(tokens)

    def choose(self, logits: Tensor) -> Tensor:
        """From float32 [branches, choices] to one token, which joins the history."""
        self.checksum += logits.sum()
        scores = self.scores(logits)
        if self.rules.temperature == 0:
            token = scores.argmax(dim=0, keepdim=True)
        else:
            order, running = self.candidates(scores)
            drawn = self._draws.index_select(0, self.count) * (running[-1] >> DRAW_BITS)
            token = order.index_select(0, torch.searchsorted(running, drawn, right=True).clamp_max_(len(order) - 1))
        self.history[self.rules.penalty_window :].index_copy_(0, self.count, token)
        self.count += 1
        return token

    def scores(self, logits: Tensor) -> Tensor:
        """[branches, choices] to [choices], after guidance, the penalty, the temperature and the masks."""
        rules = self.rules
        scores = logits[0] if len(logits) == 1 else torch.lerp(logits[1], logits[0], rules.guidance)
        recent = self.history.index_select(0, self._window + self.count)
        counts = scores.new_zeros(self._choices + 1).index_add_(0, recent, self._ones)[:-1]
        # The penalty compounds: it multiplies a negative score, and divides any other, once for each use.
        factors = counts.mul_(scores.sign()).mul_(-math.log(rules.repetition_penalty)).exp_()
        scores = factors.mul_(scores).div_(rules.temperature or 1).clamp_(-LARGEST_SCORE, LARGEST_SCORE)
        if rules.forbidden:
            scores[rules.forbidden.start : rules.forbidden.stop].fill_(-math.inf)
        scores[rules.end : rules.end + 1].masked_fill_(self.count < rules.min_tokens, -math.inf)
        return scores

    def candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens from best to worst, and the running sum of the weights that `top_k` and `top_p` leave them."""
        rules = self.rules
        ranked, order = scores.sort(descending=True, stable=True)  # All of them, since ties at `top_k` stay.
        weights = (ranked - ranked[0]).exp_().mul_(FIXED_POINT).long()
        weights.masked_fill_(ranked < ranked[min(rules.top_k, len(ranked)) - 1], 0)
        running = weights.cumsum(0)
        if rules.top_p < 1:
            kept = rules.always_kept
            weights[kept:].masked_fill_(running[kept - 1 : -1] > rules.top_p * running[-1], 0)
            running = weights.cumsum(0)
        return order, running
