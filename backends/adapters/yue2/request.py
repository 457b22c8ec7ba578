"""A song request. It takes every field of upstream's request and settings files."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from backends.adapters.description import GIVEN, Shown
from backends.adapters.paths import locate
from backends.adapters.request import (
    MAX_LORAS,
    MAX_SEED,
    AnyCase,
    Fields,
    FilePath,
    Number,
    Request,
    Speed,
    Whole,
    base_of,
)
from backends.files import read_json_object
from backends.units import MIB

MODEL = "yue2-3b"
CONTEXT = 24576
MAX_CHARACTERS = 200_000
"""Of the style, the lyrics or a score. The context is full well before that."""
MAX_SEMITONES = 24
Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
Ignored = Annotated[Text | int | float | None, Shown("Ignored", widget="hidden")]

COVER_HELP = "A recording of up to 10 minutes. Its melody is sung anew. A MIDI file goes in Score file."
LYRICS_HELP = (
    "Start each section with a tag on its own line: [Intro], [Verse], [Pre-Chorus], [Chorus], [Bridge] or [Outro]. "
    "Leave a blank line between sections. More lyrics make a longer song."
)
SCORES = {
    "full": "Melody and chords",
    "melody": "Melody: YuE2 chooses the harmony as it sings",
    "off": "No score",
}
SPEEDS = {
    "exact": "Exact: the model as it was published",
    "fast": "Fast: the same notes, in 8 bits",
    "fastest": "Fastest: also 8-bit attention",
}
NO_SCORE = {"cot": ("off",)}


def _read_if_path(value: object, info: ValidationInfo) -> object:
    return read_json_object(locate(value, base_of(info)), MIB) if isinstance(value, str) else value


def _not_draft(value: object) -> object:
    if value == "draft":
        raise ValueError('is "draft", which is for video: it skips parts of a picture. Use "fastest" for a song')
    return value


class Sampling(Fields):
    """How one stage chooses its tokens."""

    temperature: Annotated[Number | None, Shown("Temperature", help="0 always takes the likeliest.")] = Field(
        None, ge=0, le=5
    )
    top_p: Annotated[Number | None, Shown("Top p")] = Field(None, gt=0, le=1)
    top_k: Annotated[Whole | None, Shown("Top k")] = Field(None, ge=1)
    repetition_penalty: Annotated[Number | None, Shown("Repetition penalty")] = Field(None, gt=0)
    penalty_window: Annotated[Whole | None, Shown("Penalty window", unit="tokens")] = Field(None, ge=1, le=100)
    min_tokens: Annotated[Whole | None, Shown("Fewest tokens")] = Field(None, ge=0)
    max_tokens: Annotated[Whole | None, Shown("Most tokens")] = Field(None, ge=1)


class Settings(Fields):
    """Upstream's settings file."""

    ode_steps: Annotated[Whole | None, Shown("Solver steps")] = Field(None, ge=1, le=1000)
    abc: Annotated[Sampling | None, Shown("Sampling of the score")] = None
    semantic: Annotated[Sampling | None, Shown("Sampling of the song")] = None
    ode_method: Annotated[Literal["midpoint"], AnyCase, Shown("Solver", widget="hidden")] = "midpoint"
    context: Annotated[Literal[24576], Shown("Context", widget="hidden")] = 24576
    version: Annotated[Literal["yue2-native-v1"], Shown("Version", widget="hidden")] = "yue2-native-v1"


class Files(Fields):
    """Weights in place of the checkpoint's or the published ones."""

    transformer: Annotated[FilePath | None, Shown("Transformer", help="ComfyUI's one-file YuE2 works too.")] = None
    vae: Annotated[FilePath | None, Shown("VAE folder", help="Empty: YuE2-Vae beside the model.")] = None
    transcriber: Annotated[
        FilePath | None, Shown("Transcriber", help="SheetSage2, as one file.", when={"cover": GIVEN})
    ] = None


class Lora(Fields):
    """An adapter for the token half, the acoustic half or both."""

    path: Annotated[FilePath, Shown("LoRA", widget="lora")]
    strength: Annotated[Number, Shown("Strength")] = Field(default=1.0, ge=-100, le=100)
    strength_2: Annotated[
        Number | None, Shown("Strength on the sound", help="For the acoustic half. Empty: the same.")
    ] = Field(default=None, ge=-100, le=100)


