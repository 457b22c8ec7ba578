"""The queue and the gallery, in a real browser, with a network that drops and many tabs."""

import csv
import zipfile

from gradio_client import Client
from playwright.sync_api import expect

from backends.jobs.queue.database import Queue
from backends.store.home import Home
from tests.support.page import PHONE, Visit, add_job
from tests.support.processes import wait_until
from tests.support.transfer import transfer_request
from tests.support.yue2 import song_request

HIDDEN_UNTIL_SHOWN = """
Object.defineProperty(document, "visibilityState", {get: () => sessionStorage.shown ? "visible" : "hidden"});
"""


def test_pause_reorder_search_compare_reuse_and_delete(app, server, ask, yue2, transfer, pictures):
    client = Client(server.address, verbose=False, analytics_enabled=False)
    home = Home(server.home)
    queue = Queue(home.database)
    page = app.page

    def choose(words):
        app.tab("Queue and history")
        app.field("Search").fill(words)
        expect(page.locator("#gallery .card")).to_have_count(1)
        page.locator("#gallery").get_by_text(words).click()
        expect(app.actions).to_contain_text(words)

    app.tab("Queue and history")
    app.click("Pause")
    wait_until(lambda: queue.switch("paused"))
    requests = [ask(prompt="=first 100%", frames=1, steps=1), ask(prompt="second", frames=5, steps=2, format="h264")]
    requests += [
        song_request(yue2.folder, style="third", speed="fast"),
        transfer_request(transfer, pictures["image"], prompt="fourth", steps=1),
    ]
    requests[3]["controls"] = {"vis": {"weight": 0.35, "mask": pictures["image"]}}
    jobs = [client.predict(request, api_name="/submit") for request in requests]
    expect(page.locator("#queue")).to_contain_text("4 jobs · about")
    app.click(f"Put back job {jobs[0]}")
    wait_until(lambda: queue.queued(1)[0].id == jobs[1])
    app.click("Resume")
    wait_until(lambda: queue.current() is None)
    assert [job.id for job in reversed(queue.ended("", 4))] == [jobs[1], jobs[0], *jobs[2:]]

    for job in jobs[:2]:
        app.field(f"Choose job {job}").check()
    names = zipfile.ZipFile(app.download("Download them").path()).namelist()
    assert names == [f"first-100-{jobs[0]}.png", f"second-{jobs[1]}.mp4"]
    choose("second")
    app.click("Keep to compare")
    choose("100%")
    expect(page.locator("#viewer tr", has_text="Steps")).to_have_text("Steps21")
    app.click("Stop comparing")
    choose("third")
    app.click("Use these settings")
    expect(app.field("Lyrics")).to_have_value("[Verse]\nla 星")
    app.choose("Preset", "6 GB")  # Its four minutes must not replace what was restored.
    assert queue.get(app.make()).result["request"] == queue.get(jobs[2]).result["request"]

    app.tab("Queue and history")
    page.get_by_label("Take the settings").set_input_files(home.output_of(jobs[3]) / "frames/00000.png")
    expect(app.field("Prompt")).to_have_value("fourth")
    assert queue.get(app.make()).result["request"] == queue.get(jobs[3]).result["request"]

    choose("second")
    app.click("Delete", app.actions)
    app.click("Delete", app.dialog)
    expect(page.locator("#gallery .card")).to_have_count(0)
    assert not home.output_of(jobs[1]).exists()
    with open(app.download("Export as CSV").path(), encoding="utf-8-sig", newline="") as file:
        prompts = {int(row["job"]): row["prompt"] for row in csv.DictReader(file)}
    assert (prompts[jobs[0]], jobs[1] in prompts) == ("'=first 100%", False)
    client.close()


def test_every_job_can_be_reached_and_a_double_click_removes_one(studio, serve, visit):
    oldest = add_job(studio, "Un Éléphant", "failed", error='The field "guidance_2" was too high.')
    for number in range(100):
        add_job(studio, f"clip {number}", "cancelled")
    waiting = [add_job(studio, f"waiting {number}", seconds=60) for number in range(60)]
    app = visit(serve(studio), PHONE)
    page, cards = app.page, app.page.locator("#gallery .card")
    app.tab("Queue and history")
    expect(page.locator("#queue li")).to_have_count(60)
    expect(page.locator("#queue")).to_contain_text("60 jobs · about 60 min left")
    app.button(f"Remove job {waiting[55]}").dblclick(delay=150)
    expect(page.locator("#queue li")).to_have_count(59)
    expect(page.locator("#queue:focus-within")).to_have_count(1)

    app.field("Page").fill("3")
    app.field("Page").press("Enter")
    expect(cards.last).to_contain_text("“Low-noise guidance” was too high.")
    assert page.locator("#tab").evaluate("(tab) => tab.scrollWidth") == PHONE["width"]
    app.field("Search").fill("elephant")
    expect(cards).to_have_count(1)
    cards.click()
    studio.queue.finish(studio.queue.claim().id, "cancelled")
    expect(page.locator("#queue li")).to_have_count(58)
    app.click("Favourite", page.get_by_role("region", name=f"Job {oldest}", exact=True))  # It is still the one.
    app.field("Search").fill("")
    app.click("Favourites")
    expect(cards).to_have_count(1)
    app.click("Favourites")

    app.field("Outcome").select_option("cancelled")
    expect(page.locator(".toolbar")).to_contain_text("102 jobs")
    app.click("Choose this page")
    app.click("Delete them")
    app.click("Delete", app.dialog)
    expect(page.locator(".toolbar")).to_contain_text("54 jobs")
    assert studio.queue.waiting() == 58


def test_a_job_outlives_a_dropped_network_a_reload_and_eight_tabs(app, server, ask):
    client = Client(server.address, verbose=False, analytics_enabled=False)
    context = app.page.context
    # As in a real browser, a tab does not poll until it is looked at. Here all eight then are.
    context.add_init_script(HIDDEN_UNTIL_SHOWN)
    others = [Visit(context, server.address).open() for _ in range(7)]
    job = client.predict(ask(prompt="patient", steps=1000), api_name="/submit")
    for each in (app, *others):
        each.page.evaluate("() => { sessionStorage.shown = true; }")
    expect(others[-1].actions).to_contain_text("patient")
    for other in others:
        other.page.close()
    app.page.reload()
    expect(app.stage).to_contain_text("of 1000")
    context.set_offline(True)
    expect(app.page.get_by_role("alert")).to_contain_text("does not answer")
    client.predict(job, api_name="/cancel")
    wait_until(lambda: client.predict(job, api_name="/status")["status"] == "cancelled")
    context.set_offline(False)
    expect(app.stage).to_contain_text("was cancelled")
    expect(app.page.get_by_role("alert")).to_have_count(0)
    client.close()
