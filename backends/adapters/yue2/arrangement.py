"""What a request changes in a score before it is sung: its key, its voice and its chords."""

import re
from dataclasses import dataclass

from backends.media.score import instrumental, read_abc, transposed, without_chords, write_abc

PLANNING_LYRICS = "[Intro]\n\n[Verse]\n\n[Chorus]\n\n[Outro]\n"
"""What upstream has an instrumental's score written for, when there are no lyrics to give it a form."""
WITHOUT_VOICE = ("no vocals", "no singing", "no choir", "no spoken words")


@dataclass(frozen=True)
class Arrangement:
    """False if it changes nothing."""

    semitones: int = 0
    is_instrumental: bool = False
    drops_chords: bool = False

    def __bool__(self) -> bool:
        return bool(self.semitones or self.is_instrumental or self.drops_chords)

    def of(self, text: str) -> str | None:
        """The changed score, or None if the text holds none."""
        score = read_abc(text).score
        if score is None:
            return None
        if self.drops_chords:
            score = without_chords(score)
        if self.is_instrumental:
            score = instrumental(score)
        if self.semitones:
            score = transposed(score, self.semitones)
        return write_abc(score)


def instrumental_style(style: str) -> str:
    """In the words that upstream's instrumental recipe adds."""
    style = style.strip().rstrip(".,")
    opening = [] if re.match(r"instrumental\b", style, re.IGNORECASE) else ["Instrumental"]
    wishes = [wish for wish in WITHOUT_VOICE if wish not in style.lower()]
    return ", ".join(filter(None, [*opening, style, *wishes])) + "."


def section_tags(score: str) -> str:
    """An instrumental's lyrics: the names of the score's sections, with no words under them."""
    return "\n".join(f"[{name.title()}]\n" for name in re.findall(r"^% (.+)$", score, re.MULTILINE))
