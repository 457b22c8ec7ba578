"""Asks once whether to use NVIDIA's guardrail, and remembers the answer."""

from typing import Any

import gradio as gr

from backends.adapters.components.guardrail import HOW_TO_GET
from backends.errors import BadInput
from backends.store.preferences import Preferences
from ui.web import markup

ON, OFF = "On", "Off"


class GuardrailChoice:
    def __init__(self, preferences: Preferences) -> None:
        self._preferences = preferences
        explanation = markup.card(
            markup.heading("Use NVIDIA's guardrail?"),
            markup.line(
                "It checks the prompt and the frames, and it pixelates faces. No preview is shown while it is on. "
                "This model's licence lets you turn it off."
            ),
            markup.line(HOW_TO_GET, quiet=True),
        )
        self._explanation = gr.HTML(explanation, visible=False, elem_id="guardrail-explanation")
        self.control = gr.Radio([ON, OFF], label="NVIDIA's guardrail", visible=False, elem_id="guardrail")
        self.adjusted = [self._explanation, self.control]

    def adjust(self, applies: bool) -> dict[Any, Any]:
        answer = self._preferences.get("guardrail")
        value = {} if answer is None else {"value": ON if answer else OFF}
        return {
            self._explanation: gr.update(visible=applies and answer is None),
            self.control: gr.update(visible=applies, **value),
        }

    def remember(self, value: str | None) -> None:
        if value is None:
            raise BadInput("Choose whether to use NVIDIA's guardrail. You are asked only once.")
        self._preferences.set("guardrail", value == ON)
