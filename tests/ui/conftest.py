"""`python app.py`, and a real browser to open it in."""

import copy
import os
import shutil
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from playwright.sync_api import Error, expect, sync_playwright

from backends.engine.planning.options import MemoryOptions
from backends.jobs.queue.studio import Studio
from backends.store.home import Home
from backends.store.page_state import PARTS
from backends.units import GIB
from tests.support.hub import serving_hub
from tests.support.nvml import CARDS, imitate
from tests.support.page import LAPTOP, Visit
from tests.support.processes import APP, IS_WINE, wait_until
from ui.web.access import Access

PATIENCE_MS = 90_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="package")
def hub():
    with serving_hub() as served:
        yield served
    assert served.strays == []  # With its telemetry on, the hub's client asks for more than files.


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    """Each file starts with empty stages, whichever ran before it."""
    home = tmp_path_factory.mktemp("home")
    downloads = {
        "HF_HOME": str(home / "hf"),
        "HF_HUB_CACHE": str(home / "hf/hub"),
        "HF_TOKEN_PATH": str(home / "hf/token"),
    }
    yield from serving(
        home, "--demo", **downloads, HF_ENDPOINT=hub.address, HF_HUB_OFFLINE="0", HF_TOKEN="", HUGGING_FACE_HUB_TOKEN=""
    )


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    yield from serving(tmp_path_factory.mktemp("shared home"), "--listen", "--demo")


def serving(home, *flags, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with (home / "log").open("w") as log:
        process = subprocess.Popen(
            [*APP, "--port", str(port), "--no-browser", "--home", str(home), "--device", "cpu", *flags],
            stderr=log,
            env={name: value for name, value in (os.environ | variables).items() if name != "HF_HUB_DISABLE_TELEMETRY"},
        )
    process.home, process.address = home, f"http://127.0.0.1:{port}/"
    try:
        wait_until(lambda: process.address in (home / "log").read_text() or process.poll() is not None)
        assert process.poll() is None, (home / "log").read_text()
        yield process
    finally:
        workers = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        process.kill()
        process.wait()
    wait_until(
        lambda: not any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers), 20
    )
    assert "Traceback" not in (home / "log").read_text()


@pytest.fixture(scope="package")
def browser():
    if IS_WINE:
        pytest.skip("needs a browser, and Wine runs none")
    quiet = {"args": ["--disable-background-networking", "--disable-component-update"]}
    with sync_playwright() as playwright:
        installed = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
        for choice in [{"executable_path": installed}] if installed else [{"channel": "chrome"}, {"channel": "msedge"}]:
            try:
                launched = playwright.chromium.launch(**choice, **quiet)
                break
            except Error:
                continue
        else:
            subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
            launched = playwright.chromium.launch(**quiet)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens the page at an address. Each call is another browser, with its own cookies."""
    visits = []

    def start(address, viewport=LAPTOP, is_opened=True):
        context = browser.new_context(viewport=viewport)
        context.set_default_timeout(PATIENCE_MS)
        visits.append(Visit(context, address))
        return visits[-1].open() if is_opened else visits[-1]

    yield start
    for each in visits:
        each.page.context.close()
    assert [fault for each in visits for fault in each.faults] == []


@pytest.fixture
def app(server, visit):
    """The demo with its worker, as on a first visit but for its history."""
    parts = {name: {} for name in PARTS}
    httpx.post(f"{server.address}studio/call/remember", json={"parts": parts}, trust_env=False).raise_for_status()
    return visit(server.address)


@pytest.fixture
def cards(monkeypatch):
    """A machine that seems to be online, with two cards, whose free memory a test may change."""
    both = [copy.copy(card) for card in CARDS]
    imitate(monkeypatch, both)
    monkeypatch.setattr("backends.engine.devices.ram.usable_bytes", lambda: 24 * GIB)
    monkeypatch.setattr("backends.store.hub_cache.free_bytes", lambda: 500 * GIB)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return both


@pytest.fixture
def studio(tmp_path, monkeypatch, cards):
    """With no worker, so that jobs stay in the queue and nothing is downloaded."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    monkeypatch.setattr(Studio, "_has_real_video_model", lambda _: True)
    return Studio(Home(tmp_path / "home"), MemoryOptions())


@pytest.fixture
def serve():
    """Serves a studio in this process, in place of the one before, and returns its address."""
    from ui.web.page import launch

    served = []

    def start(studio):
        if served:
            served.pop().close(verbose=False)
        served.append(launch(studio, Access(), None, open_browser=False)[0])
        return served[-1].local_url

    yield start
    for each in served:
        each.close(verbose=False)


@pytest.fixture
def idle(studio, serve, visit):
    """The page of the studio that has no worker."""
    return visit(serve(studio))
