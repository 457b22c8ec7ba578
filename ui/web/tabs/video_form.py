"""The form of an image or video request. Labels, choices and what applies come from the adapters."""

import json
from collections.abc import Callable
from typing import Any, get_args

import gradio as gr

from backends.adapters import MODELS, adapter_for
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.request import given
from backends.adapters.wan.request import Files, WanRequest
from backends.adapters.wan.variants import STARTER
from backends.jobs.form_defaults import FormDefaults
from backends.jobs.planning import overlaid
from ui.web import markup
from ui.web.controls import Followers, Request, Values, filled, number_box, texts, warn_of_left_out
from ui.web.events import QUIET
from ui.web.tabs.tab import Shared
from ui.web.widgets.guardrail_choice import OFF, GuardrailChoice
from ui.web.widgets.verdict import ShortVerdict

VIDEO_MODELS = {name: label for name, label in MODELS.items() if adapter_for(name).defaults}
LORA_ROWS = 4
NUMBERS = ("width", "height", "frames", "fps", "steps", "guidance", "guidance_2", "shift", "seed")
VIDEO, IMAGE = "Video", "Image"
BY_NAME = "by its name"
EXAMPLE = "A red fox runs through deep snow at dawn"
PICKER_HELP = "Pick files from the folders of the Models tab, or type a path."
STARTER_HELP = (
    "The starter is a tiny model that comes with Shoehorn and draws only moving shapes. For real pictures, pick a Wan "
    "or Cosmos model: its first job downloads it. The Models tab can also use the weights that you have."
)
FIELDS = CosmosRequest.model_fields | WanRequest.model_fields
ALWAYS = ("prompt", "negative_prompt", "model", "recipe", "seed", "checkpoint", "format")


def _described(name: str) -> dict[str, Any]:
    field = FIELDS[name]
    return {"label": field.title, "info": field.description, "elem_id": name}


def _choice(name: str, value: str | None = None) -> gr.Dropdown:
    field = FIELDS[name]
    # The server checks the value against the request's type; Gradio's own check would race a change of choices.
    return gr.Dropdown(
        list(get_args(field.annotation)),
        value=value or field.default,
        allow_custom_value=name == "recipe",
        min_width=140,
        **_described(name),
    )


def _number(name: str) -> gr.Textbox:
    return number_box(FIELDS[name].title, name, "random" if name == "seed" else None)


def _starter_help(prompt: gr.Textbox, is_shown: bool) -> gr.Column:
    with gr.Column(visible=is_shown, elem_id="starter") as column:
        gr.HTML(markup.card(markup.line(STARTER_HELP)))
        with gr.Row():
            for example in STARTER.example_prompts:
                button = gr.Button(example, size="sm", min_width=200)
                button.click(None, outputs=prompt, js=f"() => {json.dumps(example)}", **QUIET)
    return column


