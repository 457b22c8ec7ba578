"""The form of a Cosmos Transfer 2.5 request."""

import json
import secrets
from collections.abc import Callable
from typing import Any, get_args

import gradio as gr

from backends.adapters.transfer.request import MODEL, Edge, Estimators, TransferRequest
from backends.adapters.transfer.settings import recipe_of
from backends.errors import BadInput
from backends.jobs.planning import overlaid
from ui.web import markup
from ui.web.controls import Followers, Request, Values, filled, number_box, texts, warn_of_left_out
from ui.web.events import QUIET
from ui.web.tabs.tab import Shared
from ui.web.widgets.verdict import ShortVerdict

MAX_SWEEP = 4
FIRST_WEIGHT = 0.7
USUAL = {"model": MODEL} | {name: TransferRequest.model_fields[name].default for name in ("recipe", "resolution")}
HINTED = ("steps", "guidance", "chunk_frames")
WITHOUT_CONTROL = ("max_frames", "style_frame", "compare_controls")
CONTROLS = {"edge": "Edges", "depth": "Depth", "seg": "Objects", "vis": "Blur (vis)"}
LEVEL_FIELDS = {"edge": "threshold", "vis": "strength"}
SWEEPS = {"Guidance": "guidance", "Seed": "seed"} | {f"Weight of {label}": name for name, label in CONTROLS.items()}
PROMPT_ADVICE = "Name the objects and the light. The model sees only this and the controls, never the video itself."
CONTROL_ADVICE = (
    f"Start weights near {FIRST_WEIGHT}. Blur keeps the source's colours, so it fights a change of lighting."
)
RECIPE_ADVICE = "The distilled recipe takes 4 passes in place of 70: edges only, and best for clips of up to 93 frames."
FILES = {"transformer": "Transformer", "text_encoder": "Text encoder", "vae": "VAE"}
FINISHING = {
    "source_size": "Resize to the source's size",
    "match_brightness": "Match the source's brightness",
    "deflicker": "Deflicker along the optical flow",
    "keep_audio": "Keep the source's audio",
    "export_controls": "Save the controls too",
}


def _choice(name: str, label: str, value: str | None = None) -> gr.Dropdown:
    field = TransferRequest.model_fields[name]
    return gr.Dropdown(list(get_args(field.annotation)), value=value or field.default, label=label, min_width=110)


def _numbers(**labels: tuple[str, object]) -> dict[str, gr.Textbox]:
    with gr.Row():
        return {name: number_box(label, f"transfer-{name}", hint) for name, (label, hint) in labels.items()}


def _upload(label: str, elem_id: str) -> gr.File:
    # A file, not a player: Gradio's would want ffprobe for an upload.
    return gr.File(label=label, height=130, min_width=140, elem_id=elem_id)


class _ControlFields:
    def __init__(self, name: str) -> None:
        with gr.Group(visible=name == "edge") as self.group:
            with gr.Row():
                label = f"Weight of {CONTROLS[name]}"
                fields: dict[str, Any] = {
                    "weight": gr.Slider(0, 1, FIRST_WEIGHT, step=0.05, label=label, scale=2, min_width=240)
                }
                if name in LEVEL_FIELDS:
                    levels = list(get_args(Edge.model_fields["threshold"].annotation))
                    level = LEVEL_FIELDS[name]
                    fields[level] = gr.Dropdown(levels, value="medium", label=level.capitalize(), min_width=140)
                if name == "seg":
                    fields["prompt"] = gr.Textbox(
                        label="Objects to find", placeholder="Those in the prompt", max_lines=1
                    )
            with gr.Accordion(f"{CONTROLS[name]}: a control of your own, or a mask", open=False):
                with gr.Row():
                    fields["video"] = _upload("Control: a video or a still", f"{name}-video")
                    fields["mask"] = _upload("Mask: white applies the control", f"{name}-mask")
                self._folder = gr.Textbox(label="Or the path of a control's folder of frames", max_lines=1)
                fields["mask_prompt"] = gr.Textbox(label="Or mask by objects", placeholder="car. tree.", max_lines=1)
                fields["checkpoint"] = gr.Textbox(label="Controlnet folder", max_lines=1)
        self._fields, self.controls = fields, [self._folder, *fields.values()]

    def request(self, values: Values) -> Request:
        return {"weight": 0} | filled({"video": self._folder}, values) | filled(self._fields, values)

    def restore(self, control: Request, mask: str | None) -> dict[Any, Any]:
        unused = {"weight": FIRST_WEIGHT} | dict.fromkeys(LEVEL_FIELDS.values(), "medium")
        fields = unused | control | {"video": None, "mask": mask}
        return texts(self._fields, fields) | {self._folder: control.get("video") or ""}


