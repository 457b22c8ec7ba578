"""The studio in a browser tab, driven by the words that a user sees."""

import re
from dataclasses import asdict

from playwright.sync_api import expect

from backends.engine.planning.options import MemoryOptions
from backends.jobs.queue.job import Memo

LAPTOP = {"width": 1366, "height": 768}
PHONE = {"width": 390, "height": 800}


class Visit:
    """It fails the test if the page's script raises an error, or asks another host for anything."""

    def __init__(self, context, address):
        self.address = address
        self.page = context.new_page()
        self.faults = []
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("request", self._note_stranger)
        self.verdict = self.page.locator("#verdict")
        self.answer = self.page.locator("#answer")
        self.stage = self.page.locator("#stage")
        self.actions = self.page.locator("#actions")
        self.notices = self.page.locator(".notices")
        self.dialog = self.page.get_by_role("dialog")

    def _note_stranger(self, request):
        if not request.url.startswith((self.address, "data:", "blob:")):
            self.faults.append(request.url)

    def open(self):
        self.page.goto(self.address)
        expect(self.page.get_by_role("tab", name="Models")).to_be_visible()
        return self

    def tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def click(self, name, within=None):
        self.button(name, within).click()

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def choose(self, group, choice):
        self.choice(group, choice).check()

    def choice(self, group, choice):
        groups = self.page.get_by_role("radiogroup", name=group, exact=True)
        return groups.or_(self.page.get_by_role("group", name=group, exact=True)).get_by_label(choice, exact=True)

    def unfold(self, label):
        fold = self.page.locator("details").filter(has=self.page.locator(f'> summary > span:text-is("{label}")'))
        if fold.get_attribute("open") is None:
            fold.locator("> summary").click()

    def fill(self, fold=None, **fields):
        """By the fields' paths, with "__" for a dot."""
        if fold:
            self.unfold(fold)
        for path, value in fields.items():
            self.page.locator(f'[id="field-{path.replace("__", ".")}"]').fill(str(value))

    def model(self, label):
        self.page.get_by_role("button", name="Model:").click()
        self.page.get_by_role("group", name="Models").get_by_role("button", name=label).click()
        expect(self.page.get_by_role("button", name="Model:")).to_contain_text(label)

    def add(self, label, path):
        self.field(label).set_input_files(path)
        expect(self.button(f"Remove {label}")).to_be_visible()

    def press(self, name=None):
        """Returns the number of the job that it queues."""
        (self.button(name) if name else self.page.locator("#launch")).click()
        expect(self.answer).to_contain_text("Queued as job")
        return int(re.search(r"\d+", self.answer.inner_text())[0])

    def make(self, name=None):
        """Presses the button, and waits for the result."""
        job = self.press(name)
        expect(self.page.get_by_role("region", name=f"Job {job}", exact=True)).to_contain_text("made in")
        return job

    def video_facts(self, selector="#stage video"):
        """The width, height and seconds of each video, once it plays."""
        videos = self.page.locator(selector)
        expect(videos.first).to_be_visible()
        ready = """async (video) => {
            while (video.readyState < 2) await new Promise((resolve) => setTimeout(resolve, 50));
            return [video.videoWidth, video.videoHeight, video.duration];
        }"""
        return [video.evaluate(ready) for video in videos.all()]

    def download(self, name):
        with self.page.expect_download() as started:
            self.page.get_by_role("link", name=name, exact=True).click()
        return started.value


def add_job(studio, prompt, status=None, error=None, model="starter", seconds=None, **fields):
    """Straight into the queue. With a status, it has ended."""
    request = studio.parse({"model": model, "prompt": prompt} | fields).model_dump(mode="json")
    job = studio.queue.add(request, asdict(MemoryOptions()), Memo(seconds=seconds))
    if status:
        studio.queue.finish(job, status, error=error)
    return job
