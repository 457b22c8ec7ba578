"""What every tab does with its form: keep the verdict current, and queue what it asks for."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import gradio as gr

from backends.errors import BadInput
from backends.jobs.nearest_fit import Fix
from backends.jobs.queue.studio import Studio
from ui.web import markup
from ui.web.controls import Request, Values, texts
from ui.web.events import LATEST, QUIET, on_values
from ui.web.widgets.memory_settings import MemorySettings
from ui.web.widgets.verdict import ShortVerdict, comparison_html, short_html, verdict_html
from ui.web.widgets.vram_panel import VramPanel
from ui.web.widgets.weight_pickers import WeightPickers

# Restoring a request changes dozens of controls at once, and a call for each would freeze the page. Beside a tab with
# no form, the verdict is for the last one that had one.
JUDGE_SOON = """(openTab) => {
    window.judged = document.getElementById(`settled-${openTab}`) ?? window.judged;
    clearTimeout(window.judging);
    window.judging = setTimeout(() => window.judged?.click(), 10);
}"""
REFRESH = "(openTab) => { document.getElementById(`changed-${openTab}`).click(); }"


@dataclass(frozen=True)
class Shared:
    """What each tab is built from."""

    studio: Studio
    settings: MemorySettings
    pickers: WeightPickers


class Form(Protocol):
    controls: list[Any]
    verdict: ShortVerdict
    sizes: dict[str, Any]
    """The controls of the fields that a fix may change."""


@dataclass(frozen=True)
class Wiring:
    """One tab's connection to the rest of the page. Handlers only check, submit and read; the worker does the work."""

    studio: Studio
    settings: MemorySettings
    panel: VramPanel
    tab: gr.Tab
    open_tab: gr.Textbox
    """Hidden, as are the next two. It holds the label of the tab that is open."""
    current_job: gr.Number
    changed: gr.Button
    """Clicked when the tab opens, and when the queue or a download changes while it is open."""

    def judge(self, form: Form, fields: Callable[[Values], Request]) -> None:
        """A fix and the comparison take many plans, so they follow the verdict in an event of their own."""
        settings, panel, short = self.settings, self.panel, form.verdict
        asked = gr.Textbox(visible=False)

        def request(values: Values) -> Request:
            return settings.at_speed(fields(values), values)

        def verdict(values: Values) -> Any:
            try:
                job = self.studio.plan(request(values), settings.options(values))
            except BadInput as error:
                no_plan = markup.card(markup.heading("No prediction yet"), markup.line(str(error), quiet=True))
                return markup.card(markup.line(str(error)), tone="waiting"), no_plan, ""
            needs_advice = not job.plan.fits or values[settings.compares]
            return short_html(job), verdict_html(job), secrets.token_hex(4) * needs_advice

        def advise(values: Values) -> tuple[Any, str]:
            fix, table = self._fix(request, values), ""
            if values[settings.compares]:
                with suppress(BadInput):
                    table = comparison_html(self.studio, request(values), settings.options(values))
            return gr.update(value=fix.label if fix else "", visible=bool(fix)), table

        def mend(values: Values) -> Any:
            """From the form as it is now, whatever the button says."""
            if not (fix := self._fix(request, values)):
                return gr.skip()
            sizes = texts({name: form.sizes[name] for name in fix.fields}, fix.fields)
            return sizes | {settings.choices[name]: value for name, value in fix.memory.items()}

        inputs, settled = (
            [*form.controls, *settings.controls],
            gr.Button(visible="hidden", elem_id=f"settled-{self.tab.label}"),
        )
        gr.on([control.change for control in form.controls], None, self.open_tab, js=JUDGE_SOON, **QUIET)
        on_values([settled.click], verdict, inputs, [short.html, panel.verdict, asked], **LATEST)
        on_values([asked.change], advise, inputs, [short.fix, panel.comparison], **LATEST)
        on_values([short.fix.click], mend, inputs, [*form.sizes.values(), *settings.choices.values()])

    def _fix(self, request: Callable[[Values], Request], values: Values) -> Fix | None:
        try:
            return self.studio.nearest_fit(request(values), self.settings.options(values))
        except BadInput:
            return None

    def submit(
        self,
        button: gr.Button,
        controls: Iterable[Any],
        requests: Callable[[Values], Sequence[Request]],
        refusal: gr.HTML,
    ) -> None:
        def submit(values: Values) -> str:
            try:
                asked = [self.settings.at_speed(request, values) for request in requests(values)]
                self.studio.submit(asked, self.settings.options(values))
            except BadInput as error:
                return markup.refusal(error)
            return ""

        on_values([button.click], submit, [*controls, *self.settings.controls], refusal)

    def follow(self, refresh: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.changed.click(refresh, list(inputs), list(outputs), **LATEST, **QUIET)