class TransferForm:
    tab = "transfer"

    def __init__(self, shared: Shared) -> None:
        self._settings, opening = shared.settings, USUAL | shared.settings.opening_defaults.fields(self.tab, MODEL)
        fields: dict[str, Any] = {"video": _upload("Video", "source")}
        self._path = gr.Textbox(
            label="Or the path of a video or a folder of frames", max_lines=1, elem_id="source-path"
        )
        fields["prompt"] = gr.Textbox(label="Prompt", info=PROMPT_ADVICE, lines=3, elem_id="transfer-prompt")
        choices = [(label, name) for name, label in CONTROLS.items()]
        self._chosen = gr.CheckboxGroup(choices, value=["edge"], label="Controls", info=CONTROL_ADVICE)
        self._each = {name: _ControlFields(name) for name in CONTROLS}
        groups = [control.group for control in self._each.values()]
        self._chosen.change(
            lambda chosen: [gr.update(visible=name in chosen) for name in CONTROLS], self._chosen, groups, **QUIET
        )
        with gr.Row():
            fields["resolution"] = _choice("resolution", "Resolution", opening["resolution"])
            fields["recipe"] = _choice("recipe", "Recipe", opening["recipe"])
        gr.HTML(markup.line(RECIPE_ADVICE, quiet=True), elem_classes="small-print")
        self.verdict = ShortVerdict("transfer-verdict")
        self.generate = gr.Button("Restyle", variant="primary")
        self.refusal = gr.HTML(elem_id="transfer-refusal")

        with gr.Row(elem_classes="entry"):
            self.frame = gr.Number(0, label="Frame to preview", minimum=0, precision=0, min_width=130)
            self.preview = gr.Button("Preview the controls", size="md", min_width=200, scale=2)
        with gr.Accordion("Compare settings", open=False):
            with gr.Row():
                self._swept = gr.Dropdown(list(SWEEPS), label="Vary", min_width=160)
                self._sweep_values = gr.Textbox(
                    label=f"Up to {MAX_SWEEP} values", placeholder="1, 3, 5", elem_id="sweep-values"
                )
            self.sweep = gr.Button("Run the sweep")
        with gr.Accordion("Prepare the source", open=False):
            fields |= _numbers(
                start=("Start, seconds", 0), end=("End, seconds", "its end"), fps=("Frames a second", "its own")
            )
            fields |= _numbers(width=("Width", "automatic"), height=("Height", "automatic"))
            fields["fit"] = gr.Radio(
                [("Automatic", ""), ("Crop", "crop"), ("Pad", "pad")], value="", label="Other proportions"
            )
            fields["normalize_brightness"] = gr.Checkbox(label="Even out the brightness before making controls")
            example = '{"fx": 900, "fy": 900, "cx": 640, "cy": 360, "distortion": [-0.3, 0.1, 0, 0], "fisheye": false}'
            self._camera = gr.Textbox(label="Undo lens distortion with this camera", placeholder=example)
        with gr.Accordion("Style, sampling and chunks", open=False):
            fields["style_image"] = _upload("Style image", "style-image")
            fields["negative_prompt"] = gr.Textbox(label="Negative prompt", placeholder="The recipe's")
            fields |= _numbers(seed=("Seed", "random"), steps=("Steps", "the recipe's"), guidance=("Guidance", 3))
            fields |= _numbers(
                shift=("Shift", "the recipe's"),
                chunk_frames=("Frames in a chunk", 93),
                overlap=("Frames carried over", 1),
            )
            fields["crossfade"] = gr.Checkbox(label="Cross-fade the frames that two chunks share")
        with gr.Accordion("Finish", open=False):
            fields["format"] = _choice("format", "Format")
            defaults = TransferRequest.model_fields
            self._switches = {
                name: gr.Checkbox(defaults[name].default, label=label) for name, label in FINISHING.items()
            }
        with gr.Accordion("Your own Transfer weights", open=False):
            fields["checkpoint"] = gr.Textbox(label="The general folder", max_lines=1, elem_id="transfer-checkpoint")
            self._files = {name: shared.pickers.add(name, label) for name, label in FILES.items()}
            self._estimators = {
                name: gr.Textbox(
                    label=f"Estimator: {name}", placeholder=field.default, max_lines=1, elem_id=f"estimator-{name}"
                )
                for name, field in Estimators.model_fields.items()
            }
        licence = "Built on NVIDIA Cosmos. Its licence requires NVIDIA's guardrail, which also pixelates faces."
        gr.HTML(markup.line(licence, quiet=True), elem_classes="small-print")
        self._fields = fields
        self.sizes = {name: fields[name] for name in ("resolution", "width", "height", "chunk_frames")}
        self._followers = Followers({name: fields[name] for name in ("recipe", "resolution")})
        self.switches = [fields["recipe"], fields["resolution"], self._followers.given]
        self.adjusted = [*self.switches, *(fields[name] for name in HINTED)]
        self.controls = [
            self._followers.given,
            *self._files.values(),
            self._path,
            self._chosen,
            self._camera,
            *fields.values(),
            *self._switches.values(),
            *self._estimators.values(),
        ]
        self.controls += [control for each in self._each.values() for control in each.controls]
        self.sweep_controls = [self._swept, self._sweep_values]

    def _defaults(self, values: Values) -> Request:
        return USUAL | self._settings.defaults(values).fields(self.tab, MODEL)

    def adjust(self, values: Values) -> dict[Any, Any]:
        defaults = self._defaults(values)
        hints = recipe_of(self._followers.value("recipe", values, defaults["recipe"])) | defaults
        updates = {self._fields[name]: gr.update(placeholder=str(hints[name])) for name in HINTED}
        return updates | self._followers.updates(values, defaults)

    def settled(self, values: Values) -> Request:
        """The plain fields, with the preset's for those that are empty."""
        defaults = self._defaults(values)
        chosen = {name: self._followers.value(name, values, defaults[name]) for name in ("recipe", "resolution")}
        return defaults | filled(self._fields, values) | chosen

    def request(self, values: Values) -> Request:
        fields = filled({"video": self._path}, values) | self.settled(values)
        if "video" not in fields:
            raise BadInput("Add a video, or give the path of one.")
        try:
            fields |= {name: json.loads(text) for name, text in filled({"camera": self._camera}, values).items()}
        except (ValueError, RecursionError) as error:
            raise BadInput(f"The camera is not valid JSON: {error}. Write it as in the grey example.") from error
        fields |= {name: bool(values[switch]) for name, switch in self._switches.items()}
        fields["controls"] = {name: self._each[name].request(values) for name in values[self._chosen]}
        weights = {"estimators": filled(self._estimators, values), "files": filled(self._files, values)}
        return dict(overlaid(fields, weights | {"compare_source": True}))

    def restore(self, request: Request, showable: Callable[[str | None], str | None]) -> dict[Any, Any]:
        """Footage comes back as its path, which may be a folder's."""
        fields = request | {"video": None, "style_image": showable(request["style_image"]), "fit": request["fit"] or ""}
        updates = texts(self._fields | self._switches, fields) | texts(self._estimators, request["estimators"])
        updates |= texts(self._files, request["files"]) | self._followers.released
        lost = {name: request[name] != TransferRequest.model_fields[name].default for name in WITHOUT_CONTROL}
        lost["style_image"] = request["style_image"] and not fields["style_image"]
        for name, each in self._each.items():
            control = request["controls"][name] or {}
            mask = showable(control.get("mask"))
            updates |= each.restore(control, mask)
            lost[f"the mask of {name}"] = control.get("mask") and not mask
        warn_of_left_out(lost)
        chosen, camera = [name for name in CONTROLS if request["controls"][name]], request["camera"]
        return updates | {
            self._path: request["video"],
            self._chosen: chosen,
            self._camera: json.dumps(camera) if camera else "",
        }

    def swept(self, values: Values) -> list[Request]:
        """One request for each value, alike in all else, the seed included."""
        request: Request = {"seed": secrets.randbits(32)} | self.request(values) | {"sweep": secrets.token_hex(8)}
        label, texts = values[self._swept], (values[self._sweep_values] or "").replace(",", " ").split()
        if not 2 <= len(texts) <= MAX_SWEEP:
            raise BadInput(f"Give 2 to {MAX_SWEEP} values to compare, with commas between them.")
        setting, controls = SWEEPS[label], request["controls"]
        if setting in CONTROLS and setting not in controls:
            raise BadInput(f"{CONTROLS[setting]} is not among the controls. Tick it, or vary something else.")

        def changed(text: str) -> Request:
            return (
                {"controls": controls | {setting: controls[setting] | {"weight": text}}}
                if setting in CONTROLS
                else {setting: text}
            )

        return [request | changed(text) | {"name": f"{label} {text}"} for text in texts]
