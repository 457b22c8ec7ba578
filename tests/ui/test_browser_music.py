"""The Music tab, in a real browser, with a worker."""

import json
import re

import numpy as np
import soundfile
from playwright.sync_api import expect

from backends.store.home import Home

SCORE = 'X:1\nT:<img src=x onerror="window.ran=1">\nM:4/4\nL:1/8\nK:G\nV:Vocal\n"G"G2 A2 B4|"C"c2 B2 A4|\n'


def newest_request(server):
    return json.loads(max(server.home.glob("outputs/*/result.json")).read_text("utf-8"))["request"]


def test_score_first_then_takes_from_the_edited_score_then_one_is_redone(app, server):
    page = app.page
    text = app.field("The score's text")
    app.tab("Music")
    expect(page.locator(".small-print")).to_contain_text("non-commercial")
    app.click("Make a song")
    expect(app.answer).to_have_text("Write the style.")
    page.get_by_role("button", name="ballad").click()
    expect(app.field("Lyrics")).to_have_value(re.compile(r"\[Chorus\]"))
    app.fill(seed=2**62, max_minutes="0,1")
    app.click("Score first")
    expect(text).not_to_have_value("")

    text.fill(SCORE.replace("A4|\n", "A3|G8|\n"))
    expect(app.stage).to_contain_text("Bar 2")
    expect(app.verdict).to_contain_text("Bar 2")
    text.fill(SCORE)
    expect(app.verdict).to_contain_text("Fits")
    page.reload()
    expect(text).to_have_value(SCORE)
    expect(page.locator(".notation [data-name=note]")).to_have_count(6)
    expect(page.locator(".notation")).to_contain_text("<img src=x")
    assert page.evaluate("() => window.ran") is None
    app.click("Play the melody")
    app.click("Stop the melody")

    app.field("Takes").select_option("2")
    app.click("Render from this score (2 takes)")
    expect(app.answer).to_contain_text("Queued 2 jobs")
    page.get_by_role("button", name=re.compile("done, Take 1")).click()
    app.click("Play")
    audio = page.locator("audio").element_handle()
    expect(page.get_by_role("button", name=re.compile("done, Take 2"))).to_be_visible()
    assert audio.evaluate("(audio) => audio.isConnected")  # The other take's end has not cut it off.
    expect(app.actions).to_contain_text(f"seed {2**62} ")
    assert (newest_request(server)["abc"], newest_request(server)["seed"]) == (SCORE, 2**62 + 1)

    last_job = Home(server.home).last_job()
    mp3 = app.download("Download as MP3")
    assert (mp3.suggested_filename[-4:], soundfile.info(mp3.path()).format) == (".mp3", "MP3")
    assert Home(server.home).last_job() == last_job

    app.fill(style="something else")
    app.click("Edit its score")
    expect(app.field("Style")).to_have_value(re.compile("ballad"))
    expect(app.field("Longest length")).to_have_value("0.1")
    app.click("Close the score")
    app.field("Moment").fill("2")
    app.button("Reset the form").scroll_into_view_if_needed()
    app.click("Redo from 0:02")
    expect(app.field("Style")).to_be_in_viewport(ratio=1)
    expect(app.field("Keep")).to_have_value("2")
    expect(page.locator("#launch")).to_have_text("Redo the rest")
    app.make()
    assert newest_request(server)["keep_seconds"] == 2

    app.click("Use as soundtrack")
    expect(app.button("Remove Soundtrack")).to_be_in_viewport()


def test_a_covers_transcription_opens_in_the_editor(app, tmp_path):
    soundfile.write(tmp_path / "tune.wav", 0.3 * np.sin(np.arange(72_000) / 9), 24_000)
    app.tab("Music")
    app.fill(style="folk")
    app.add("Song to cover", tmp_path / "tune.wav")
    app.click("Transcribe")
    expect(app.page.locator(".notation [data-name=note]").first).to_be_attached()
    expect(app.button("Remove Song to cover")).to_have_count(0)
    expect(app.button("Render from this score")).to_be_visible()
    expect(app.verdict).to_contain_text("Fits")
