"""The page: a tab for each kind of job, and the VRAM panel beside them."""

from pathlib import Path

import gradio as gr

from backends.jobs.studio import Studio
from ui.image_video_tab import ImageVideoTab
from ui.vram_panel import VramPanel

STYLE = (Path(__file__).parent / "style.css").read_text(encoding="utf-8")
THEME = gr.themes.Default(primary_hue="teal", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
THEME.set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")
TICK_SECONDS = 0.7
DAY_SECONDS = 86400


def build_page(studio: Studio) -> gr.Blocks:
    # No gr.State anywhere: each tab would hold a connection open, and a browser allows six.
    with gr.Blocks(title="Shoehorn", analytics_enabled=False, fill_width=True, delete_cache=(DAY_SECONDS,) * 2) as page:
        gr.HTML("<h1>Shoehorn</h1><p>Large generative models on the card you own.</p>", elem_id="masthead")
        timer = gr.Timer(TICK_SECONDS)
        with gr.Row():
            with gr.Column(scale=7, min_width=340), gr.Tabs(), gr.Tab("Image / Video"):
                tab = ImageVideoTab(studio)
            with gr.Column(scale=2, min_width=290):
                panel = VramPanel(studio)
        panel.connect(page, timer)
        tab.connect(page, timer, panel)
    return page
