"""Serves the page, with the worker beside it."""

import os
import signal
import sys
import threading

from backends.errors import BadInput
from backends.jobs.queue.studio import Studio
from backends.jobs.queue.supervisor import Supervisor
from backends.units import MIB
from ui.web.access import Access

HOST = "127.0.0.1"
MAX_UPLOAD_BYTES = 200 * MIB


def serve(studio: Studio, access: Access, port: int | None, open_browser: bool) -> None:
    home = studio.home
    # Gradio checks its own address, and would send that through a proxy.
    for name in ("NO_PROXY", "no_proxy"):
        os.environ[name] = ",".join(filter(None, (os.environ.get(name), HOST, "localhost")))
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_TEMP_DIR"] = str(home.uploads)
    with Supervisor(home, studio.queue, studio.options.device):
        from ui.web.api import ask_clients_to_trust_marks
        from ui.web.page import STYLE, THEME, build_page
        from ui.web.tabs.music import NOTATION_SCRIPT

        page = build_page(studio)
        try:
            _, _, shared_address = page.launch(
                server_name=access.host, server_port=port, share=access.shares, inbrowser=open_browser,
                auth=access.admits if access.login else None, prevent_thread_lock=True, quiet=True, theme=THEME,
                css=STYLE, head=NOTATION_SCRIPT, footer_links=["api"], allowed_paths=[str(home.outputs)],
                max_file_size=MAX_UPLOAD_BYTES, run_history=False, enable_monitoring=False, ssr_mode=False,
            )  # fmt: skip
        except OSError as error:
            raise BadInput(f"Port {port or 7860} is in use. Choose another with --port.") from error
        ask_clients_to_trust_marks(page)
        opening = f"Shoehorn is at http://{HOST}:{page.server_port}/ (Ctrl+C stops it). Results go to {home.outputs}"
        print("\n".join([opening, *access.announcement(shared_address)]), file=sys.stderr, flush=True)
        _wait_for_stop()
        page.close(verbose=False)


def _wait_for_stop() -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    while not stop.wait(0.5):  # On Windows an endless wait would not see Ctrl+C.
        pass
