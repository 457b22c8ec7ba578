"""Keys and chord symbols. A note's name is its place on the line of fifths: F is -1, C is 0, G is 1, F# is 6."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

LETTERS = "FCGDAEB"
NOTE_NAME = r"[A-G](?:#{1,2}|b{1,2})?"
FIFTHS_OF_MODE = {
    "maj": 0,
    "ion": 0,
    "lyd": 1,
    "mix": -1,
    "dor": -2,
    "m": -3,
    "min": -3,
    "aeo": -3,
    "phr": -4,
    "loc": -5,
}
CHORD_TONES = {
    "": (0, 4, 7), "m": (0, 3, 7), "dim": (0, 3, 6), "aug": (0, 4, 8), "sus2": (0, 2, 7), "sus4": (0, 5, 7),
    "7": (0, 4, 7, 10), "maj7": (0, 4, 7, 11), "m7": (0, 3, 7, 10), "dim7": (0, 3, 6, 9), "m7b5": (0, 3, 6, 10),
    "6": (0, 4, 7, 9), "m6": (0, 3, 7, 9), "7sus4": (0, 5, 7, 10), "m(maj7)": (0, 3, 7, 11),
}  # fmt: skip
"""Semitones above the root, for each kind of chord in YuE2's scores."""


def place_of(name: str) -> int:
    """From a name such as "Bb"."""
    return LETTERS.index(name[0]) - 1 + 7 * (name.count("#") - name.count("b"))


def spelling_of(place: int) -> tuple[str, int]:
    """The letter, and how many semitones it is raised."""
    sharps, letter = divmod(place + 1, 7)
    return LETTERS[letter], sharps


def name_of(place: int) -> str:
    """The inverse of `place_of`."""
    letter, sharps = spelling_of(place)
    return letter.ljust(1 + abs(sharps), "#" if sharps > 0 else "b")


def pitch_class_of(place: int) -> int:
    """Semitones above C."""
    return 7 * place % 12


def place_from(pitch: int, lowest: int) -> int:
    """The pitch's one place among the twelve that start at `lowest`."""
    return lowest + (7 * pitch - lowest) % 12


@dataclass(frozen=True)
class Key:
    """A major or minor key."""

    fifths: int = 0
    """Sharps in the signature, or flats if negative."""
    is_minor: bool = False

    @classmethod
    def parse(cls, text: str) -> "Key | None":
        """From "G", "F#m" or "D dorian". Another mode is the major key of the same signature."""
        match = re.match(r"\s*([A-G][#b]?)\s*([A-Za-z]*+(?!=))?", text)
        if not match:
            return None
        mode = FIFTHS_OF_MODE.get((match[2] or "maj")[:3].lower())
        if mode is None and match[2] in ("treble", "bass", "alto", "tenor"):
            mode = 0
        if mode is None or abs(place_of(match[1]) + mode) > 7:
            return None
        return cls(place_of(match[1]) + mode, is_minor=mode == FIFTHS_OF_MODE["m"])

    @classmethod
    def on(cls, tonic: int, is_minor: bool) -> "Key":
        """The key on that pitch, spelled with the fewest sharps or flats."""
        return cls(place_from(tonic + 3 if is_minor else tonic, -5), is_minor)

    @classmethod
    def fitting(cls, weights: Mapping[int, float]) -> "Key":
        """The major key that needs the fewest accidentals for pitches of these weights."""

        def weight_within(fifths: int) -> float:
            return sum(weight for pitch, weight in weights.items() if place_from(pitch, fifths - 1) < fifths + 6)

        return cls(max(sorted(range(-5, 7), key=abs), key=weight_within))

    @property
    def name(self) -> str:
        """As ABC writes it, such as "F#m"."""
        return f"{name_of(self.fifths + 3)}m" if self.is_minor else name_of(self.fifths)

    def sharps_on(self, letter: str) -> int:
        """What the signature does to a letter: 1, 0 or -1."""
        return (self.fifths + 6 - LETTERS.index(letter)) // 7

    def spell(self, pitch: int) -> tuple[str, int]:
        """As `spelling_of`. Notes outside the key lean to sharps, as in YuE2's own scores."""
        return spelling_of(place_from(pitch, self.fifths - 2))

    def transposed(self, semitones: int) -> "Key":
        """Spelled with at most five flats or six sharps. Whole octaves keep its spelling."""
        if semitones % 12 == 0:
            return self
        return Key(place_from(pitch_class_of(self.fifths) + semitones, -5), self.is_minor)


@dataclass(frozen=True)
class Chord:
    """A chord symbol."""

    root: int
    """Its place on the line of fifths, as the bass's."""
    kind: str
    bass: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Chord | None":
        """From "F#m7/C#". None for other quoted text, such as "Chorus"."""
        match = re.fullmatch(rf"({NOTE_NAME})((?:maj|min|dim|aug|sus|add|alt|[mM\d#b+()-])*)(?:/({NOTE_NAME}))?", text)
        return cls(place_of(match[1]), match[2], place_of(match[3]) if match[3] else None) if match else None

    @property
    def name(self) -> str:
        """As ABC writes it, such as "Am7/G"."""
        bass = "" if self.bass is None else f"/{name_of(self.bass)}"
        return f"{name_of(self.root)}{self.kind}{bass}"

    def pitches(self) -> list[int]:
        """A plain voicing under middle C, as MIDI numbers."""
        is_minor = self.kind.startswith("m") and not self.kind.startswith("maj")
        tones = CHORD_TONES.get(self.kind, CHORD_TONES["m" if is_minor else ""])
        bass = self.root if self.bass is None else self.bass
        return [36 + pitch_class_of(bass), *(48 + pitch_class_of(self.root) + tone for tone in tones)]

    def moved(self, fifths: int) -> "Chord":
        """Along the line of fifths, but never to a root with a double sharp or flat."""
        root = self.root + fifths
        if abs(spelling_of(root)[1]) > 1:
            root = place_from(pitch_class_of(root), -5)
        return Chord(root, self.kind, None if self.bass is None else self.bass + root - self.root)
