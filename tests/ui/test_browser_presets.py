"""Presets, the panel and the verdict's cures, in a real browser, on a machine that seems to have two cards."""

import re

from playwright.sync_api import expect

from backends.engine.planning.options import MemoryOptions
from backends.jobs import guardrail_setup
from backends.jobs.queue.database import WorkerUsage
from backends.units import GIB
from tests.support.page import PHONE
from tests.support.processes import wait_until


def test_presets_cards_and_fixes_reach_the_verdict_and_the_queue(studio, serve, visit):
    (studio.home.root / "presets").mkdir()
    (studio.home.root / "presets/torn.toml").write_text("version =")
    app = visit(serve(studio), PHONE)
    page, verdict, panel = app.page, app.verdict, app.page.locator("#panel")
    expect(verdict).to_contain_text("of 4.9 GiB")
    expect(app.choice("Preset", "8 GB")).to_be_checked()
    expect(app.field("Recipe")).to_have_value("lightning")
    app.unfold("Budget and your presets")
    expect(panel).to_contain_text("torn.toml is damaged")
    expect(page.get_by_role("tab", name="Models")).to_be_in_viewport()
    expect(page.locator("#launch")).to_be_in_viewport(ratio=1)
    assert page.locator("#tab").evaluate("(tab) => tab.scrollWidth") == PHONE["width"]

    app.fill(prompt="a fox")
    app.fill("Pixels, frames and timing", frames=161)
    app.field("GPU").select_option("cuda:1")
    expect(verdict).to_contain_text("of 22.5 GiB")
    expect(page.locator("#vram")).to_contain_text("0.0 of 24.0 GiB")
    expect(app.field("Width")).to_have_attribute("placeholder", "1280")
    expect(app.field("Frames")).to_have_value("161")

    app.choose("Preset", "6 GB")
    app.choose("Speed", "Fastest")
    app.choose("Offload", "None")
    expect(verdict).to_contain_text("Does not fit")
    expect(page.locator(".phases .over").first).to_be_visible()
    expect(app.button("Use offload auto")).to_be_visible()
    effects = page.get_by_role("group", name="Offload").locator(".figure")
    takes_time = re.compile(r"GiB\d.* (min|h)$")
    expect(effects).to_have_text([takes_time, "no fit", "no fit", takes_time, takes_time])
    app.field("VRAM budget").fill("2,5")
    verdict.get_by_role("button", name=re.compile(r"Use offload auto and \d")).click()
    expect(verdict).to_contain_text(re.compile(r"Fits.* of 2\.5 GiB"))

    app.fill("Sampling", guidance=1.5)
    app.field("Name of the preset").fill("Mine")
    app.click("Save preset")
    expect(app.notices.get_by_text("Saved as Mine.")).to_be_in_viewport()
    expect(app.choice("Preset", "Mine")).to_be_checked()
    saved = studio.presets.get("mine")
    assert (saved.options, saved.defaults["music"]["max_minutes"]) == (MemoryOptions("6gb", budget_gib=2.5), 4)
    app.choose("Preset", "12 GB")
    expect(verdict).to_contain_text("of 11.0 GiB")
    app.model("5B")
    app.choose("Recipe", "Official")
    expect(panel).to_contain_text("61 of the model's 100 runs are skipped")
    expect(page.get_by_role("group", name="Speed").locator(".figure").nth(2)).to_contain_text(re.compile(r"−\d+%"))
    app.choose("Speed", "Exact")
    expect(panel).not_to_contain_text("skipped")
    app.choose("Preset", "Mine")
    expect(verdict).to_contain_text("of 2.5 GiB")
    expect(app.choice("Speed", "Fastest")).to_be_checked()
    expect(page.get_by_role("button", name="Model:")).to_contain_text("A14B (text)")

    app.button("Generate").dblclick()
    expect(app.answer).to_have_text("Queued as job 1.")
    job = studio.queue.claim()
    assert [job.options[name] for name in ("preset", "budget_gib", "device")] == ["6gb", 2.5, "cuda:1"]
    assert (
        saved.defaults["video"] | {"speed": "fastest", "guidance": 1.5, "prompt": "a fox"}
    ).items() <= job.request.items()
    assert studio.queue.waiting() == 0
    studio.queue.publish(usage := WorkerUsage("RTX <1>", True, 24 * GIB, GIB, 0, device="cuda:1"))
    assert [studio.worker_on(device) for device in (None, "cuda:1")] == [None, usage]

    app.click("Delete preset")
    app.click("Delete", app.dialog)
    expect(verdict).to_contain_text("of 22.5 GiB")
    assert not saved.path.exists()


