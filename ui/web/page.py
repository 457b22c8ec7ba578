"""The Gradio app: the API's endpoints, and one component in which the script in static/ draws the studio."""

from typing import Any

import gradio as gr

from backends.jobs.queue.inputs import MAX_UPLOAD_BYTES
from backends.jobs.queue.studio import Studio
from ui.web.access import Access
from ui.web.api import add_endpoints, ask_clients_to_trust_marks
from ui.web.routes import PREFIX, STATIC, routes, static_files
from ui.web.usage import monitor_of

THEME = gr.themes.Default(primary_hue="teal", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
SURROUNDINGS = "body { color-scheme: light; } body.dark { color-scheme: dark; } footer { display: none !important; }"
"""The studio has a shadow root, so this is all that it takes from Gradio's styles."""
LOGIN_HEADING = "<h1>Shoehorn</h1><p>Large generative models on the card you own.</p>"
MOUNT = f"""import(new URL(".{PREFIX}/static/js/main.js", document.baseURI))
    .then((main) => main.mount(element, {{styles: props.styles, hasLogin: props.has_login}}))
    .catch((error) => {{ element.textContent = `Shoehorn could not open: ${{error.message}} Reload the page.`; }});"""
API_POLL_SECONDS = 0.1
"""Left to itself, except on Windows, Gradio looks for API calls every millisecond, and has no option for that."""
DAY_SECONDS = 86_400


def launch(studio: Studio, access: Access, port: int | None, open_browser: bool) -> tuple[gr.Blocks, str | None]:
    """Starts serving. Returns the app, and its share link if it has one."""
    names = static_files()
    with gr.Blocks(title="Shoehorn", analytics_enabled=False, delete_cache=(DAY_SECONDS, DAY_SECONDS)) as page:
        add_endpoints(studio)
        styles = [name for name in names if name.endswith(".css")]
        gr.HTML(js_on_load=MOUNT, apply_default_css=False, styles=styles, has_login=bool(access.login))
    page._queue.sleep_when_free = API_POLL_SECONDS
    page._queue.progress_update_sleep_when_free = API_POLL_SECONDS
    monitor_of(studio)
    scripts = (name for name in names if name.startswith("js/"))
    options: dict[str, Any] = {
        "server_name": access.host,
        "server_port": port,
        "share": access.shares,
        "inbrowser": open_browser,
        "auth": access.admits if access.login else None,
        "auth_message": LOGIN_HEADING,
        "theme": THEME,
        "css": SURROUNDINGS,
        "head": "".join(f'<link rel="modulepreload" href=".{PREFIX}/static/{name}">' for name in scripts),
        "favicon_path": STATIC / "logo.svg",
        "footer_links": [],
        "allowed_paths": [str(studio.home.outputs)],
        "max_file_size": MAX_UPLOAD_BYTES,
        "app_kwargs": {"routes": routes(studio)},
    }
    quiet = {"quiet": True, "run_history": False, "enable_monitoring": False, "ssr_mode": False}
    _, _, shared_address = page.launch(prevent_thread_lock=True, **options, **quiet)
    ask_clients_to_trust_marks(page)
    return page, shared_address