class SongRequest(Request):
    """A song to write, to sing from a score, to cover, or to go on from."""

    size_fields: ClassVar[str] = '"max_minutes"'

    style: Annotated[
        Text | None, Shown("Style", "prompt", "line", help="Language, genre, instruments, voice and tempo.")
    ] = None
    lyrics: Annotated[Text | None, Shown("Lyrics", "prompt", "text", help=LYRICS_HELP)] = None
    cover: Annotated[
        FilePath | None,
        Shown("Song to cover", "source", "sound", help=COVER_HELP),
    ] = None
    abc_path: Annotated[FilePath | None, Shown("Score file", "source", "file", help="MIDI, or ABC notation.")] = None
    midi_track: Annotated[
        Whole | None,
        Shown("MIDI track", "source", help="The one to sing. Empty: the likeliest.", when={"abc_path": GIVEN}),
    ] = Field(None, ge=1)
    abc: Annotated[Text | None, Shown("Score in ABC notation", "source", "score")] = None
    check_score: Annotated[
        bool, Shown("Check the score", "source", help="Off, a faulty score is sung as it is.", when={"abc": GIVEN})
    ] = True
    continue_from: Annotated[
        FilePath | None, Shown("Take to go on from", "source", "folder", help="An earlier song's folder.")
    ] = None
    keep_seconds: Annotated[
        Number | None,
        Shown("Keep", "source", help="Empty: all of it.", unit="seconds", when={"continue_from": GIVEN}),
    ] = Field(None, ge=0, le=3600)
    max_minutes: Annotated[Number | None, Shown("Longest length", "main", unit="minutes")] = Field(None, gt=0, le=60)
    instrumental: Annotated[
        bool, Shown("Instrumental", "main", help="An instrument plays the sung melody.", unless=NO_SCORE)
    ] = False
    transpose: Annotated[Whole, Shown("Transpose", "main", unit="semitones", unless=NO_SCORE)] = Field(
        0, ge=-MAX_SEMITONES, le=MAX_SEMITONES
    )
    seed: Whole | None = Field(831001, ge=0, le=MAX_SEED)
    speed: Annotated[
        Literal["exact", "fast", "fastest"],
        BeforeValidator(_not_draft),
        AnyCase,
        Shown("Speed", "main", choices=SPEEDS),
    ] = "exact"
    cot: Annotated[
        Literal["full", "melody", "off"],
        AnyCase,
        Shown("Score", "sampling", help="YuE2 composes one before it sings.", choices=SCORES),
    ] = "full"
    stage: Annotated[Literal["audio", "plan"], AnyCase, Shown("Stage", widget="hidden")] = "audio"
    """"plan" stops after the score."""
    cfg_scale: Annotated[
        Number | None, Shown("Guidance", "sampling", help="1 is none. Any other value takes more VRAM.")
    ] = Field(None, ge=0, le=20)
    config: Annotated[Settings, BeforeValidator(_read_if_path), Shown("Advanced sampling", "sampling")] = Field(
        default_factory=lambda: Settings.model_validate({})
    )
    abc_sampling: Annotated[Sampling | None, Shown("Sampling of the score", widget="hidden")] = None
    semantic_sampling: Annotated[Sampling | None, Shown("Sampling of the song", widget="hidden")] = None
    kv_cache: Annotated[
        Literal["full", "int8"],
        AnyCase,
        Shown(
            "Key-value cache",
            "sampling",
            choices={"full": "Full: exact", "int8": "8-bit: less VRAM for a long song, and slightly lossy"},
        ),
    ] = "full"
    format: Annotated[
        Literal["flac", "wav", "mp3"], AnyCase, Shown("Format", "output", help="FLAC and WAV are lossless.")
    ] = "flac"
    id: Annotated[
        str,
        Shown(
            "Title",
            "output",
            help="Use up to 180 unaccented letters, digits, dots, hyphens and underscores, from a letter or a digit.",
        ),
    ] = Field("song", pattern=r"^[A-Za-z0-9][A-Za-z0-9_.\-]{0,179}$")
    recipe: Annotated[Literal["official"], AnyCase, Shown("Recipe", widget="hidden")] = "official"
    files: Annotated[Files, Shown("Your own weights", "weights")] = Files()
    loras: Annotated[tuple[Lora, ...], Shown("LoRAs", "weights")] = Field(default=(), max_length=MAX_LORAS)
    tags: Annotated[Text | None, Shown("Tags", widget="hidden")] = None
    """Another name for the style."""
    prompt: Annotated[str | None, Shown("Prompt", widget="hidden")] = None
    """If given, it must be the text that the other fields make."""
    lang: Ignored = None
    eval_index: Ignored = None
    clip_id: Ignored = None

    @model_validator(mode="before")
    @classmethod
    def _melody_for_a_cover(cls, data: Any) -> Any:
        """A cover follows the melody alone, unless `cot` asks for the chords too."""
        if not isinstance(data, dict):
            return data
        named = {str(key).strip().lower(): key for key in data}
        if data.get(named.get("cover")) is None or data.get(named.get("cot")) is not None:
            return data
        return data | {named.get("cot", "cot"): "melody"}

    @property
    def used_speed(self) -> Speed:
        return self.speed if self.stage == "audio" else "exact"
