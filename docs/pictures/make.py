"""Takes the manual's pictures of the page: `python -m docs.pictures.make`.

Every result in them is the starter's, made on this machine. Nothing is downloaded. It needs requirements-dev.txt, and
Chromium or Playwright's own browser.
"""

import io
import shutil
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import Locator, expect, sync_playwright

from benchmarks.page import started
from tests.support.files import write_header_only
from tests.support.page import LAPTOP, Visit

FOLDER = Path(__file__).parent
WIDTH = 960
ANIMATION_FRAME_MS = 140
FOX = "A red fox trots through fresh snow at sunrise, its breath steaming. The camera follows at its side."
SCORE = """X:1
M:4/4
L:1/8
Q:1/4=88
K:G
V:Vocal
"G"D2 G2 G2 AB|"C"c2 B2 A4|"Em"B2 G2 E2 G2|"D"A6 z2|
"G"D2 G2 G2 AB|"C"e2 d2 c4|"D"B2 A2 F2 A2|"G"G8|
"""


def screen(app: Visit, width: int = WIDTH) -> Image.Image:
    """The whole window, scaled down."""
    picture = Image.open(io.BytesIO(app.page.screenshot())).convert("RGB")
    picture.thumbnail((width, width), Image.Resampling.LANCZOS)
    return picture


def save(app: Visit, name: str, part: Locator | None = None, width: int = WIDTH) -> None:
    """Once the panel has its figures and the notices are gone."""
    app.page.mouse.move(0, 0)
    time.sleep(1)
    expect(app.page.locator(".stale")).to_have_count(0)
    for close in app.button("Dismiss").all():
        close.click()
    picture = Image.open(io.BytesIO(part.screenshot())) if part else screen(app, width)
    picture.save(FOLDER / f"{name}.webp", quality=80, method=6)


