"""Serves the page, with the worker beside it."""

import os
import signal
import sys
import threading

from backends.errors import BadInput
from backends.jobs.queue.studio import Studio
from backends.jobs.queue.supervisor import Supervisor
from ui.web.access import Access

HOST = "127.0.0.1"


def serve(studio: Studio, access: Access, port: int | None, open_browser: bool) -> None:
    """Until Ctrl+C or SIGTERM."""
    home = studio.home
    # Gradio checks its own address, and would send that through a proxy.
    for name in ("NO_PROXY", "no_proxy"):
        os.environ[name] = ",".join(filter(None, (os.environ.get(name), HOST, "localhost")))
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_TEMP_DIR"] = str(home.uploads)
    with Supervisor(home, studio.queue, studio.options.device):
        from ui.web.page import launch  # Gradio reads those variables when it is imported.

        try:
            page, shared_address = launch(studio, access, port, open_browser)
        except OSError as error:
            raise BadInput(f"Port {port or 7860} is in use. Choose another with --port.") from error
        opening = f"Shoehorn is at http://{HOST}:{page.server_port}/ (Ctrl+C stops it). Results go to {home.outputs}"
        print("\n".join([opening, *access.announcement(shared_address)]), file=sys.stderr, flush=True)
        _wait_for_stop()
        studio.page_state.flush()
        page.close(verbose=False)


def _wait_for_stop() -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    while not stop.wait(0.5):  # On Windows an endless wait would not see Ctrl+C.
        pass
