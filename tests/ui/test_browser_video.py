"""The Image / Video tab, in a real browser, with a worker."""

import json
import re
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from backends.store.home import Home

LEFT = "a red circle moving left"


def result_of(server, job):
    return json.loads((Home(server.home).output_of(job) / "result.json").read_text("utf-8"))


def test_a_prompt_becomes_a_playable_video(app, server):
    prompt = "**a red fox**: <img src=x onerror=alert(1)>\nruns?"
    expect(app.page.locator("#demo")).to_contain_text("only noise")
    app.model("Wan 2.2 5B")
    app.fill(prompt=prompt, seed=2**62 + 1)
    app.fill("Pixels, frames and timing", frames=16)
    expect(app.page.locator("#panel")).to_contain_text("17 frames, not 16")
    expect(app.page.locator("#vram")).to_contain_text("RAM")
    job = app.make()
    assert app.video_facts() == [[96, 64, pytest.approx(17 / 24, abs=0.01)]]
    expect(app.actions).to_contain_text(prompt)
    expect(app.actions).to_contain_text(f"seed {2**62 + 1}")
    assert app.download("Download").suggested_filename == f"a-red-fox-img-src-x-onerror-alert-1-runs-{job}.mp4"

    app.page.reload()
    assert len(app.video_facts()) == 1
    app.tab("Music")
    expect(app.page.locator("video")).to_have_count(0)  # So nothing out of view can make sound.
    if sys.platform == "linux":
        assert "libtorch" not in Path(f"/proc/{server.pid}/maps").read_text()


def test_a_refusal_then_progress_preview_and_cancel_then_an_image_that_is_animated(app):
    app.fill(prompt=LEFT)
    app.fill("Your own weights", checkpoint="./no <b>such</b> folder")
    app.click("Generate")
    expect(app.answer).to_contain_text("no <b>such</b> folder does not exist")
    app.fill(checkpoint="")
    expect(app.answer).to_be_empty()
    app.fill("Sampling", steps=1000)
    job = app.press()
    expect(app.stage).to_contain_text(re.compile("of 1000.*left"))
    preview = app.page.request.get(app.page.get_by_alt_text("Preview").get_attribute("src"))
    assert b"acTL" in preview.body()  # It is an animated PNG.
    app.click("Cancel")
    expect(app.stage).to_contain_text(f"Job {job} was cancelled")

    app.fill(steps=2)
    app.choose("Make", "Image")
    app.make()
    expect(app.stage.locator("img")).to_have_js_property("naturalWidth", 64)
    app.click("Animate")
    expect(app.button("Remove First frame")).to_be_visible()
    expect(app.page.get_by_role("button", name="Model:")).to_contain_text("Starter")
    expect(app.verdict).to_contain_text("Fits")
    expect(app.verdict).not_to_contain_text("download")


def test_first_and_last_frame_with_the_panels_settings_which_come_back(app, server, pictures, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.effect_noise((96, 48), 60).convert("RGB").save(tmp_path / "手机 photo.JPG", exif=exif)
    app.choose("Preset", "8 GB")
    app.model("A14B (image)")
    app.choose("Offload", "Disk")
    app.choose("Quantization", "Int8")
    expect(app.field("Recipe")).to_have_value("lightning")
    app.fill(prompt="the snow")
    app.fill("Pixels, frames and timing", frames=5, width=32)
    app.fill("Sampling", guidance="1,5")
    app.unfold("Output")
    app.choose("Video format", "PNG frames")
    app.add("First frame", tmp_path / "手机 photo.JPG")
    app.add("Last frame", pictures["last_image"])
    expect(app.field("Height")).to_have_attribute("placeholder", "64")
    job = app.make()
    result = result_of(server, job)
    assert (result["plan"]["offload"], result["plan"]["quantization"]) == ("disk", "int8")
    assert [result["request"][name] for name in ("recipe", "guidance")] == ["lightning", 1.5]
    assert result["request"]["last_image"]
    assert app.video_facts()[0][:2] == [32, 64]  # Frames play, and come as one archive.
    assert len(zipfile.ZipFile(app.download("Download").path()).namelist()) == 5

    app.click("Reset the form")
    app.choose("Quantization", "Auto")
    app.click("Use these settings")
    expect(app.choice("Quantization", "Int8")).to_be_checked()
    again = app.make()
    assert result_of(server, again)["request"] == result["request"]

    app.click("Reset the form")
    app.click("Reset the form")  # The form before it could still be brought back.
    for number in (again, job):
        app.page.get_by_role("button", name=f"Job {number},").click()
        app.click("Delete", app.page.get_by_role("region", name=f"Job {number}", exact=True))
        app.click("Delete", app.dialog)
        expect(app.page.get_by_role("button", name=f"Job {number},")).to_have_count(0)
    expect(app.stage.locator(f"video[src*='job/{job}/']")).to_have_count(0)
    photo = (tmp_path / "手机 photo.JPG").read_bytes()
    copies = [path for path in server.home.rglob("*.[jJ][pP][gG]") if path.read_bytes() == photo]
    assert (copies, Home(server.home).output_of(job).exists()) == ([], False)


def test_a_film_is_written_on_the_storyboard_retaken_and_finished(app, server):
    app.fill(prompt=LEFT, seconds=3)
    app.fill("Sampling", steps=2)
    app.click("Make it 2 shots")
    app.click("Add a shot")
    app.click("Remove shot 3")
    app.field("Prompt of shot 1").fill("a red circle moving up")
    app.click("Move shot 1 later")
    app.click("Edit shot 2")
    app.dialog.get_by_label("Start a new scene").check()
    app.click("Done")
    film = result_of(server, app.make())
    assert [shot["prompt"] for shot in film["shots"]] == [LEFT, "a red circle moving up"]
    assert film["request"]["shots"][1]["cut"]
    expect(app.page.locator(".shot img").last).to_have_js_property("complete", True)

    retake = result_of(server, app.make("Retake shot 2"))
    assert [shot["kept"] for shot in retake["shots"]] == [True, False]

    app.click("Restyle", app.actions)
    expect(app.page.get_by_role("button", name="Model:")).to_contain_text("Starter")
    expect(app.verdict).to_contain_text("Fits")
    app.tab("Image / Video")
    app.click("Finish", app.actions)
    app.fill(finish__fps="29,97", finish__height=128)
    app.field("Smoothing method").get_by_label("Optical flow").check()
    app.field("Upscaling method").get_by_label("Lanczos").check()
    app.unfold("Output")
    app.choose("Video format", "MP4 (H.265)")
    app.make()
    expect(app.actions).to_contain_text("at 29.97 fps")
    assert app.video_facts()[0][:2] == [128, 128]
    assert app.download("Download").suggested_filename.startswith("a-red-circle-moving-left-")


def test_cosmos_makes_a_clip_with_sound_and_plots_a_camera_path(app, pictures):
    app.model("Cosmos 3 Nano")
    app.fill(prompt="a robot")
    app.fill("Pixels, frames and timing", frames=25)
    app.field("With sound").check()
    app.make()
    heard = """async (video) => {
        video.muted = false;
        await video.play();
        while (!video.webkitAudioDecodedByteCount) await new Promise((resolve) => setTimeout(resolve, 50));
    }"""
    app.stage.locator("video").evaluate(heard)

    app.field("With sound").uncheck()
    app.fill(frames=9)
    app.add("First frame", pictures["image"])
    app.field("Camera path or actions").check()
    app.field("Camera path").select_option(index=1)
    app.make()
    expect(app.stage.get_by_role("group", name="Actions").locator("polyline").first).to_be_attached()
