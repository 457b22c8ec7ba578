"""The page: a tab for each kind of job, and the VRAM panel beside them."""

import json
from pathlib import Path
from typing import Any

import gradio as gr

from backends.jobs.studio import Studio
from ui.api import add_endpoints
from ui.history_tab import HistoryTab
from ui.image_video_tab import ImageVideoTab
from ui.music_tab import MusicTab
from ui.tab import QUIET, Request, Wiring
from ui.transfer_tab import TransferTab
from ui.vram_panel import VramPanel

STYLE = (Path(__file__).parent / "style.css").read_text(encoding="utf-8")
THEME = gr.themes.Default(primary_hue="teal", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
THEME.set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")
TABS = (ImageVideoTab, TransferTab, MusicTab, HistoryTab)
TICK_SECONDS = 0.7
DAY_SECONDS = 86400


def build_page(studio: Studio) -> gr.Blocks:
    # No gr.State anywhere: each tab would hold a connection open, and a browser allows six.
    with gr.Blocks(title="Shoehorn", analytics_enabled=False, fill_width=True, delete_cache=(DAY_SECONDS,) * 2) as page:
        add_endpoints(studio)  # First, so that they get their names before any handler does.
        gr.HTML("<h1>Shoehorn</h1><p>Large generative models on the card you own.</p>", elem_id="masthead")
        open_tab = gr.Textbox(TABS[0].label, visible=False)
        current_job, revision = gr.Number(0, visible=False), gr.Textbox(visible=False)
        tabs: dict[gr.Tab, Any] = {}
        with gr.Row():
            with gr.Column(scale=7, min_width=340), gr.Tabs() as tab_bar:
                for kind in TABS:
                    with gr.Tab(kind.label, id=kind.label) as tab:
                        tabs[tab] = kind(studio)
            with gr.Column(scale=2, min_width=290):
                panel = VramPanel(studio)
        for tab, content in tabs.items():
            tab.select(None, outputs=open_tab, js=f"() => {json.dumps(tab.label)}", **QUIET)
            wiring = Wiring(studio, page, panel, tab, open_tab, current_job, revision)
            content.connect(wiring)
            content.status.connect(wiring)
        *forms, history = tabs.values()

        def restore(request: Request) -> dict[Any, Any]:
            form = next(form for form in forms if request["model"] in form.models)
            return {**form.restore(request), tab_bar: gr.Tabs(selected=form.label), open_tab: form.label}

        history.connect_forms(restore, [tab_bar, open_tab, *(control for form in forms for control in form.controls)])
        statuses = {content.label: content.status for content in tabs.values()}

        def tick(label: str) -> dict[Any, Any]:
            current = studio.queue.current()
            jobs = {current_job: current.id if current else 0, revision: studio.queue.revision()}
            return {**jobs, panel.live: panel.read(), **statuses[label].refresh(studio.queue, current)}

        # One event reads all that moves, and the rest follow what it found: each event costs the browser time.
        outputs = [current_job, revision, panel.live, *(status.html for status in statuses.values())]
        gr.on([page.load, gr.Timer(TICK_SECONDS).tick], tick, open_tab, outputs, queue=False, **QUIET)
    return page
