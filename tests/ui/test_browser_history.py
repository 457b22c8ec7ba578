"""The queue and the gallery, in a real browser, with a network that drops and many tabs."""

import csv
import json

import numpy as np
from gradio_client import Client
from playwright.sync_api import expect

from backends.jobs.queue.database import Queue
from backends.media.images import write_png
from backends.store.home import Home
from tests.support.processes import wait_until
from tests.support.transfer import transfer_request
from tests.support.yue2 import song_request

HIDDEN_UNTIL_SHOWN = """
Object.defineProperty(document, "visibilityState", {get: () => sessionStorage.shown ? "visible" : "hidden"});
"""


def test_pause_reorder_search_compare_reuse_and_delete(page, server, ask, yue2, transfer, pictures):
    client, queue = Client(server.address, verbose=False, analytics_enabled=False), Queue(Home(server.home).database)

    def click(name):
        page.get_by_role("button", name=name, exact=True).click()

    def choose(words):
        page.get_by_role("tab", name="Queue and history").click()
        page.locator("#search").get_by_role("textbox").fill(words)
        expect(page.locator("#gallery img")).to_have_count(1)
        page.locator("#gallery").get_by_text(words).click()
        expect(page.locator("#chosen")).to_contain_text(words)

    page.get_by_role("tab", name="Queue and history").click()
    click("Pause the queue")
    wait_until(lambda: queue.switch("paused"))
    requests = [ask(prompt="=first 100%", frames=1, steps=1), ask(prompt="second", frames=5, steps=2, format="h264")]
    requests += [
        song_request(yue2.folder, style="third", speed="fast"),
        transfer_request(transfer, pictures["image"], prompt="fourth", steps=1),
    ]
    requests[3]["controls"] = {"vis": {"weight": 0.35, "mask": pictures["image"]}}
    jobs = [client.predict(request, api_name="/submit") for request in requests]
    expect(page.locator("#queue-status")).to_contain_text("Paused")
    expect(page.locator("#waiting input")).to_have_value(f"1. Job {jobs[0]} · =first 100%")
    click("Later")
    wait_until(lambda: queue.queued(1)[0].id == jobs[1])
    click("Resume the queue")
    wait_until(lambda: queue.current() is None)
    assert [job.id for job in reversed(queue.ended("", 4))] == [jobs[1], jobs[0], *jobs[2:]]

    choose("second")
    click("Keep to compare")
    choose("100%")
    expect(page.locator("#kept")).to_contain_text("steps: 2 here, 1 in the other")
    click("Send to Image / Video")
    expect(page.locator("#image img")).to_be_visible()
    choose("third")
    click("Use these settings")
    expect(page.locator("#lyrics textarea")).to_have_value("[Verse]\nla 星")
    page.get_by_label("6 GB", exact=True).check()  # Its four minutes must not replace what was restored.
    expect(page.locator("#verdict")).to_contain_text("of 5.0 GiB")
    click("Make a song")
    wait_until(lambda: queue.newest().id > jobs[3] and queue.current() is None)
    assert queue.newest().result["request"] == queue.get(jobs[2]).result["request"]

    page.get_by_role("tab", name="Queue and history").click()
    page.locator("#dropped input[type=file]").set_input_files(Home(server.home).output_of(jobs[3]) / "frames/00000.png")
    expect(page.locator("#transfer-prompt textarea")).to_have_value("fourth")
    expect(page.get_by_text("Not restored")).to_have_count(0)
    click("Restyle")
    wait_until(lambda: queue.newest().id > jobs[3] + 1 and queue.current() is None)
    assert queue.newest().result["request"] == queue.get(jobs[3]).result["request"] | {"compare_source": True}

    choose("second")
    page.once("dialog", lambda dialog: dialog.accept())
    click("Delete")
    expect(page.locator("#gallery img")).to_have_count(0)
    assert not Home(server.home).output_of(jobs[1]).exists()
    click("Export as CSV")
    with page.expect_download() as download:
        page.locator("#exported a").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        prompts = {int(row["job"]): row["prompt"] for row in csv.DictReader(file)}
    assert (prompts[jobs[0]], jobs[1] in prompts) == ("'=first 100%", False)
    client.close()


def test_restoring_names_what_the_form_cannot_hold(page, tmp_path, pictures):
    """A picture from outside the home folder is not the page's to show."""
    picture, loras = str(pictures["image"]), [{"path": "a.safetensors"}] * 5
    restyling = {"model": "cosmos-transfer25", "video": picture, "shift": 2, "max_frames": 9, "style_frame": 0}
    cases = {
        "image, LoRAs after the first 4": {"model": "wan22-ti2v-5b", "prompt": "a", "image": picture, "loras": loras},
        "video, video_keep": {"model": "cosmos3-nano", "prompt": "a", "video": picture, "video_keep": "first"},
        "max_frames, style_frame, the mask of vis": restyling | {"controls": {"vis": {"mask": picture}}},
    }
    for names, request in cases.items():
        write_png(np.zeros((8, 8, 3), np.uint8), tmp_path / "a.png", json.dumps({"version": 1, "request": request}))
        page.reload()
        page.get_by_role("tab", name="Queue and history").click()
        page.locator("#dropped input[type=file]").set_input_files(tmp_path / "a.png")
        expect(page.get_by_text(f"Not restored: {names}.")).to_be_visible()
    page.get_by_role("button", name="Style, sampling and chunks").click()
    expect(page.locator("#transfer-shift").get_by_role("textbox")).to_have_value("2.0")


def test_a_job_outlives_a_dropped_network_a_reload_and_eight_tabs(browser, server, ask):
    client, context = Client(server.address, verbose=False, analytics_enabled=False), browser.new_context()
    # As in a real browser, a tab does not poll until it is looked at. Here all eight then are.
    context.add_init_script(HIDDEN_UNTIL_SHOWN)
    pages = [context.new_page() for _ in range(8)]
    for page in pages:
        page.goto(server.address)
        expect(page.locator("#verdict")).to_contain_text("GiB")
    job, page = client.predict(ask(prompt="patient", steps=1000), api_name="/submit"), pages.pop(0)
    for other in (page, *pages):
        other.evaluate("() => { sessionStorage.shown = true; }")
    expect(pages[-1].locator("#status")).to_contain_text("patient")
    for other in pages:
        other.close()
    page.reload()
    expect(page.locator("#status")).to_contain_text("of 1000")
    context.set_offline(True)
    client.predict(job, api_name="/cancel")
    wait_until(lambda: client.predict(job, api_name="/status")["status"] == "cancelled")
    context.set_offline(False)
    expect(page.locator("#status")).to_have_text("Cancelled")
    context.close()
    client.close()
