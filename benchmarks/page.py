"""The page's start beside a bare Gradio app's, and the time in a browser from a change to the new verdict.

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil
from playwright.sync_api import Page, expect, sync_playwright

ROOT = Path(__file__).parents[1]
BARE = """
import sys, gradio as gr
gr.Interface(str, "text", "text", analytics_enabled=False, flagging_mode="never").launch(server_port=int(sys.argv[1]))
"""
# From the user's input to the frame that shows another verdict, on the browser's own clock.
WATCH = """(event) => { window.took = new Promise((resolve) => {
    const verdict = document.querySelector("#verdict"), before = verdict.textContent;
    let start;
    document.addEventListener(event, (input) => { start = input.timeStamp; }, {capture: true, once: true});
    const observer = new MutationObserver(() => {
        if (start === undefined || verdict.textContent === before) return;
        observer.disconnect();
        requestAnimationFrame(() => resolve(performance.now() - start));
    });
    observer.observe(verdict, {childList: true, characterData: true, subtree: true});
}); }"""
PAUSE_SECONDS = 0.9
"""Between changes. It is no multiple of the page's tick, so some changes meet one."""


def answers(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/")
        return connection.getresponse().status == 200
    return False


@contextmanager
def started(is_bare: bool) -> Iterator[tuple[int, float, psutil.Process]]:
    """The port, the seconds until it served its page, and the process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        words = ["-c", BARE, str(port)] if is_bare else ["app.py", "--no-browser", "--home", home, "--port", str(port)]
        environment = os.environ | {"NO_PROXY": "127.0.0.1,localhost", "GRADIO_ANALYTICS_ENABLED": "False"}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        start, process = time.perf_counter(), psutil.Popen([sys.executable, *words], cwd=ROOT, env=environment, **quiet)
        try:
            while not answers(port):
                if process.poll() is not None:
                    raise SystemExit(f"The app ended with status {process.returncode}. Start it by hand to see why.")
                time.sleep(0.02)
            yield port, time.perf_counter() - start, process
        finally:
            process.terminate()
            process.wait()


def compare_starts(rounds: int) -> None:
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for _ in range(rounds):
        for is_bare, taken in seconds.items():
            with started(is_bare) as (_, took, _):
                taken.append(took)
    bare, ours = map(statistics.median, seconds.values())
    print(f"start: bare Gradio {bare:.2f} s, Shoehorn {ours:.2f} s, ratio {ours / bare:.2f} (medians of {rounds})")


def time_changes(page: Page, rounds: int) -> None:
    def timed(event: str, act: Callable[[], object]) -> float:
        time.sleep(PAUSE_SECONDS)
        page.evaluate(WATCH, event)
        act()
        return float(page.evaluate("() => window.took"))

    def preset(label: str) -> float:
        return timed("click", page.locator("#preset").get_by_label(label, exact=True).click)

    def size(width: str) -> float:
        return timed("input", lambda: page.locator("#width").get_by_role("textbox").fill(width))

    def dropdown(label: str) -> Callable[[str], float]:
        def choose(option: str) -> float:
            page.get_by_label(label, exact=True).click()
            return timed("mousedown", page.get_by_role("option", name=option).click)

        return choose

    def report(name: str, change: Callable[[str], float], *values: str) -> None:
        taken = [change(value) for value in values * rounds]
        print(f"{name}: median {statistics.median(taken):.0f} ms, {min(taken):.0f} to {max(taken):.0f}", flush=True)

    page.get_by_label("Model", exact=True).click()  # The slowest to plan, where the page opens with the starter.
    page.get_by_role("option", name="A14B (text)").click()
    expect(page.locator("#verdict")).to_contain_text("high noise")
    page.get_by_text("Memory settings").click()
    preset("6 GB")
    report("preset", preset, "12 GB", "8 GB")
    report("size", size, "640", "768")
    report("offload", dropdown("Offload"), "disk", "auto")
    report("quantization", dropdown("Quantization"), "fp8", "auto")
    page.locator("#compare input").check()
    report("size, with the comparison on", size, "640", "768")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    compare_starts(rounds)
    with started(is_bare=False) as (port, _, process), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("#verdict")).to_contain_text("GiB", timeout=60_000)
        time_changes(page, rounds)
        print(f"torch is loaded in the page: {any('torch_cpu' in each.path for each in process.memory_maps())}")


if __name__ == "__main__":
    main()
