"""The form of a song request."""

import secrets
from pathlib import Path
from typing import Any, get_args

import gradio as gr

import presets
from backends.adapters import parse_request
from backends.adapters.request import MAX_SEED, given
from backends.adapters.yue2.components import LICENCE
from backends.adapters.yue2.protocol import FRAMES_PER_SECOND
from backends.adapters.yue2.request import MODEL, Sampling, SongRequest
from backends.adapters.yue2.settings import default_sampling, default_steps, fill_in
from backends.errors import BadInput
from backends.jobs.planning import overlaid
from ui.web import markup
from ui.web.controls import Followers, Request, Values, filled, number_box, texts
from ui.web.events import QUIET
from ui.web.tabs.tab import Shared
from ui.web.widgets.verdict import ShortVerdict

MAX_TAKES, USUAL_MINUTES = 8, 6
SCORES = [("Melody and chords", "full"), ("Melody", "melody"), ("No score", "off")]
STAGES = {"abc": "Sampling of the score", "semantic": "Sampling of the song"}
LYRICS_HELP = (
    "Start each section with a tag on its own line: [Intro], [Verse], [Pre-Chorus], [Chorus], [Bridge] or [Outro]. "
    "Leave a blank line between sections. More lyrics make a longer song."
)


def _choice(name: str, **described: Any) -> gr.Dropdown:
    field = SongRequest.model_fields[name]
    choices = list(get_args(field.annotation))
    return gr.Dropdown(choices, value=field.default, label=field.title, min_width=120, **described)


class SongForm:
    tab = "music"

    def __init__(self, shared: Shared) -> None:
        self._settings = shared.settings
        minutes = shared.settings.opening_defaults.fields(self.tab, MODEL).get("max_minutes", USUAL_MINUTES)
        fields: dict[str, Any] = {}
        fields["style"] = gr.Textbox(
            label="Style", info="Language, genre, instruments, voice and tempo.", elem_id="style"
        )
        fields["lyrics"] = gr.Textbox(label="Lyrics", info=LYRICS_HELP, lines=8, max_lines=24, elem_id="lyrics")
        with gr.Row():
            for name, example in presets.song_examples().items():
                texts = example["style"], example["lyrics"]
                button = gr.Button(f"Try {name}", size="sm", min_width=100)
                button.click(lambda texts=texts: texts, outputs=[fields["style"], fields["lyrics"]], **QUIET)
        with gr.Row():
            fields["max_minutes"] = gr.Slider(
                0, 16, minutes, step=0.25, label="Most minutes", min_width=220, elem_id="minutes"
            )
            self._takes = gr.Slider(1, MAX_TAKES, 1, step=1, label="Takes", min_width=180, elem_id="takes")
        self.verdict = ShortVerdict("song-verdict")
        with gr.Row():
            self.generate = gr.Button("Make a song", variant="primary", scale=2)
            self.score_first = gr.Button("Score first", min_width=120)
        self.refusal = gr.HTML(elem_id="song-refusal")
        gr.HTML(markup.line(LICENCE, quiet=True), elem_id="song-licence", elem_classes="small-print")

        with gr.Accordion("Score, sound and memory", open=False):
            hint = "The model composes one before it sings."
            fields["cot"] = gr.Radio(SCORES, value="full", label="Score", info=hint)
            with gr.Row():
                self._seed = number_box("Seed", "song-seed", "random")
                fields["cfg_scale"] = number_box("Guidance", "cfg_scale", "1 (1.01 with no score)")
                self._steps = number_box("Solver steps", "ode_steps", default_steps())
            with gr.Row():
                fields["format"] = _choice("format", info="FLAC and WAV are lossless.")
                fields["kv_cache"] = _choice("kv_cache", info="int8 halves it, and is lossy.")
        self._sampling = {stage: self._sampling_boxes(stage) for stage in STAGES}
        with gr.Accordion("Your own YuE2 weights", open=False):
            fields["checkpoint"] = gr.Textbox(label="Model folder", max_lines=1, elem_id="song-checkpoint")
            self._files = {"vae": gr.Textbox(label="VAE folder", max_lines=1, placeholder="YuE2-Vae beside the model")}
        self._fields, self.sizes = fields, {"max_minutes": fields["max_minutes"]}
        self._followers = Followers(self.sizes)
        self.switches = self.adjusted = [fields["max_minutes"], self._followers.given]
        self.controls = [
            self._followers.given,
            self._takes,
            self._seed,
            self._steps,
            *fields.values(),
            *self._files.values(),
        ]
        self.controls += [box for boxes in self._sampling.values() for box in boxes.values()]

    @staticmethod
    def _sampling_boxes(stage: str) -> dict[str, Any]:
        defaults = default_sampling(stage)
        if stage == "semantic":
            del defaults["max_tokens"]  # The longest length sets it.
        with gr.Accordion(STAGES[stage], open=False), gr.Row():
            titles = {name: field.title for name, field in Sampling.model_fields.items()}
            return {name: number_box(titles[name], f"{stage}-{name}", value) for name, value in defaults.items()}

    def _defaults(self, values: Values) -> Request:
        return {"model": MODEL, "max_minutes": USUAL_MINUTES} | self._settings.defaults(values).fields(self.tab, MODEL)

    def adjust(self, values: Values) -> dict[Any, Any]:
        return self._followers.updates(values, self._defaults(values))

    def settled(self, values: Values) -> Request:
        """What a preset would keep of the form."""
        defaults = self._defaults(values)
        return defaults | {"max_minutes": self._followers.value("max_minutes", values, defaults["max_minutes"])}

    def request(self, values: Values) -> Request:
        config: Request = {stage: filled(boxes, values) for stage, boxes in self._sampling.items()}
        config |= filled({"ode_steps": self._steps}, values)
        fields = {"model": MODEL, "style": "", "lyrics": "", "config": config, "files": filled(self._files, values)}
        typed = {name: control for name, control in self._fields.items() if name not in self.sizes}
        return dict(overlaid(self.settled(values), fields | filled(typed | {"seed": self._seed}, values)))

    def restore(self, request: Request) -> dict[Any, Any]:
        filled_in = fill_in(SongRequest.checked(request | {"abc_path": None}))
        request = filled_in.model_dump(mode="json")
        minutes = given(given(filled_in.config.semantic).max_tokens) / (60 * FRAMES_PER_SECOND)
        updates = texts(self._fields | {"seed": self._seed}, request | {"max_minutes": minutes})
        updates |= texts(self._files, request["files"])
        for stage, boxes in self._sampling.items():
            updates |= texts(boxes, request["config"][stage])
        return updates | self._followers.released | {self._steps: str(request["config"]["ode_steps"]), self._takes: 1}

    def takes(self, values: Values, **fields: Any) -> list[Request]:
        """One request for each take, with seeds that count up."""
        request: Request = {"seed": secrets.randbits(32)} | self.request(values) | fields
        if not request["style"] and not request["lyrics"]:
            raise BadInput("Describe the style and write some lyrics, or try an example.")
        seed, count = (
            given(parse_request({"lyrics": "", "seed": request["seed"]}, Path()).seed),
            int(values[self._takes] or 1),
        )
        return [request | {"seed": (seed + take) % (MAX_SEED + 1)} for take in range(min(count, MAX_TAKES))]
