"""The Music tab, in a real browser."""

import json
import re

from playwright.sync_api import expect

SCORE = 'X:1\nT:<img src=x onerror="window.ran=1">\nM:4/4\nL:1/8\nK:G\nV:Vocal\n"G"G2 A2 B4|"C"c2 B2 A4|\n'


def test_score_first_then_two_takes_from_the_edited_score(page, server, yue2):
    def click(name):
        page.get_by_role("button", name=name).click()

    page.get_by_role("tab", name="Music").click()
    expect(page.locator("#song-licence")).to_contain_text("non-commercial")
    expect(page.locator("#verdict")).to_contain_text("Downloads 7.8 GB")
    click("Make a song")
    expect(page.locator("#song-refusal")).to_contain_text("try an example")
    click("Try ballad")
    expect(page.locator("#lyrics textarea")).to_have_value(re.compile(r"\[Chorus\]"))
    for section in ("Score, sound and memory", "Sampling of the score", "Your own YuE2 weights"):
        page.get_by_text(section).click()
    fields = {
        "song-checkpoint": yue2.folder,
        "song-seed": 2**62,
        "ode_steps": 1,
        "abc-min_tokens": 5,
        "abc-max_tokens": 5,
    }
    for name, value in fields.items():
        page.locator(f"#{name}").get_by_role("textbox").fill(str(value))
    page.locator("#minutes input[type=number]").fill("0.25")
    page.locator("#takes input[type=number]").fill("2")

    click("Score first")
    expect(page.locator("#score textarea")).to_have_value(re.compile("~"))
    expect(page.locator("#score-notes")).to_contain_text("cut off at 5 tokens")
    page.locator("#score textarea").fill(SCORE)
    expect(page.locator("#notation [data-name=note]")).to_have_count(6)
    expect(page.locator("#notation")).to_contain_text("<img src=x")
    assert page.evaluate("() => window.ran") is None

    click("Render from this score")
    expect(page.locator("#song-status")).to_contain_text("of at most 0:15")
    expect(page.locator("#song-summary")).to_contain_text(f"seed {2**62 + 1}")
    expect(page.locator("#song-summary")).to_contain_text("cut off at 0:15")
    expect(page.locator("#player #duration")).to_have_text("0:15")
    expect(page.locator("#player canvas").first).to_be_visible()
    page.get_by_label("Latest takes").click()
    page.get_by_role("option", name=f"seed {2**62}").click()
    expect(page.locator("#song-summary")).to_contain_text(f"seed {2**62} ")
    assert json.loads(max(server.home.glob("outputs/*/result.json")).read_text("utf-8"))["request"]["abc"] == SCORE