class VideoForm:
    tab = "video"

    def __init__(self, shared: Shared, beside: gr.Column) -> None:
        self._settings, opening = shared.settings, shared.settings.opening_defaults
        model = opening.model(self.tab) or next(iter(VIDEO_MODELS))
        fields: dict[str, Any] = {}
        fields["prompt"] = gr.Textbox(lines=3, placeholder=EXAMPLE, **_described("prompt"))
        with beside:  # Here it would push the button off a laptop's screen.
            self._starter = _starter_help(fields["prompt"], model == STARTER.name)
        with gr.Row():
            models = [(label, name) for name, label in VIDEO_MODELS.items()]
            fields["model"] = gr.Dropdown(models, value=model, scale=2, min_width=250, **_described("model"))
            fields["recipe"] = _choice("recipe", _usual_recipe(model, opening))
        self._kind = gr.Radio([VIDEO, IMAGE], value=VIDEO, label="Make", container=False, elem_id="kind")
        with gr.Row():
            self.sizes = {name: _number(name) for name in ("width", "height", "frames")}
            fields |= self.sizes
        with gr.Row():
            for name in ("image", "last_image"):
                # No image mode, so that the file comes through as it was saved.
                upload = {"type": "filepath", "image_mode": None, "sources": ["upload", "clipboard"], "height": 150}
                fields[name] = gr.Image(label=_described(name)["label"], elem_id=name, buttons=[], **upload)
            # A file, not a player: Gradio's would want ffprobe for an upload.
            fields["video"] = gr.File(label=FIELDS["video"].title, height=150, visible=False, elem_id="continued")
        fields["sound"] = gr.Checkbox(visible=False, **_described("sound"))
        self._guardrail = GuardrailChoice(shared.studio.preferences)
        self.verdict = ShortVerdict("video-verdict")
        self.generate = gr.Button("Generate", variant="primary")
        self.refusal = gr.HTML(elem_id="refusal")

        with gr.Accordion("Sampling", open=False):
            fields["negative_prompt"] = gr.Textbox(placeholder="The recipe's", **_described("negative_prompt"))
            with gr.Row():
                fields |= {name: _number(name) for name in ("seed", "steps", "shift")}
            with gr.Row():
                fields |= {name: _number(name) for name in ("guidance", "guidance_2")}
            with gr.Row():
                fields |= {"fps": _number("fps"), "format": _choice("format")}
        with gr.Accordion("Your own weights", open=False):
            gr.HTML(markup.line(PICKER_HELP, quiet=True), elem_classes="small-print")
            fields["checkpoint"] = gr.Textbox(max_lines=1, **_described("checkpoint"))
            self._files = {name: shared.pickers.add(name, field.title) for name, field in Files.model_fields.items()}
        with gr.Accordion("LoRAs", open=False) as self._lora_section:
            gr.HTML(markup.line(PICKER_HELP, quiet=True), elem_classes="small-print")
            fields["lightning_loras"] = gr.Checkbox(label="Add the published Lightning pair to my own A14B weights")
            self._loras = [self._lora_row(shared, number) for number in (1, 2)]
            with gr.Accordion("Two more", open=False):
                self._loras += [self._lora_row(shared, number) for number in range(3, LORA_ROWS + 1)]
        self._fields = fields
        self._followers = Followers({name: fields[name] for name in ("model", "recipe")})
        self.triggers = [fields["model"], fields["recipe"], self._kind]
        self.switches = [*self.triggers, self._followers.given]
        self.controls = [
            self._followers.given,
            self._kind,
            self._guardrail.control,
            *fields.values(),
            *self._files.values(),
        ]
        self.controls += [control for row in self._loras for control in row]
        self._optional = {name: control for name, control in (fields | self._files).items() if name not in ALWAYS}
        self._optional["loras"] = self._lora_section
        self.adjusted = [
            fields["model"],
            fields["recipe"],
            self._followers.given,
            fields["prompt"],
            self._starter,
            *self._optional.values(),
            *self._guardrail.adjusted,
        ]

    @staticmethod
    def _lora_row(shared: Shared, number: int) -> tuple[Any, Any, Any]:
        with gr.Row():
            return (
                shared.pickers.add("lora", f"LoRA {number}", scale=3, min_width=340),
                gr.Number(1.0, label="Strength", step=0.05, min_width=80),
                gr.Dropdown([BY_NAME, "high", "low", "both"], value=BY_NAME, label="Expert", min_width=170),
            )

    def _chosen(self, values: Values) -> tuple[Request, Request]:
        """The preset's fields with the model and the recipe, and what that recipe gives each field that applies."""
        defaults = self._settings.defaults(values)
        model = self._followers.value("model", values, defaults.model(self.tab) or next(iter(VIDEO_MODELS)))
        usual = _usual_recipe(model, defaults)
        recipe = self._followers.value("recipe", values, usual)
        recipe = recipe if recipe in _recipes(model) else usual
        fields = defaults.fields(self.tab, model) | {"model": model, "recipe": recipe}
        if recipe != usual:  # Four steps suit one recipe only.
            fields.pop("steps", None)
        return fields, _defaults(model, recipe, values[self._kind])

    def adjust(self, values: Values) -> dict[Any, Any]:
        """Shows the fields that apply, each with the preset's or the recipe's value as its placeholder."""
        chosen, defaults = self._chosen(values)
        hints, recipe = defaults | chosen, self._fields["recipe"]
        updates = self._followers.updates(values, chosen)
        changed = {} if values[recipe] == chosen["recipe"] else {"value": chosen["recipe"]}
        updates[recipe] = gr.update(choices=_recipes(chosen["model"]), **changed)
        for name, control in self._optional.items():
            hint = {"placeholder": str(hints[name])} if name in NUMBERS and name in defaults else {}
            updates[control] = gr.update(visible=name in defaults, **hint)
        is_starter = chosen["model"] == STARTER.name
        updates[self._starter] = gr.update(visible=is_starter)
        updates[self._fields["prompt"]] = gr.update(placeholder=STARTER.example_prompts[0] if is_starter else EXAMPLE)
        return updates | self._guardrail.adjust("guardrail" in defaults)

    def restore(self, request: Request, showable: Callable[[str | None], str | None]) -> dict[Any, Any]:
        is_image, pictures = (
            request["frames"] == 1,
            {name: showable(request.get(name)) for name in ("image", "last_image", "video")},
        )
        updates = texts(self._fields, request | pictures | {"frames": None if is_image else request["frames"]})
        updates |= texts(self._files, request["files"]) | {self._kind: IMAGE if is_image else VIDEO}
        loras = [(lora["path"], lora["strength"], lora["expert"] or BY_NAME) for lora in request.get("loras") or ()]
        for row, values in zip(self._loras, [*loras, *[("", 1.0, BY_NAME)] * LORA_ROWS], strict=False):
            updates |= zip(row, values, strict=True)
        usual_end = _defaults(request["model"], request["recipe"], VIDEO).get("video_keep")
        lost = {name: request.get(name) and not shown for name, shown in pictures.items()}
        lost["video_keep"] = request.get("video") and request.get("video_keep") not in (None, usual_end)
        warn_of_left_out(lost | {f"LoRAs after the first {LORA_ROWS}": loras[LORA_ROWS:]})
        return updates | self._followers.released

    def settled(self, values: Values) -> Request:
        """The plain fields that apply, with the preset's for those that are empty."""
        chosen, defaults = self._chosen(values)
        typed = filled({name: each for name, each in self._fields.items() if name in (*ALWAYS, *defaults)}, values)
        if "image" in typed:  # The sides that are left out follow the picture.
            chosen = {name: value for name, value in chosen.items() if name not in ("width", "height")}
        return chosen | typed | {name: chosen[name] for name in ("model", "recipe")}

    def request(self, values: Values, is_submitted: bool = False) -> Request:
        applies = self._chosen(values)[1]
        files = filled({name: control for name, control in self._files.items() if name in applies}, values)
        fields: Request = overlaid({"prompt": ""} | self.settled(values), {"files": files})
        if values[self._kind] == IMAGE:
            fields["frames"] = 1
        if "loras" in applies:
            fields["loras"] = [
                {
                    "path": values[path],
                    "strength": values[strength],
                    "expert": None if values[expert] == BY_NAME else values[expert],
                }
                for path, strength, expert in self._loras
                if (values[path] or "").strip()
            ]
        is_demo = "guardrail" in fields and not filled({"checkpoint": self._fields["checkpoint"]}, values)
        if "guardrail" in applies and not is_demo:  # Random weights are not NVIDIA's model.
            fields["guardrail"] = values[self._guardrail.control] != OFF
            if is_submitted:
                self._guardrail.remember(values[self._guardrail.control])
        return fields


def _recipes(model: str) -> list[str]:
    return list(get_args(adapter_for(model).request_type.model_fields["recipe"].annotation))


def _usual_recipe(model: str, defaults: FormDefaults) -> str:
    """The preset's. Its four steps carry over to any other model that has the Lightning LoRAs."""
    recipes, presets = _recipes(model), defaults.tabs.get(VideoForm.tab, {}).get("recipe")
    has_lightning = (
        presets == "lightning" and presets in recipes and "lightning_loras" in _defaults(model, presets, VIDEO)
    )
    return str(defaults.fields(VideoForm.tab, model).get("recipe", presets if has_lightning else recipes[0]))


def _defaults(model: str, recipe: str, kind: str) -> dict[str, Any]:
    defaults = given(adapter_for(model).defaults)(model, recipe, kind == IMAGE)
    return {name: value for name, value in defaults.items() if kind == VIDEO or name not in ("frames", "fps")}
