"""Turns ABC text into each voice's bars as they are written, noting what it cannot read.

It follows the ABC standard but for one rule of YuE2's: an accidental holds for its letter in every octave.
"""

import re
from dataclasses import dataclass, field, replace
from fractions import Fraction

from backends.media.score.harmony import CHORD_TONES, Chord, Key, pitch_class_of, place_of
from backends.media.score.model import COMMON_TIME, MAX_BARS, SECTIONS, Meter

FIELD = re.compile(r"([A-Za-z+]):(?![|:])(.*)")
NOTE = re.compile(r"(\^{1,2}|_{1,2}|=)?([A-Ga-g])([,']{0,6})")
LENGTH = r"(?:[1-9]\d{0,3})?(?:/[1-9]\d{0,2}|/{1,4})?"
TOKEN = re.compile(
    "|".join(
        (
            r'"(?P<text>[^"]{0,200})"',
            r"\[(?P<field>[A-Za-z]:[^\]]{0,200})\]",
            r"(?P<bar>(?:\[\||:*\|[|\]]*:*|::)(?:\s?\[?[1-9](?![\d/]))?|\[[1-9])",
            r"\((?P<tuplet>[2-9](?::[1-9]?){0,2})",
            rf"(?P<sound>(?P<notes>{NOTE.pattern}|[zx]|\[(?:{NOTE.pattern}{LENGTH}-?\s*){{1,16}}\])(?P<length>{LENGTH}))",
            r"(?P<silence>[ZX](?:[1-9]\d{0,3})?)",
            r"(?P<tie>-)",
            r"(?P<swing>>{1,3}|<{1,3})",
            r"(?P<ornament>![^!\s]{0,40}!|\+[^+\s]{0,40}\+|\{[^}]{0,80}\}|[().~HLMOPSTuv])",
            r"(?P<space>[\s\\`y$]+)",
        )
    )
)
SHARPS_OF_MARK = {"^^": 2, "^": 1, "=": 0, "_": -1, "__": -2}
NOTES_IN_TUPLET_TIME = {2: 3, 4: 3, 8: 3}
"""Any other number of notes takes the time of two."""
MAX_FAULTS = 20
MAX_BAR_LENGTH = 256
"""In whole notes."""


@dataclass
class Sound:
    """A note or a rest."""

    pitch: int | None
    """None for a rest."""
    length: Fraction
    chord: Chord | None = None
    is_tied: bool = False


@dataclass
class WrittenBar:
    """A bar as the text has it, whether or not it adds up to its meter."""

    line: int
    meter: Meter | None
    key: Key
    section: str = ""
    sounds: list[Sound] = field(default_factory=list)
    opening: str = ""
    """The bar line before it, as written."""
    closing: str = ""

    @property
    def length(self) -> Fraction:
        return sum((sound.length for sound in self.sounds), Fraction(0))


@dataclass
class Signature:
    """What the M:, L: and K: fields have set."""

    meter: Meter | None = None
    unit: Fraction | None = None
    key: Key = field(default_factory=Key)

    @property
    def note_length(self) -> Fraction:
        """The unit note's length, or the default that ABC gives the meter."""
        is_short = self.meter is not None and self.meter.length < Fraction(3, 4)
        return self.unit or Fraction(1, 16 if is_short else 8)


@dataclass
class Voice:
    """One voice's bars so far."""

    name: str
    signature: Signature
    bars: list[WrittenBar] = field(default_factory=list)
    is_in_bar: bool = False
    bar_line: str = ""
    accidentals: dict[str, int] = field(default_factory=dict)
    last_written: str = ""
    """The last note's letter and octave."""
    chord: Chord | None = None
    stretches: list[Fraction] = field(default_factory=list)
    """Of the next notes' lengths, by a tuplet or a broken rhythm."""

    @property
    def last_sound(self) -> Sound | None:
        return self.bars[-1].sounds[-1] if self.bars else None


