"""The page's start beside a bare Gradio app's; in a browser, a verdict's time, history's, and an idle tab's cost.

python -m benchmarks.page [--rounds N]

It needs requirements-dev.txt, and Chromium or Playwright's own browser.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psutil
from playwright.sync_api import Locator, ViewportSize, expect, sync_playwright

import shoehorn
from backends.jobs.queue.database import Queue
from backends.store.home import Home
from tests.support.page import LAPTOP, Visit

ROOT = Path(__file__).parents[1]
BARE = """
import sys, gradio as gr
gr.Interface(str, "text", "text", analytics_enabled=False, flagging_mode="never").launch(server_port=int(sys.argv[1]))
"""
# From the user's input to the frame in which an element shows something else, on the browser's own clock.
WATCH = """(element, event) => { window.took = new Promise((resolve) => {
    const before = element.textContent;
    let start;
    document.addEventListener(event, (input) => { start = input.timeStamp; }, {capture: true, once: true});
    const observer = new MutationObserver(() => {
        if (start === undefined || element.textContent === before) return;
        observer.disconnect();
        requestAnimationFrame(() => resolve(performance.now() - start));
    });
    observer.observe(element, {childList: true, characterData: true, subtree: true});
}); }"""
JOBS = 10_000
IDLE_SECONDS = 30
PAUSE_SECONDS = 0.9
"""Between changes. The panel's figures for the change before may still be on their way."""


def answers(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/")
        return connection.getresponse().status == 200
    return False


@dataclass(frozen=True)
class Started:
    """An app that serves its page."""

    port: int
    seconds: float
    """Until it did."""
    process: psutil.Process
    home: Home


@contextmanager
def started(is_bare: bool) -> Iterator[Started]:
    """With a new home folder."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        words = ["-c", BARE, str(port)] if is_bare else ["app.py", "--no-browser", "--home", home, "--port", str(port)]
        environment = os.environ | {"NO_PROXY": "127.0.0.1,localhost", "GRADIO_ANALYTICS_ENABLED": "False"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        start = time.perf_counter()
        process = psutil.Popen([sys.executable, *words], cwd=ROOT, env=environment, **quiet)
        try:
            while not answers(port):
                if process.poll() is not None:
                    raise SystemExit(f"The app ended with status {process.returncode}. Start it by hand to see why.")
                time.sleep(0.02)
            yield Started(port, time.perf_counter() - start, process, Home(Path(home)))
        finally:
            process.terminate()
            process.wait()


def compare_starts(rounds: int) -> None:
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(rounds):
        for is_bare, taken in seconds.items():
            with started(is_bare) as app:
                taken.append(app.seconds)
    bare, ours = map(statistics.median, seconds.values())
    print(f"start: bare Gradio {bare:.2f} s, Shoehorn {ours:.2f} s, ratio {ours / bare:.2f} (medians of {rounds})")


def report(name: str, shown: Locator, event: str, change: Callable[[str], object], values: Sequence[str]) -> None:
    """Times each change until `shown` follows it."""
    taken = []
    for value in values:
        time.sleep(PAUSE_SECONDS)
        shown.evaluate(WATCH, event)
        change(value)
        taken.append(float(shown.page.evaluate("() => window.took")))
    print(f"{name}: median {statistics.median(taken):.0f} ms, {min(taken):.0f} to {max(taken):.0f}", flush=True)


def time_verdicts(app: Visit, rounds: int) -> None:
    """For the model that is slowest to plan."""
    app.model("A14B (text)")
    app.fill(prompt="a fox")
    app.choose("Preset", "6 GB")
    expect(app.verdict).to_contain_text("of 5.0 GiB")
    changes = {
        "Preset": ("12 GB", "8 GB"),
        "Size": ("720p", "480p"),
        "Offload": ("None", "Auto"),
        "Quantization": ("FP8", "Auto"),
    }
    for group, choices in changes.items():
        report(f"verdict after {group}", app.verdict, "click", partial(app.choose, group), choices * rounds)


def time_history(app: Visit, home: Home, rounds: int) -> None:
    """Each job has a request and a result of the usual size. They have no files, so no thumbnail is made."""
    request = shoehorn.plan({"model": "wan22-t2v-a14b", "prompt": "-"}, preset="8gb").to_json()["request"]
    queue = Queue(home.database)
    queue.set_switch("paused", True)
    with queue.held_open():
        for number in range(JOBS):
            asked = request | {"prompt": f"a fox in the snow at dawn, seen from afar, take {number}", "seed": number}
            queue.finish(queue.add(asked, {}), "done", {"request": asked, "outputs": ["video.mp4"], "-": "-" * 2000})
    queue.set_switch("paused", False)
    app.tab("Queue and history")
    expect(app.page.locator(".toolbar")).to_contain_text(f"{JOBS:,} jobs")

    def turn_to(number: str) -> None:
        app.field("Page").fill(number)
        app.field("Page").press("Enter")

    gallery = app.page.locator("#gallery")
    report("a page of history", gallery, "keydown", turn_to, ("100", "209", "1") * rounds)
    report("a search", gallery, "input", app.field("Search").fill, ("take 77", "snow dawn") * rounds)


def measure_idling(app: Visit, process: psutil.Process) -> None:
    """The whole server, with its supervisor, while one tab is open and in view."""
    app.tab("Image / Video")
    time.sleep(5)
    process.cpu_percent()
    time.sleep(IDLE_SECONDS)
    print(f"idle: the server takes {process.cpu_percent():.1f}% of a core")


def main() -> None:
    """Prints each figure as it is measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    compare_starts(rounds)
    expect.set_options(timeout=60_000)
    with started(is_bare=False) as served, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        app = Visit(
            browser.new_context(viewport=ViewportSize(width=LAPTOP["width"], height=LAPTOP["height"])),
            f"http://127.0.0.1:{served.port}/",
        ).open()
        time_verdicts(app, rounds)
        time_history(app, served.home, rounds)
        measure_idling(app, served.process)
        print(f"torch is loaded in the page: {any('torch_cpu' in each.path for each in served.process.memory_maps())}")


if __name__ == "__main__":
    main()