def test_the_verdict_follows_the_card_and_the_queue_by_itself(idle, studio, cards):
    idle.fill(prompt="a fox")
    expect(idle.verdict).to_have_class(re.compile("good"))
    cards[0].free = GIB
    expect(idle.verdict).to_contain_text(re.compile("Does not fit.*Other programs hold 7.0 GiB"))
    expect(idle.page.locator("#vram polygon.others")).to_be_attached()
    cards[0].free = 7 * GIB
    expect(idle.verdict).to_have_class(re.compile("good"))

    idle.press()
    idle.click("Free the card")
    expect(idle.verdict).to_contain_text("the queue is paused")
    expect(idle.stage).to_contain_text("The queue is paused")
    idle.click("Resume the queue", idle.verdict)
    expect(idle.verdict).to_have_class(re.compile("good"))
    assert not studio.queue.switch("paused")


def test_the_guardrail_is_asked_about_once_and_installed_from_the_verdict(idle, studio, monkeypatch):
    installs = []
    monkeypatch.setattr(guardrail_setup, "install", installs.append)
    monkeypatch.setattr(guardrail_setup, "state", lambda: guardrail_setup.State(bool(installs), 1, has_token=False))
    idle.model("Cosmos 3 Nano")
    idle.fill(prompt="a robot")
    expect(idle.verdict).to_contain_text(re.compile("Use NVIDIA's guardrail.*pixelates faces"))
    idle.click("Generate")
    expect(idle.answer).to_contain_text("guardrail")
    idle.click("Use it")
    expect(idle.verdict).to_have_class(re.compile("bad"))
    idle.click("Install the guardrail")
    wait_until(lambda: installs, 30)
    expect(idle.verdict).to_contain_text("The guardrail is locked")
    idle.click("Go without")
    idle.choose("Preset", "12 GB")
    idle.page.reload()
    expect(idle.verdict).to_contain_text("Fits")
    assert studio.queue.get(idle.press()).request["guardrail"] is False


def test_a_laptop_shows_all_that_matters_without_scrolling_and_the_keyboard_is_enough(idle, studio):
    page = idle.page
    for tab, prompt in (("Music", "Style"), ("Video to Video", "Prompt"), ("Image / Video", "Prompt")):
        idle.tab(tab)
        groups = [page.get_by_role("group", name=name) for name in ("Offload", "Quantization")]
        for part in (idle.field(prompt), idle.verdict, page.locator("#launch"), idle.stage, *groups):
            expect(part).to_be_in_viewport(ratio=1)
        others = [page.locator(name).bounding_box() for name in (".asking", "#panel")]
        area = [box["width"] * box["height"] for box in (idle.stage.bounding_box(), *others)]
        assert area[0] > max(area[1:])

    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("tab", name="Models")).to_have_attribute("aria-selected", "true")
    page.keyboard.press("ArrowRight")
    expect(idle.field("Prompt")).to_be_visible()
    for key in ("Tab", "Tab", "Tab", "Enter", "Tab", "Enter", "Tab"):  # The card, the preset, the model; its list.
        page.keyboard.press(key)
    page.keyboard.type("a fox")
    expect(page.get_by_role("button", name="Model:")).to_contain_text("5B")
    page.keyboard.press("Control+Enter")
    job = wait_until(studio.queue.current, 30)
    assert (job.prompt, job.request["model"]) == ("a fox", "wan22-ti2v-5b")
