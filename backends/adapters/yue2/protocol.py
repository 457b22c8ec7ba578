"""YuE2's special tokens, and the sequences that its stages start from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

TEXT_TOKENS = 151643
DOCUMENT_END = 151643
SCORE_START = 151847
SCORE_END = 151848
MUSIC_START = 151851
MUSIC_END = 151852
FIRST_CODE = 151853
CODES = 32768
FRAMES_PER_SECOND = 25
INSTRUCTIONS = {
    "full": "Generate a chord-annotated ABC transcription, then generate music with codec tokens from the given "
    "conditions.",
    "melody": "Generate a melody-only ABC transcription without chord symbols, then generate music with codec tokens "
    "from the given conditions.",
    "off": "Generate music with codec tokens from the given conditions.",
}


@dataclass(frozen=True)
class Vocabulary:
    """The ids that a stage can choose from. Only their rows of the two token tables are loaded."""

    ids: range
    end: int
    forbidden: range


VOCABULARIES = {
    "abc": Vocabulary(range(SCORE_END + 1), SCORE_END, range(TEXT_TOKENS, SCORE_END)),
    "semantic": Vocabulary(range(MUSIC_END, FIRST_CODE + CODES), MUSIC_END, range(0)),
}


def prompt_text(cot: str, style: str, lyrics: str) -> str:
    """Upstream's template."""
    return f"{INSTRUCTIONS[cot]}\n[Tags]\n{style}\n[Lyrics]\n{lyrics}\n"


@dataclass(frozen=True)
class Prompts:
    """The token sequences that one style and one set of lyrics give."""

    score: list[int]
    """What the score is written after."""
    negative_opening: list[int]
    has_score: bool

    @classmethod
    def of(cls, cot: str, style: str, lyrics: str, encode: Callable[[str], list[int]]) -> "Prompts":
        """Encodes both openings."""
        opening = [DOCUMENT_END, *encode(prompt_text(cot, style, lyrics)), SCORE_START]
        return cls(opening, [DOCUMENT_END, *encode(INSTRUCTIONS[cot])], cot != "off")

    def positive(self, score: Sequence[int]) -> list[int]:
        """What the song is written after."""
        return [*self.score, *score, SCORE_END, MUSIC_START]

    def negative(self, score: Sequence[int]) -> list[int]:
        """The same for guidance's other branch, which has no style or lyrics."""
        return [*self.negative_opening, *([SCORE_START, *score, SCORE_END] if self.has_score else []), MUSIC_START]


def chunk_frames(prefix_tokens: int, context: int) -> int:
    """The most frames that the solver takes at once. Each is in its context twice: as a token and as a latent."""
    return (context - prefix_tokens - 3) // 2