def animate(app: Visit) -> None:
    """A film from its prompts to its result, quicker than it happens."""
    frames: list[Image.Image] = []

    def film(count: int) -> None:
        frames.extend(screen(app) for _ in range(count))

    def write(box: Locator, text: str) -> None:
        for count in range(1, len(text.split()) + 1):
            box.fill(" ".join(text.split()[:count]))
            film(1)

    film(3)
    write(app.field("Prompt"), "a red circle moving right")
    app.click("Add shots")
    write(app.field("Prompt of shot 2"), "a red circle moving left")
    app.click("Add a shot")
    write(app.field("Prompt of shot 3"), "a red circle moving right")
    film(3)
    app.press()
    film(2)
    expect(app.page.get_by_alt_text("Preview")).to_be_visible()
    before = len(frames)
    while not app.stage.locator("video").count():
        film(1)
    working = frames[before:]
    frames[before:] = working[:: max(1, len(working) // 14)]
    [(_, _, seconds)] = app.video_facts()
    seek = """(video, seconds) => new Promise((done) => {
        video.pause();
        Object.assign(video, {controls: false, onseeked: done, currentTime: seconds});
    })"""
    for step in range(round(1000 * seconds / ANIMATION_FRAME_MS)):
        app.stage.locator("video").evaluate(seek, step * ANIMATION_FRAME_MS / 1000)
        film(1)
    options = {"save_all": True, "append_images": frames[1:], "duration": ANIMATION_FRAME_MS, "loop": 0}
    frames[0].save(FOLDER / "at-work.webp", quality=82, method=4, minimize_size=True, **options)


def videos(app: Visit, folder: Path) -> None:
    """The first clips, a film, and what a real model would take."""
    save(app, "install")
    app.fill(seed=3)
    for prompt in ("a yellow triangle moving right", "a green circle moving down", "a blue square moving up"):
        app.fill(prompt=prompt)
        app.make()
        app.download("Download").save_as(folder / f"{prompt.split()[1]}.mp4")
        (folder / f"{prompt.split()[1]}.txt").write_text(prompt)
    save(app, "first-video")
    app.fill(prompt="")
    animate(app)
    app.stage.locator("video").evaluate("(video) => { video.currentTime = 1; }")
    save(app, "longer-film")

    app.click("Reset the form")
    app.model("A14B (text)")
    app.fill(prompt=FOX)
    save(app, "page", width=LAPTOP["width"])
    app.choose("Offload", "None")
    expect(app.button("Use offload auto")).to_be_visible()
    save(app, "problems", app.page.locator(".launch"))
    app.click("Use offload auto")


def own_models(app: Visit, folder: Path) -> None:
    """The LoRAs are headers without weights."""
    shapes = {"diffusion_model.blocks.0.self_attn.q.lora_A.weight": (32, 5120)}
    shapes["diffusion_model.blocks.0.self_attn.q.lora_B.weight"] = (5120, 32)
    for name, words in {"ink_wash": "ink wash painting", "orbit_camera": "the camera orbits, 360"}.items():
        for expert in ("high", "low"):
            metadata = {"modelspec.trigger_phrase": words}
            write_header_only(folder / f"{name}_{expert}_noise.safetensors", shapes, metadata=metadata)
    app.tab("Models")
    app.field("Folder of weights").fill(str(folder))
    app.click("Add")
    expect(app.notices).to_contain_text("Found")
    app.click("Dismiss")
    app.tab("Image / Video")
    app.unfold("LoRAs")
    app.click("Add a LoRA")
    app.button("Use").first.click()
    save(app, "own-models", app.dialog)
    app.click("Close")


def camera(app: Visit, folder: Path) -> None:
    """The form of a camera path."""
    app.model("Cosmos 3 Nano")
    app.click("Go without")
    app.fill(prompt="A grey wall")
    Image.new("RGB", (832, 480), "grey").save(folder / "wall.png")
    app.add("First frame", folder / "wall.png")
    app.field("Camera path or actions").check()
    app.field("Camera path").select_option(index=1)
    app.page.locator(".fields").evaluate("(fields) => fields.querySelector('.folds').scrollIntoView()")
    save(app, "camera")


def reworking(app: Visit, folder: Path) -> None:
    """The Video to Video tab's three jobs."""
    app.click("Restyle", app.actions)
    app.model("Cosmos Transfer")
    app.choose("Resolution", "256")
    app.unfold("More for Edges")
    app.choose("Threshold", "Very low")
    app.click("Preview the controls")
    expect(app.stage).to_contain_text("Edges")
    save(app, "restyle")

    app.model("Finish")
    app.fill(finish__fps=32, finish__height=256)
    app.choose("Smoothing method", "Optical flow")
    app.choose("Upscaling method", "Lanczos")
    app.make()
    app.page.locator(".fields").evaluate("(fields) => fields.scrollTo(0, 0)")
    save(app, "finish")

    app.model("Starter")
    app.unfold("A whole folder of clips")
    app.field("Folder of clips").fill(str(folder))
    app.click("Queue all")
    expect(app.stage.locator("video")).to_have_count(3)
    app.field("Folder of clips").fill("D:\\clips")
    save(app, "dataset")


def songs(app: Visit) -> None:
    """The score editor."""
    app.tab("Music")
    app.page.locator(".example").first.click()
    app.click("Write or paste one")
    app.field("The score's text").fill(SCORE)
    expect(app.page.locator(".notation svg")).to_be_visible()
    app.page.locator(".fields").evaluate("(fields) => fields.scrollTo(0, 0)")
    save(app, "songs")


def main() -> None:
    """Writes them beside this file."""
    expect.set_options(timeout=120_000)
    with started(is_bare=False) as app_process, sync_playwright() as playwright, tempfile.TemporaryDirectory() as root:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport=LAPTOP, color_scheme="dark")
        app = Visit(context, f"http://127.0.0.1:{app_process.port}/").open()
        clips = Path(root, "clips")
        loras = Path(root, "loras")
        loras.mkdir()
        app.choose("Preset", "8 GB")
        videos(app, clips)
        own_models(app, loras)
        camera(app, Path(root))
        reworking(app, clips)
        songs(app)


if __name__ == "__main__":
    main()