class Parser:
    """The state of one text's reading."""

    def __init__(self, text: str) -> None:
        self.header = Signature()
        self.has_key = False
        self.tempo: int | None = None
        self.voices: dict[str, Voice] = {}
        self.faults: list[str] = []
        self.foreign: dict[str, None] = {}
        """The kinds of notation that were met and that YuE2's own scores never hold."""
        self._declared: list[str] = []
        self._voice: Voice | None = None
        self._section = ""
        self._line = 0
        for self._line, line in enumerate(text.split("\n"), 1):
            self._read_line(line.strip())

    def _read_line(self, line: str) -> None:
        if line.startswith("%"):
            label = line[1:].strip().lower()
            self._section = label if label in SECTIONS else self._section
        elif match := FIELD.match(line):
            self._read_field(match[1], match[2].partition("%")[0].strip())
        elif line and self.has_key:
            self._read_music(line.partition("%")[0])

    def _read_field(self, name: str, value: str) -> None:
        if name == "V":
            self._switch_to(next(iter(value.split()), "1")[:40])
        elif name == "Q":
            self._read_tempo(value)
        elif name == "w":
            self.foreign["lyrics under the notes"] = None
        elif name in "MLK":
            is_read = self._set(name, value, self._current().signature if self.has_key else self.header)
            if not is_read:
                self._fault(f'Line {self._line} has "{name}:{value[:20]}", which is not ABC.')
            self.has_key = self.has_key or name == "K"

    def _set(self, name: str, value: str, signature: Signature) -> bool:
        """Returns whether the value could be read."""
        fraction = re.fullmatch(r"([1-9]\d{0,5})\s*/\s*(1|2|4|8|16|32|64|128|256|512|1024)", value)
        if name == "K":
            key = Key.parse(value)
            signature.key = key or signature.key
            if self._voice:
                self._voice.accidentals.clear()
            return key is not None or value.lower() in ("", "none") or value.startswith("clef")
        if name == "L":
            signature.unit = Fraction(int(fraction[1]), int(fraction[2])) if fraction else signature.unit
            return fraction is not None
        named = {"C": COMMON_TIME, "C|": Meter(2, 2), "none": None, "": None}
        meter = Meter(int(fraction[1]), int(fraction[2])) if fraction else named.get(value)
        signature.meter = meter if meter and meter.length <= MAX_BAR_LENGTH else None
        return signature.meter is not None or value in named

    def _read_tempo(self, value: str) -> None:
        match = re.search(r"(?:([1-9])/([1-9]\d?)\s*=\s*)?(?<![\d/])([1-9]\d{1,2})(?![\d/])", value)
        if not match:
            return
        beat = Fraction(int(match[1]), int(match[2])) if match[1] else Fraction(1, 4)
        tempo = max(4, round(4 * beat * int(match[3])))
        if self.tempo not in (None, tempo):
            self.foreign["changes of tempo"] = None
        self.tempo = self.tempo or tempo

    def _switch_to(self, name: str) -> None:
        if not self.has_key:
            self._declared.append(name)
            return
        if name not in self.voices:
            self.voices[name] = Voice(name, replace(self.header))
        self._voice = self.voices[name]

    def _current(self) -> Voice:
        if self._voice is None:
            self._switch_to(next(iter(self._declared), ""))
        assert self._voice is not None
        return self._voice

    def _read_music(self, line: str) -> None:
        at = 0
        while at < len(line) and len(self.faults) < MAX_FAULTS:
            token = TOKEN.match(line, at)
            if token is None:
                unread = line[at:].partition("|")[0]
                self._fault(f"{self._place()} has {unread[:20].strip()!r}, which is not ABC.")
                at += len(unread)
            else:
                self._read_token(token, self._current())
                at = token.end()

    def _read_token(self, token: re.Match[str], voice: Voice) -> None:
        kind = str(token.lastgroup)
        text = token[kind]
        if kind == "sound":
            self._read_sound(token["notes"], _length(token["length"]), voice)
        elif kind == "bar":
            self._close_bar(text, voice)
        elif kind == "silence":
            self._rest_for(int(text[1:] or 1), voice)
        elif kind == "text":
            voice.chord = Chord.parse(text) or voice.chord
            if voice.chord and voice.chord.kind not in CHORD_TONES:
                self.foreign[f"chords such as {voice.chord.name[:20]}"] = None
        elif kind == "field":
            self._read_field(text[0], text[2:].strip())
        elif kind == "tie" and (sound := voice.last_sound):
            sound.is_tied = sound.pitch is not None
        elif kind == "tuplet":
            self.foreign["tuplets"] = None
            voice.stretches = _tuplet(text)
        elif kind == "swing" and (sound := voice.last_sound):
            self.foreign["broken rhythms"] = None
            shorter = Fraction(1, 2 ** len(text))
            sound.length *= 2 - shorter if text[0] == ">" else shorter
            voice.stretches = [shorter if text[0] == ">" else 2 - shorter]
        elif kind == "ornament":
            self.foreign["slurs or ornaments"] = None

    def _read_sound(self, notes: str, length: Fraction, voice: Voice) -> None:
        if notes.startswith("["):
            self.foreign["several notes at once"] = None
            first = re.match(rf"\[{NOTE.pattern}({LENGTH})", notes)
            length *= _length(first[4] if first else "")
        pitches = [self._pitch(mark, letter, octaves, voice) for mark, letter, octaves in NOTE.findall(notes)]
        pitch = max(pitches, default=None)
        before = voice.last_sound
        if before and before.is_tied and before.pitch != pitch:
            self._fault(f"{self._place()} has a tie that does not lead to the same note.")
            before.is_tied = False
        if pitch is not None and not 0 <= pitch <= 127:
            self._fault(f"{self._place()} has the note {notes[:20]}, which is out of range.")
            pitch = None
        length *= voice.signature.note_length * (voice.stretches.pop() if voice.stretches else 1)
        self._add(Sound(pitch, min(length, Fraction(MAX_BAR_LENGTH)), is_tied="-" in notes), voice)

    def _pitch(self, mark: str, letter: str, octaves: str, voice: Voice) -> int:
        before = voice.last_sound
        is_repeated = voice.last_written == letter + octaves
        voice.last_written = letter + octaves
        if before and before.is_tied and before.pitch is not None and is_repeated and not mark:
            return before.pitch  # A tie carries an accidental over the bar line.
        name = letter.upper()
        if mark:
            voice.accidentals[name] = SHARPS_OF_MARK[mark]
        sharps = voice.accidentals.get(name, voice.signature.key.sharps_on(name))
        octave = (6 if letter.islower() else 5) + octaves.count("'") - octaves.count(",")
        return 12 * octave + pitch_class_of(place_of(name)) + sharps

    def _rest_for(self, bars: int, voice: Voice) -> None:
        for number in range(min(bars, MAX_BARS)):
            if len(self.faults) >= MAX_FAULTS:
                return
            if number:
                self._close_bar("|", voice)
            self._add(Sound(None, (voice.signature.meter or COMMON_TIME).length), voice)

    def _add(self, sound: Sound, voice: Voice) -> None:
        if not voice.is_in_bar:
            if sum(len(each.bars) for each in self.voices.values()) >= 2 * MAX_BARS:
                self._fault(f"The score is over the limit of {MAX_BARS:,} bars in two voices.")
                return
            signature = voice.signature
            voice.bars.append(WrittenBar(self._line, signature.meter, signature.key, self._section))
            voice.bars[-1].opening = voice.bar_line
            voice.is_in_bar = True
            self._section = ""
        sound.chord = voice.chord
        voice.chord = None
        voice.bars[-1].sounds.append(sound)

    def _close_bar(self, bar_line: str, voice: Voice) -> None:
        if ":" in bar_line:
            self.foreign["repeat signs"] = None
        if voice.is_in_bar:
            voice.bars[-1].closing = bar_line
            voice.bar_line = ""
        voice.bar_line += bar_line
        voice.is_in_bar = False
        voice.accidentals.clear()

    def _place(self) -> str:
        voice = self._current()
        number = len(voice.bars) if voice.is_in_bar else len(voice.bars) + 1
        return bar_name(number, voice.name, self._line)

    def _fault(self, text: str) -> None:
        if len(self.faults) < MAX_FAULTS:
            self.faults.append(text)


def bar_name(number: int, voice: str, line: int) -> str:
    """How a message points at a bar."""
    return f"Bar {number} of {voice} (line {line})" if voice else f"Bar {number} (line {line})"


def _length(text: str) -> Fraction:
    count, slash, parts = text.partition("/")
    if not slash:
        return Fraction(int(count or 1))
    return Fraction(int(count or 1), int(parts) if parts.isdigit() else 2 ** text.count("/"))


def _tuplet(text: str) -> list[Fraction]:
    """From "3" or "3:2:4": so many notes in the time of so many, for so many notes."""
    notes, time, count = [*text.split(":"), "", ""][:3]
    stretch = Fraction(int(time or NOTES_IN_TUPLET_TIME.get(int(notes), 2)), int(notes))
    return [stretch for _ in range(int(count or notes))]
