"""Reading and filling a form's controls."""

import json
from collections.abc import Mapping
from typing import Any

import gradio as gr

Values = Mapping[Any, Any]
Request = dict[str, Any]


def filled(controls: Mapping[str, Any], values: Values) -> Request:
    """The controls' values by field name, without those that are empty."""
    return {name: values[control] for name, control in controls.items() if str(values[control] or "").strip()}


def texts(controls: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[Any, Any]:
    """The other way: each control's value from a request."""

    def shown(control: Any, value: Any) -> Any:
        return ("" if value is None else str(value)) if isinstance(control, gr.Textbox | gr.Dropdown) else value

    return {control: shown(control, fields.get(name)) for name, control in controls.items()}


def warn_of_left_out(lost: Mapping[str, object]) -> None:
    """Names each field whose entry is true: the request has it, and the form that it is restored to does not."""
    if names := ", ".join(name for name, is_lost in lost.items() if is_lost):
        gr.Warning(f"Not restored: {names}. The form has no control for such a field, or its file must be added again.")


def number_box(label: str | None, name: str, placeholder: object = None, value: str = "") -> gr.Textbox:
    """Text, because it can be empty, which means the default, and because browsers round long seeds."""
    hint = None if placeholder is None else str(placeholder)
    return gr.Textbox(value, label=label, min_width=80, max_lines=1, placeholder=hint, elem_id=name)


class Followers:
    """Controls that cannot be empty. Each follows the preset until the user changes it, or a request is restored."""

    def __init__(self, controls: Mapping[str, Any]) -> None:
        self._controls = controls
        self.given = gr.Textbox(json.dumps({name: each.value for name, each in controls.items()}), visible=False)
        self.released = {self.given: "{}"}

    def value(self, name: str, values: Values, wanted: Any) -> Any:
        """It holds from the moment that a preset is picked, before the control shows it."""
        return wanted if self._follows(name, values) else values[self._controls[name]]

    def updates(self, values: Values, wanted: Mapping[str, Any]) -> dict[Any, Any]:
        given = {name: wanted[name] for name in self._controls if self._follows(name, values)}
        changed = {
            self._controls[name]: value for name, value in given.items() if value != values[self._controls[name]]
        }
        return {control: gr.update(value=value) for control, value in changed.items()} | {self.given: json.dumps(given)}

    def _follows(self, name: str, values: Values) -> bool:
        given = json.loads(values[self.given] or "{}")
        return name in given and given[name] == values[self._controls[name]]
