"""The Video to Video tab, in a real browser."""

import json

from playwright.sync_api import expect

from backends.media.video import write_frames
from tests.support.transfer import moving_blocks

SIZES = "(selector) => [...document.querySelectorAll(selector)].map(video => video.readyState >= 2 && video.videoWidth)"


def test_a_clip_is_previewed_restyled_and_swept(page, server, transfer, estimators, tmp_path):
    def click(name):
        page.get_by_role("button", name=name).click()

    def wait_for_videos(selector, widths):
        page.wait_for_function(f"(selector) => String(({SIZES})(selector)) == String({widths})", arg=selector)

    page.get_by_role("tab", name="Video to Video").click()
    expect(page.locator("#verdict")).to_contain_text("Add a video")
    expect(page.get_by_text("fights a change of lighting")).to_be_visible()
    page.locator("#source input[type=file]").set_input_files(
        write_frames(moving_blocks(12, (96, 64)), tmp_path, "h264", 12, name="路 1")
    )
    expect(page.locator("#verdict")).to_contain_text("Downloads 22.9 GB")
    for section in (
        "Compare settings",
        "Prepare the source",
        "Style, sampling and chunks",
        "Your own Transfer weights",
    ):
        page.get_by_text(section).click()
    fields = {"checkpoint": transfer, "prompt": "a wet road", "width": 48, "steps": 1, "chunk_frames": 9}
    for name, value in fields.items():
        page.locator(f"#transfer-{name}").get_by_role("textbox").fill(str(value))
    page.locator("#estimator-depth").get_by_role("textbox").fill(estimators["depth"])
    page.get_by_label("Depth", exact=True).check()
    page.get_by_label("Frame to preview").fill("12")
    click("Preview the controls")
    expect(page.locator("#transfer-refusal")).to_contain_text("the result has 12 frames")
    page.get_by_label("Frame to preview").fill("11")
    click("Preview the controls")
    expect(page.locator("#controls")).to_contain_text("Edges")
    expect(page.locator("#controls")).to_contain_text("Depth")

    click("Restyle")
    expect(page.locator("#transfer-summary")).to_contain_text("12 frames at 12 a second")
    wait_for_videos("#comparison video", [96])
    expect(page.locator("#transfer-files")).to_contain_text("control_depth")

    page.get_by_label("Vary").click()
    page.get_by_role("option", name="Weight of Edges").click()
    page.locator("#sweep-values").get_by_role("textbox").fill("0.2, 1")
    click("Run the sweep")
    wait_for_videos("#sweep video", [48, 48])
    expect(page.locator("#sweep")).to_contain_text("Weight of Edges 0.2")
    requests = [
        json.loads(path.read_text("utf-8"))["request"]
        for path in sorted(server.home.glob("outputs/*/result.json"))[-2:]
    ]
    assert [request["controls"]["edge"]["weight"] for request in requests] == [0.2, 1]
    assert requests[0]["seed"] == requests[1]["seed"]
