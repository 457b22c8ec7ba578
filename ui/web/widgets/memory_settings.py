"""The preset, the GPU, the speed and the memory settings that every tab's jobs run with, and the user's own presets."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import gradio as gr

from backends.adapters.request import Speed
from backends.engine.planning.options import OFFLOAD_MODES, QUANTIZATIONS, MemoryOptions
from backends.errors import BadInput
from backends.jobs.form_defaults import FormDefaults
from backends.jobs.queue.studio import Studio
from backends.store.user_presets import NO_PRESET, Preset
from ui.web import markup
from ui.web.controls import Request, Values, number_box
from ui.web.events import QUIET, on_values

# In the browser, so that the verdict which follows sees the preset's settings.
APPLY = """(name, table, speedNow) => {
    const [offload, quantization, budget, speed, isOwn] = JSON.parse(table)[name];
    return [offload, quantization, budget, speed ?? speedNow, {__type__: "update", visible: isOwn}];
}"""
SPEED_HINT = "The fast ones skip passes and compute in 8 bits, which changes the result."


class MemorySettings:
    def __init__(self, studio: Studio, bar: gr.Row, in_view: gr.Row, folded: gr.Accordion) -> None:
        self._studio, options = studio, studio.options
        opening = studio.presets.get(studio.preset or options.preset or studio.detected_preset() or NO_PRESET)
        self.opening_defaults = studio.form_defaults(opening, options.device)
        cards = [
            (f"GPU {number}: {card.name.removeprefix('NVIDIA ').removeprefix('GeForce ')}", device)
            for number, (device, card) in enumerate(studio.gpus.items())
        ]
        with bar:
            self.preset = gr.Radio(
                _choices(studio.presets.all()[0]), value=opening.name, label="Preset", container=False, elem_id="preset"
            )
            self.gpu = gr.Dropdown(
                cards, value=studio.device_name(options.device), label="GPU", container=False, visible=bool(cards),
                scale=0, min_width=260, elem_id="gpu",
            )  # fmt: skip
        with in_view:
            self.speed = gr.Radio(
                [(name.capitalize(), name) for name in get_args(Speed)], value=opening.speed or "exact", label="Speed",
                info=SPEED_HINT, elem_id="speed",
            )  # fmt: skip
        with folded:
            with gr.Row():
                offload = gr.Dropdown(OFFLOAD_MODES, value=options.offload, label="Offload", min_width=100)
                method = gr.Dropdown(QUANTIZATIONS, value=options.quantization, label="Quantization", min_width=100)
            self._budget = number_box("VRAM budget, GiB", "budget", "The preset's", _typed(options.budget_gib))
            self.choices = {"offload": offload, "quantization": method}
            self.compares = gr.Checkbox(label="Compare every offload and quantization", elem_id="compare")
            self._name = gr.Textbox(
                label="Save as a preset", info="With the speed, and each tab's model, recipe and size.",
                placeholder="Its name", max_lines=1, elem_id="preset-name",
            )  # fmt: skip
            with gr.Row():
                self._save = gr.Button("Save preset", size="sm", min_width=100)
                self._delete = gr.Button("Delete preset", size="sm", min_width=100, visible=bool(opening.path))
        self.message = gr.HTML(render=False, elem_id="preset-message")
        self._table = gr.Textbox(_table(studio.presets.all()[0]), visible=False)
        self.controls = [self.preset, self.gpu, self.speed, offload, method, self._budget, self.compares]
        self.listed = [self.preset, self._table, self.message]

    def options(self, values: Values) -> MemoryOptions:
        try:
            budget = float(typed.replace(",", ".")) if (typed := (values[self._budget] or "").strip()) else None
        except ValueError as error:
            raise BadInput("The VRAM budget is not a number. Give one in GiB, or leave it empty.") from error
        return replace(
            self._studio.options,
            preset=self._studio.presets.get(values[self.preset] or NO_PRESET).options.preset,
            budget_gib=budget,
            device=self.device(values[self.gpu]),
            **{name: values[control] for name, control in self.choices.items()},
        )

    def at_speed(self, request: Request, values: Values) -> Request:
        return request | {"speed": values[self.speed]}

    def device(self, picked: str | None) -> str | None:
        return picked or self._studio.options.device

    def defaults(self, values: Values) -> FormDefaults:
        """A preset that has been damaged or deleted since gives none; `options` says what is wrong with it."""
        preset = self._studio.presets.get(NO_PRESET)
        with suppress(BadInput):
            preset = self._studio.presets.get(values[self.preset] or NO_PRESET)
        return self._studio.form_defaults(preset, self.device(values[self.gpu]))

    def listing(self, said: str = "", **chosen: str) -> dict[Any, Any]:
        """The presets as they are on disk now."""
        presets, problems = self._studio.presets.all()
        notes = [markup.line(said, quiet=True)] * bool(said) + [markup.refusal(problem) for problem in problems]
        return {
            self.preset: gr.update(choices=_choices(presets), **chosen),
            self._table: _table(presets),
            self.message: "".join(notes),
        }

    def connect(self, form_controls: Sequence[Any], tabs: Callable[[Values], Mapping[str, Request]]) -> None:
        """`tabs` gives the fields that each tab's form holds, for a preset to keep."""
        presets, studio = self._studio.presets, self._studio

        def save(values: Values) -> dict[Any, Any]:
            try:
                speed = next((name for name in get_args(Speed) if name == values[self.speed]), None)
                saved = presets.save(values[self._name] or "", self.options(values), tabs(values), speed)
            except (BadInput, OSError) as error:
                return {self.message: markup.refusal(error)}
            return self.listing(f"Saved as {saved.label}.", value=saved.name)

        def delete(name: str | None, gpu: str | None) -> Any:
            if not name:
                return gr.skip()
            presets.delete(name)
            return self.listing("Deleted.", value=studio.detected_preset(gpu) or NO_PRESET)

        def follow_card(gpu: str, name: str) -> Any:
            is_a_class = any(preset.name == name == preset.options.preset for preset in presets.all()[0])
            return studio.detected_preset(gpu) if is_a_class else gr.skip()

        settings = [*self.choices.values(), self._budget, self.speed, self._delete]
        self.preset.change(None, [self.preset, self._table, self.speed], settings, js=APPLY, **QUIET)
        self.gpu.change(follow_card, [self.gpu, self.preset], self.preset, **QUIET)
        on_values([self._save.click], save, [*form_controls, *self.controls, self._name], self.listed)
        ask = "(name, gpu) => [confirm(`Delete the preset ${name}?`) ? name : null, gpu]"
        self._delete.click(delete, [self.preset, self.gpu], self.listed, js=ask, **QUIET)


def _typed(budget_gib: float | None) -> str:
    return "" if budget_gib is None else f"{budget_gib:g}"


def _choices(presets: Sequence[Preset]) -> list[tuple[str, str]]:
    return [(preset.label, preset.name) for preset in presets]


def _table(presets: Sequence[Preset]) -> str:
    return json.dumps(
        {
            each.name: [
                each.options.offload,
                each.options.quantization,
                _typed(each.options.budget_gib),
                each.speed,
                bool(each.path),
            ]
            for each in presets
        }
    )
