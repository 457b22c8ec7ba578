"""`python app.py`, and a real browser to open it in."""

import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import Error, expect, sync_playwright

from tests.support.hub import serving_hub
from tests.support.processes import APP, wait_until

expect.set_options(timeout=90_000)


@pytest.fixture(scope="package")
def hub():
    with serving_hub() as served:
        yield served
    assert served.strays == []  # With its telemetry on, the hub's client asks for more than files.


@pytest.fixture(scope="package")
def server(tmp_path_factory, hub):
    home = tmp_path_factory.mktemp("home")
    downloads = {
        "HF_HOME": str(home / "hf"),
        "HF_HUB_CACHE": str(home / "hf/hub"),
        "HF_TOKEN_PATH": str(home / "hf/token"),
    }
    yield from serving(
        home, **downloads, HF_ENDPOINT=hub.address, HF_HUB_OFFLINE="0", HF_TOKEN="", HUGGING_FACE_HUB_TOKEN=""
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
def page(browser, server):
    tab, requested = browser.new_page(viewport={"width": 1400, "height": 1000}), []
    tab.set_default_timeout(90_000)
    tab.on("request", lambda request: requested.append(request.url))
    tab.goto(server.address)
    expect(tab.locator("#verdict")).not_to_be_empty()
    yield tab
    tab.close()
    assert [url for url in requested if not url.startswith((server.address, "data:", "blob:"))] == []
