"""The form of an image or video request. Labels, choices and what applies come from the adapters."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

import gradio as gr

from backends.adapters import MODELS, adapter_for
from backends.adapters.cosmos3.request import CosmosRequest
from backends.adapters.request import given
from backends.adapters.wan.request import Files, WanRequest
from backends.jobs.preferences import Preferences
from ui.guardrail_choice import OFF, GuardrailChoice
from ui.tab import Request, filled, number_box, texts

VIDEO_MODELS = {name: label for name, label in MODELS.items() if adapter_for(name).defaults}
LORA_ROWS = 4
NUMBERS = ("width", "height", "frames", "fps", "steps", "guidance", "guidance_2", "shift", "seed")
VIDEO, IMAGE = "Video", "Image"
BY_NAME = "as its name says"
FIELDS = CosmosRequest.model_fields | WanRequest.model_fields
ALWAYS = ("prompt", "negative_prompt", "model", "recipe", "seed", "checkpoint", "format")


def _described(name: str) -> dict[str, Any]:
    field = FIELDS[name]
    return {"label": field.title, "info": field.description, "elem_id": name}


def _choice(name: str) -> gr.Dropdown:
    field = FIELDS[name]
    # The server checks the value against the request's type; Gradio's own check would race a change of choices.
    return gr.Dropdown(
        list(get_args(field.annotation)),
        value=field.default,
        allow_custom_value=name == "recipe",
        min_width=120,
        **_described(name),
    )


def _number(name: str) -> gr.Textbox:
    return number_box(FIELDS[name].title, name, "random" if name == "seed" else None)


class VideoForm:
    def __init__(self, preferences: Preferences) -> None:
        fields: dict[str, Any] = {}
        fields["prompt"] = gr.Textbox(
            lines=3, placeholder="A red fox runs through deep snow at dawn", **_described("prompt")
        )
        with gr.Row():
            models = [(label, name) for name, label in VIDEO_MODELS.items()]
            fields["model"] = gr.Dropdown(models, value=models[0][1], scale=2, min_width=200, **_described("model"))
            fields["recipe"] = _choice("recipe")
        self._kind = gr.Radio([VIDEO, IMAGE], value=VIDEO, label="Make", container=False)
        with gr.Row():
            fields |= {name: _number(name) for name in ("width", "height", "frames")}
        with gr.Row():
            for name in ("image", "last_image"):
                # No image mode, so that the file comes through as it was saved.
                upload = {"type": "filepath", "image_mode": None, "sources": ["upload", "clipboard"], "height": 150}
                fields[name] = gr.Image(label=_described(name)["label"], elem_id=name, buttons=[], **upload)
            # A file, not a player: Gradio's would want ffprobe for an upload.
            fields["video"] = gr.File(label=FIELDS["video"].title, height=150, visible=False, elem_id="continued")
        fields["sound"] = gr.Checkbox(visible=False, **_described("sound"))
        self._guardrail = GuardrailChoice(preferences)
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
            fields["checkpoint"] = gr.Textbox(max_lines=1, **_described("checkpoint"))
            self._files = {
                name: gr.Textbox(label=field.title, placeholder="Path to a .safetensors or .gguf file", max_lines=1)
                for name, field in Files.model_fields.items()
            }
        with gr.Accordion("LoRAs", open=False) as self._lora_section:
            fields["lightning_loras"] = gr.Checkbox(label="Add the published Lightning pair to my own A14B weights")
            self._loras = [self._lora_row(number) for number in range(1, LORA_ROWS + 1)]
        self._fields = fields
        self.switches = [fields["model"], fields["recipe"], self._kind]
        self.controls = [self._kind, self._guardrail.control, *fields.values(), *self._files.values()]
        self.controls += [control for row in self._loras for control in row]
        self._optional = {name: control for name, control in (fields | self._files).items() if name not in ALWAYS}
        self._optional["loras"] = self._lora_section
        self.adjusted = [fields["recipe"], *self._optional.values(), *self._guardrail.adjusted]

    @staticmethod
    def _lora_row(number: int) -> tuple[Any, Any, Any]:
        with gr.Row():
            return (
                gr.Textbox(label=f"LoRA {number}", placeholder="Path", max_lines=1, scale=3),
                gr.Number(1.0, label="Strength", step=0.05, min_width=80),
                gr.Dropdown([BY_NAME, "high", "low", "both"], value=BY_NAME, label="Expert", min_width=150),
            )

    def adjust(self, model: str, recipe: str, kind: str) -> dict[Any, Any]:
        """Shows the fields that apply, each with the recipe's value as its placeholder."""
        recipes = _recipes(model)
        defaults = _defaults(model, recipe, kind)
        updates = {
            self._fields["recipe"]: gr.update(choices=recipes, **({} if recipe in recipes else {"value": recipes[0]}))
        }
        for name, control in self._optional.items():
            hint = {"placeholder": str(defaults[name])} if name in NUMBERS and name in defaults else {}
            updates[control] = gr.update(visible=name in defaults, **hint)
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
        return updates

    def request(self, values: Mapping[Any, Any], is_submitted: bool = False) -> dict[str, Any]:
        applies = {*ALWAYS, *_defaults(*(values[switch] for switch in self.switches))}

        def shown(controls: Mapping[str, Any]) -> dict[str, Any]:
            return filled({name: control for name, control in controls.items() if name in applies}, values)

        fields = {"prompt": ""} | shown(self._fields) | {"files": shown(self._files)}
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
        if "guardrail" in applies:
            fields["guardrail"] = values[self._guardrail.control] != OFF
            if is_submitted:
                self._guardrail.remember(values[self._guardrail.control])
        return fields


def _recipes(model: str) -> list[str]:
    return list(get_args(adapter_for(model).request_type.model_fields["recipe"].annotation))


def _defaults(model: str, recipe: str, kind: str) -> dict[str, Any]:
    recipe = recipe if recipe in _recipes(model) else _recipes(model)[0]
    defaults = given(adapter_for(model).defaults)(model, recipe, kind == IMAGE)
    return {name: value for name, value in defaults.items() if kind == VIDEO or name not in ("frames", "fps")}
