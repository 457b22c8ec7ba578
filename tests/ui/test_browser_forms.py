"""That the forms forget nothing, and say what is wrong in their own words. In a real browser."""

import re
from pathlib import Path

from playwright.sync_api import expect

from backends.engine.planning.options import MemoryOptions
from backends.jobs.queue.studio import Studio
from tests.support.processes import wait_until

GIVE_FILE = """([kind, bytes]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(bytes)], `${kind}.png`, {type: "image/png"}));
    const pasted = new ClipboardEvent(kind, {clipboardData: data});
    dispatchEvent(kind === "paste" ? pasted : new DragEvent(kind, {dataTransfer: data}));
}"""


def test_forms_uploads_and_settings_outlive_a_restart_and_can_be_reset(idle, studio, serve, visit, pictures):
    idle.model("5B")
    idle.fill(prompt="a fox", seconds="2,5")
    idle.add("First frame", pictures["image"])
    idle.choose("Shape", "9:16")
    idle.choose("Preset", "6 GB")
    idle.choose("Speed", "Fast")
    idle.choose("Offload", "Disk")
    idle.fill("Budget and your presets", budget=4)
    idle.tab("Music")
    idle.fill(style="folk")
    wait_until(lambda: '"style": "folk"' in studio.page_state.text(), 30)
    idle.page.close()
    studio.page_state.flush()

    restarted = Studio(studio.home, MemoryOptions())
    app = visit(serve(restarted))
    expect(app.field("Style")).to_have_value("folk")
    app.tab("Image / Video")
    expect(app.page.locator(".drop img")).to_have_js_property("complete", True)
    job = restarted.queue.get(app.press())
    wanted = {"prompt": "a fox", "speed": "fast", "width": 704, "height": 1280, "frames": 61}
    assert wanted.items() <= job.request.items()
    assert job.request["image"]
    assert [job.options[name] for name in ("preset", "offload", "budget_gib")] == ["6gb", "disk", 4]

    app.click("Reset the form")
    expect(app.field("Prompt")).to_have_value("")
    app.click("Undo")
    expect(app.field("Prompt")).to_have_value("a fox")
    app.click("Reset these settings")
    expect(app.choice("Offload", "Auto")).to_be_checked()


def test_bad_input_is_named_beside_its_control_until_it_is_mended(idle, pictures, tmp_path):
    page = idle.page
    png = Path(pictures["image"]).read_bytes()
    idle.model("A14B (image)")
    idle.fill(prompt="a fox")
    expect(idle.verdict).to_contain_text(re.compile(r"Add the first frame.*about \d+ min"))
    expect(page.get_by_role("radiogroup", name="Make")).to_have_count(0)
    for name, content in (
        ("photo.heic", b"\0\0\0\x18ftypheic" + bytes(40)),
        ("cut.png", png[:99]),
    ):
        (tmp_path / name).write_bytes(content)
        idle.field("First frame").set_input_files(tmp_path / name)
        expect(idle.verdict).to_contain_text(re.compile(f"Cannot run yet{name}"))
        expect(idle.verdict).not_to_contain_text(str(tmp_path))
        expect(page.locator('[data-path="image"] .problem')).to_contain_text(name)
    for kind in ("paste", "drop"):
        page.evaluate(GIVE_FILE, [kind, list(png)])
        expect(page.locator('[data-path="image"]')).to_contain_text(f"{kind}.png")
    expect(idle.verdict).to_contain_text("Fits")

    idle.fill("Sampling", steps="2,5")
    page.get_by_text("Sampling", exact=True).click()
    idle.click("Show me")
    expect(idle.field("Steps")).to_be_focused()
    expect(page.locator('[data-path="steps"]')).to_contain_text("“Steps” is 2.5. It must be a whole number.")
    idle.click("Generate")
    expect(idle.answer).to_be_in_viewport()
    idle.fill(steps="")
    expect(idle.verdict).to_contain_text("Fits")
    expect(page.locator(".asking .bad")).to_have_count(0)
