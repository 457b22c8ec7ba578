"""Presets, the GPU picker and the one-click fix, in a real browser, on a machine that seems to have two cards."""

import re

import pytest
from playwright.sync_api import expect

from backends.engine.planning.options import MemoryOptions
from backends.jobs.queue.database import WorkerUsage
from backends.jobs.queue.studio import Studio
from backends.store.home import Home
from backends.units import GIB
from tests.support.nvml import imitate
from tests.support.processes import wait_until
from ui.web.page import STYLE, build_page


@pytest.fixture
def studio(tmp_path, monkeypatch):
    imitate(monkeypatch)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "uploads"))
    monkeypatch.setattr("backends.engine.devices.ram.usable_bytes", lambda: 24 * GIB)
    monkeypatch.setattr(Studio, "_has_real_video_model", lambda _: True)
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets/torn.toml").write_text("version =")
    return Studio(Home(tmp_path), MemoryOptions())


@pytest.fixture
def page(browser, studio):
    """At a phone's width, and with no worker, so that jobs stay in the queue."""
    app = build_page(studio)
    _, address, _ = app.launch(prevent_thread_lock=True, quiet=True, css=STYLE, ssr_mode=False, run_history=False)
    tab = browser.new_page(viewport={"width": 390, "height": 800})
    tab.goto(address)
    yield tab
    tab.close()
    app.close(verbose=False)


def test_presets_cards_and_fixes_reach_the_verdict_and_the_queue(page, studio):
    verdict, short, fix = (page.locator(name) for name in ("#verdict", "#video-verdict", "#video-verdict-fix"))
    width, frames = (page.locator(f"#{name} input") for name in ("width", "frames"))

    def choose(label, option):
        page.get_by_label(label, exact=True).click()
        page.get_by_role("option", name=option).click()

    expect(verdict).to_contain_text("of 4.9 GiB")
    expect(page.get_by_label("8 GB")).to_be_checked()
    expect(page.locator("#recipe input")).to_have_value("lightning")
    expect(page.locator("#preset-message")).to_contain_text("torn.toml is damaged")
    expect(page.get_by_role("tab", name="Models")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    frames.fill("161")
    choose("GPU", "RTX <1>")
    expect(verdict).to_contain_text("of 22.5 GiB")
    expect(page.locator("#vram")).to_contain_text("VRAM 0.0 of 24.0")
    expect(width).to_have_attribute("placeholder", "1280")
    expect(frames).to_have_value("161")

    page.get_by_label("6 GB", exact=True).check()
    page.get_by_label("Fastest").check()
    page.get_by_text("Memory settings").click()
    choose("Offload", "none")
    page.locator("#compare input").check()
    expect(short).to_contain_text("Does not fit")
    expect(verdict.locator(".gauge.over").first).to_be_visible()
    expect(fix).to_have_text("Use offload auto")
    cells = page.locator("#memory-comparison tr", has_text="int8").locator("td")
    expect(cells).to_contain_text(["int8", "no fit", "no fit", *[re.compile(r"\d (min|h)$")] * 2])
    page.locator("#compare input").uncheck()
    page.locator("#budget input").fill("2.5")
    expect(fix).to_have_text(re.compile(r"Use offload auto and \d"))
    fix.click()
    expect(short).to_contain_text(re.compile(r"Fits.* of 2\.5 GiB"))
    expect(fix).to_be_hidden()

    page.locator("#preset-name input").fill("Mine")
    page.get_by_role("button", name="Save preset").click()
    expect(page.get_by_label("Mine")).to_be_checked()
    saved = studio.presets.get("mine")
    assert (saved.options, saved.defaults["music"]["max_minutes"]) == (MemoryOptions("6gb", budget_gib=2.5), 4)
    page.get_by_label("12 GB").check()
    expect(verdict).to_contain_text("of 11.0 GiB")
    choose("Model", "5B")
    expect(page.locator("#recipe input")).to_have_value("official")
    expect(verdict).to_contain_text("passes: 61 of 100 skipped")
    at_fastest = short.inner_text()
    page.get_by_label("Exact").check()
    expect(verdict).not_to_contain_text("skipped")
    assert short.inner_text() != at_fastest
    page.get_by_label("Mine").check()
    expect(verdict).to_contain_text("of 2.5 GiB")
    expect(page.get_by_label("Fastest")).to_be_checked()
    expect(page.get_by_label("Model", exact=True)).to_have_value(re.compile("5B"))

    choose("Model", "A14B (text)")
    page.locator("#prompt textarea").fill("a fox")
    page.get_by_role("button", name="Generate").click()
    job = wait_until(studio.queue.claim, 60)
    assert [job.options[name] for name in ("preset", "budget_gib", "device")] == ["6gb", 2.5, "cuda:1"]
    assert (saved.defaults["video"] | {"speed": "fastest"}).items() <= job.request.items()
    studio.queue.publish(usage := WorkerUsage("RTX <1>", True, 24 * GIB, GIB, 0, device="cuda:1"))
    assert [studio.worker_on(device) for device in (None, "cuda:1")] == [None, usage]

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete preset").click()
    expect(verdict).to_contain_text("of 22.5 GiB")
    assert not saved.path.exists()
