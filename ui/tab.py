"""What every tab does with its form: keep the verdict current, and queue what it asks for."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gradio as gr

from backends.errors import BadInput
from backends.jobs.studio import Studio
from ui import markup
from ui.vram_panel import VramPanel

# On each event, Gradio's page redraws every component that has ever been a target of progress, hidden or not.
QUIET: dict[str, Any] = {"show_progress": "hidden", "show_progress_on": [], "api_visibility": "private"}
JUDGE_SOON = """(openTab) => {
    if (openTab !== %s) return;
    clearTimeout(window.judging);
    window.judging = setTimeout(() => document.getElementById(`settled-${openTab}`).click(), 30);
}"""
Values = Mapping[Any, Any]
Request = dict[str, Any]


def filled(controls: Mapping[str, Any], values: Values) -> Request:
    """The controls' values by field name, without those that are empty."""
    return {name: values[control] for name, control in controls.items() if str(values[control] or "").strip()}


def texts(controls: Mapping[str, Any], fields: Request) -> dict[Any, Any]:
    """The other way: each control's value from a request."""

    def shown(control: Any, value: Any) -> Any:
        return ("" if value is None else str(value)) if isinstance(control, gr.Textbox) else value

    return {control: shown(control, fields.get(name)) for name, control in controls.items()}


def number_box(label: str | None, name: str, placeholder: object = None) -> gr.Textbox:
    """Text, because it can be empty, which means the default, and because browsers round long seeds."""
    hint = None if placeholder is None else str(placeholder)
    return gr.Textbox(label=label, min_width=80, max_lines=1, placeholder=hint, elem_id=name)


@dataclass(frozen=True)
class Wiring:
    """One tab's connection to the rest of the page. Handlers only check, submit and read; the worker does the work."""

    studio: Studio
    page: gr.Blocks
    panel: VramPanel
    tab: gr.Tab
    open_tab: gr.Textbox
    """Hidden, as are the next two. It holds the label of the tab that is open."""
    current_job: gr.Number
    revision: gr.Textbox

    def judge(self, controls: Iterable[Any], request: Callable[[Values], Request]) -> None:
        def verdict(values: Values) -> Any:
            if values[self.open_tab] != self.tab.label:
                return gr.skip()
            return self.panel.judge(lambda: request(values), values)

        inputs = {*controls, *self.panel.controls, self.open_tab}
        # Restoring a request changes dozens of controls at once, and a call for each would freeze the page.
        settled = gr.Button(visible="hidden", elem_id=f"settled-{self.tab.label}")
        changes = [control.change for control in inputs]
        gr.on(changes, None, self.open_tab, js=JUDGE_SOON % json.dumps(self.tab.label), **QUIET)
        triggers, outputs = [self.page.load, settled.click], self.panel.verdict_outputs
        gr.on(triggers, verdict, inputs, outputs, trigger_mode="always_last", queue=False, **QUIET)

    def submit(
        self,
        button: gr.Button,
        controls: Iterable[Any],
        requests: Callable[[Values], Sequence[Request]],
        refusal: gr.HTML,
    ) -> None:
        def submit(values: Values) -> str:
            try:
                self.studio.submit(requests(values), self.panel.options(values))
            except BadInput as error:
                return markup.refusal(error)
            return ""

        button.click(submit, {*controls, *self.panel.controls}, refusal, **QUIET)

    def follow(self, refresh: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Calls `refresh` when the queue changes while the tab is open, and when it opens."""

        def if_open(label: str, *values: Any) -> Any:
            return refresh(*values) if label == self.tab.label else gr.skip()

        triggers = [self.revision.change, self.open_tab.change]
        gr.on(triggers, if_open, [self.open_tab, *inputs], list(outputs), trigger_mode="always_last", **QUIET)
