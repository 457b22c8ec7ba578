"""The page: the presets on top, a tab for each kind of job, and the VRAM panel beside them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

from backends.errors import BadInput
from backends.jobs import demo
from backends.jobs.queue.studio import Studio
from ui.web import markup
from ui.web.api import add_endpoints
from ui.web.controls import Request, Values
from ui.web.events import LATEST, QUIET, on_values
from ui.web.tabs.history import HistoryTab
from ui.web.tabs.image_video import ImageVideoTab
from ui.web.tabs.models import ModelsTab
from ui.web.tabs.music import MusicTab
from ui.web.tabs.tab import JUDGE_SOON, REFRESH, Shared, Wiring
from ui.web.tabs.transfer import TransferTab
from ui.web.widgets.memory_settings import MemorySettings
from ui.web.widgets.vram_panel import VramPanel
from ui.web.widgets.weight_pickers import WeightPickers

STYLE = (Path(__file__).parent / "style.css").read_text(encoding="utf-8")
THEME = gr.themes.Default(primary_hue="teal", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
THEME.set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")
TABS = (ImageVideoTab, TransferTab, MusicTab, HistoryTab, ModelsTab)
TICK_SECONDS = 0.7
DAY_SECONDS = 86400


def build_page(studio: Studio) -> gr.Blocks:
    # No gr.State anywhere: each tab would hold a connection open, and a browser allows six.
    with gr.Blocks(title="Shoehorn", analytics_enabled=False, fill_width=True, delete_cache=(DAY_SECONDS,) * 2) as page:
        add_endpoints(studio)  # First, so that they get their names before any handler does.
        with gr.Row(elem_id="bar") as bar:
            gr.HTML("<h1>Shoehorn</h1><p>Large generative models on the card you own.</p>", elem_id="masthead")
        if studio.demo:
            gr.HTML(
                markup.card(markup.line(f"{demo.NOTICE} Only the starter is trained."), tone="waiting"), elem_id="demo"
            )
        open_tab = gr.Textbox(TABS[0].label, visible=False)
        current_job, revision = gr.Number(0, visible=False), gr.Textbox(visible=False)
        with gr.Row():
            main = gr.Column(scale=7, min_width=320)
            with gr.Column(scale=2, min_width=290):
                panel = VramPanel(studio)
                folded = gr.Accordion("Memory settings", open=False)
                settings = MemorySettings(studio, bar, panel.above_verdict, folded)
                settings.message.render()
        shared = Shared(studio, settings, WeightPickers())
        tabs: dict[gr.Tab, Any] = {}
        with main, gr.Tabs() as tab_bar:
            for kind in TABS:
                with gr.Tab(kind.label, id=kind.label) as tab:
                    tabs[tab] = kind(shared)
        for tab, content in tabs.items():
            tab.select(None, outputs=open_tab, js=f"() => {json.dumps(tab.label)}", **QUIET)
            changed = gr.Button(visible="hidden", elem_id=f"changed-{tab.label}")
            wiring = Wiring(studio, settings, panel, tab, open_tab, current_job, changed)
            content.connect(wiring)
            content.status.connect(wiring)
        judged = [page.load, open_tab.change, *(control.change for control in settings.controls)]
        gr.on(judged, None, open_tab, js=JUDGE_SOON, **QUIET)
        refreshed = [revision.change, open_tab.change, settings.choices["quantization"].change]
        gr.on(refreshed, None, open_tab, js=REFRESH, **QUIET)
        *generators, history, _ = tabs.values()

        def restore(request: Request) -> dict[Any, Any]:
            tab = next(tab for tab in generators if request["model"] in tab.models)
            opened = {tab_bar: gr.Tabs(selected=tab.label), open_tab: tab.label}
            return {**tab.restore(request), **opened, settings.speed: request["speed"]}

        history.connect_forms(
            restore, [tab_bar, open_tab, settings.speed, *(control for tab in generators for control in tab.controls)]
        )
        _connect_defaults(page, shared, [tab.form for tab in generators])
        statuses = {content.label: content.status for content in tabs.values()}

        def tick(label: str, gpu: str | None) -> dict[Any, Any]:
            current, changes = studio.queue.current(), studio.queue.revision() + studio.library.downloads.revision()
            jobs = {current_job: current.id if current else 0, revision: changes}
            return {**jobs, panel.live: panel.read(gpu), **statuses[label].refresh(studio.queue, current)}

        # One event reads all that moves, and the rest follow what it found: each event costs the browser time.
        outputs = [current_job, revision, panel.live, *(status.html for status in statuses.values())]
        gr.on([page.load, gr.Timer(TICK_SECONDS).tick], tick, [open_tab, settings.gpu], outputs, queue=False, **QUIET)
    return page


def _connect_defaults(page: gr.Blocks, shared: Shared, forms: list[Any]) -> None:
    """Keeps the forms in step with the preset, and with what is on disk when the page loads."""
    settings, pickers = shared.settings, shared.pickers

    def adjust(values: Values) -> dict[Any, Any]:
        return {control: update for form in forms for control, update in form.adjust(values).items()}

    def load(values: Values) -> dict[Any, Any]:
        updates = adjust(values) | settings.listing()
        with suppress(BadInput):  # The verdict and the Models tab say what is wrong with the list of folders.
            updates |= pickers.refresh(shared.studio.library.store.folders())
        return updates

    inputs = [settings.preset, settings.gpu, *(control for form in forms for control in form.switches)]
    outputs = [control for form in forms for control in form.adjusted]
    on_values([page.load], load, inputs, [*outputs, *settings.listed, *pickers.kinds], **LATEST)
    # Each request already holds the new preset's fields, so the verdict may go first.
    later = gr.Button(visible="hidden", elem_id="adjust")
    wait = "() => { setTimeout(() => document.getElementById('adjust').click(), 250); }"
    gr.on([settings.preset.change, settings.gpu.change], None, js=wait, **QUIET)
    on_values([later.click, *(control.change for control in forms[0].triggers)], adjust, inputs, outputs, **LATEST)
    settings.connect(
        [control for form in forms for control in form.controls],
        lambda values: {form.tab: form.settled(values) for form in forms},
    )
