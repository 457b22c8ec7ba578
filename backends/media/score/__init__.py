"""Lead sheets of two melodies with chord symbols: read, checked, edited and written, as ABC and as MIDI."""

from backends.media.score.abc_reader import Reading, read_abc
from backends.media.score.abc_writer import write_abc
from backends.media.score.edits import instrumental, transposed, without_chords
from backends.media.score.midi_reader import Track, midi_tracks, read_midi
from backends.media.score.midi_writer import midi_bytes
from backends.media.score.model import Score

__all__ = [
    "Reading",
    "Score",
    "Track",
    "instrumental",
    "midi_bytes",
    "midi_tracks",
    "read_abc",
    "read_midi",
    "transposed",
    "without_chords",
    "write_abc",
]
