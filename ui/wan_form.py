"""The form of a Wan request. Labels, help and choices come from the request's own type."""

from collections.abc import Mapping
from typing import Any, get_args

import gradio as gr

import presets
from backends.adapters import wan
from backends.adapters.wan.request import Files, WanRequest
from backends.adapters.wan.variants import VARIANTS

LORA_ROWS = 4
NUMBERS = ("width", "height", "frames", "fps", "steps", "guidance", "guidance_2", "shift", "seed")
VIDEO, IMAGE = "Video", "Image"
BY_NAME = "as its name says"


def _described(name: str) -> dict[str, Any]:
    field = WanRequest.model_fields[name]
    return {"label": field.title, "info": field.description, "elem_id": name}


def _choice(name: str) -> gr.Dropdown:
    field = WanRequest.model_fields[name]
    return gr.Dropdown(list(get_args(field.annotation)), value=field.default, min_width=120, **_described(name))


def _number(name: str) -> gr.Textbox:
    # Text, because it can be empty, which means the recipe's value, and because browsers round long seeds.
    return gr.Textbox(min_width=80, max_lines=1, **_described(name) | {"info": None})


class WanForm:
    def __init__(self) -> None:
        fields: dict[str, Any] = {}
        fields["prompt"] = gr.Textbox(
            lines=3, placeholder="A red fox runs through deep snow at dawn", **_described("prompt")
        )
        with gr.Row():
            models = [(label, name) for name, label in wan.ADAPTER.models.items()]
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
        with gr.Accordion("LoRAs", open=False):
            self._lightning = gr.Checkbox(label="Add the published Lightning pair to my own A14B weights")
            self._loras = [self._lora_row(number) for number in range(1, LORA_ROWS + 1)]
        self._fields = fields
        self.switches = [fields["model"], fields["recipe"], self._kind]
        self.controls = [self._kind, self._lightning, *fields.values(), *self._files.values()]
        self.controls += [control for row in self._loras for control in row]
        self.adjusted = [*(fields[name] for name in (*NUMBERS, "image", "last_image")), self._files["transformer_2"]]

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
        defaults = presets.recipe("wan", recipe, model)
        hints = {"seed": "random", "guidance_2": defaults["guidance"]} | defaults
        hidden = _inapplicable(model, kind)
        updates = {
            self._fields[name]: {"placeholder": str(hints[name]), "visible": name not in hidden} for name in NUMBERS
        }
        updates |= {self._fields[name]: {"visible": name not in hidden} for name in ("image", "last_image")}
        updates[self._files["transformer_2"]] = {"visible": "transformer_2" not in hidden}
        return {control: gr.update(**update) for control, update in updates.items()}

    def request(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        hidden = _inapplicable(values[self._fields["model"]], values[self._kind])

        def filled(controls: Mapping[str, Any]) -> dict[str, Any]:
            shown = {name: values[control] for name, control in controls.items() if name not in hidden}
            return {name: value for name, value in shown.items() if value and value.strip()}

        fields = {"prompt": ""} | filled(self._fields) | {"files": filled(self._files)}
        fields["loras"] = [
            {
                "path": values[path],
                "strength": values[strength],
                "expert": None if values[expert] == BY_NAME else values[expert],
            }
            for path, strength, expert in self._loras
            if (values[path] or "").strip()
        ]
        return (
            fields
            | {"lightning_loras": values[self._lightning] or None}
            | ({"frames": 1} if "frames" in hidden else {})
        )


def _inapplicable(model: str, kind: str) -> set[str]:
    variant, hidden = VARIANTS[model], set()
    if kind == IMAGE:
        hidden |= {"frames", "fps"}
    if not variant.needs_image:
        hidden |= {"last_image"} if variant.takes_image and kind == VIDEO else {"image", "last_image"}
    if variant.boundary is None:
        hidden |= {"guidance_2", "transformer_2"}
    return hidden
