"""The Video to Video tab, in a real browser, with a worker."""

import json

from playwright.sync_api import expect

from backends.media.video import write_frames
from tests.support.transfer import moving_blocks


def newest_requests(server, count):
    paths = sorted(server.home.glob("outputs/*/result.json"))[-count:]
    return [json.loads(path.read_text("utf-8"))["request"] for path in paths]


def test_a_clip_is_previewed_restyled_and_compared(app, server, estimators, tmp_path):
    app.tab("Video to Video")
    expect(app.verdict).to_contain_text("Add the source")
    app.add("Source", write_frames(moving_blocks(20, (96, 64)), tmp_path, "h264", 12, name="路 1"))
    app.fill(prompt="a wet road")
    app.fill("Pixels, frames and timing", width=48)
    expect(app.choice("Resolution", "256")).not_to_be_checked()
    app.fill("Sampling", steps=1, chunk_frames=21)
    app.field("Frame to preview").fill("20")
    app.click("Preview the controls")
    expect(app.answer).to_contain_text("the result has 20 frames")
    app.field("Frame to preview").fill("11")
    app.click("Preview the controls")
    expect(app.stage.locator("figcaption")).to_have_text(["Source", "Edges"])
    app.unfold("Your own weights")
    app.unfold("Estimators")
    app.fill(estimators__depth=estimators["depth"])
    app.field("Depth").check()
    app.click("Preview the controls")
    expect(app.stage.locator("figcaption")).to_have_text(["Edges", "Depth"])

    app.make()
    expect(app.actions).to_contain_text("1.7 s at 12 fps")  # All 20 frames.
    assert app.video_facts()[0][0] == 48
    app.choose("Show", "Beside the source")
    assert app.video_facts()[0][0] == 96
    expect(app.choice("Show", "Depth")).to_be_attached()

    app.field("Depth").first.uncheck()
    app.unfold("Compare settings")
    app.field("Vary").select_option(label="Edges: Weight")
    app.field("Values to compare").fill("0,2; 0.5, 1")
    app.click("Compare")
    videos = app.stage.locator("video")
    expect(videos).to_have_count(3)
    expect(app.stage).to_contain_text("Edges, Weight 0,2")
    assert len({video.bounding_box()["y"] for video in videos.all()}) == 1
    assert all(video.evaluate("(video) => video.muted") for video in videos.all())
    requests = newest_requests(server, 3)
    assert [request["controls"]["edge"]["weight"] for request in requests] == [0.2, 0.5, 1]
    assert len({request["seed"] for request in requests}) == 1


def test_wan_restyles_a_folder_of_clips_and_a_bad_one_is_noticed_from_another_tab(app, server, tmp_path):
    for name in ("a", "c"):
        write_frames(moving_blocks(5, (64, 64)), tmp_path, "h264", 8, name=name)
    (tmp_path / "b.mp4").write_bytes(b"not a video")
    (tmp_path / "c.txt").write_text("a blue square moving up")
    app.tab("Video to Video")
    app.model("Starter")
    app.fill(prompt="a red circle moving left", strength="0,3")
    app.unfold("A whole folder of clips")
    app.field("Folder of clips").fill(f'"{tmp_path}"')
    app.click("Queue all")
    expect(app.answer).to_contain_text("Queued 3 jobs")
    app.tab("Music")
    expect(app.notices).to_contain_text("failed in Video to Video")
    expect(app.stage).not_to_contain_text("failed")
    app.click("Show", app.notices)
    expect(app.stage).to_contain_text("b.mp4")
    expect(app.stage.locator("video")).to_have_count(2)
    app.click("c", app.stage)
    expect(app.actions).to_contain_text("a blue square moving up")
    made = [(request["prompt"], request["strength"]) for request in newest_requests(server, 2)]
    assert made == [("a red circle moving left", 0.3), ("a blue square moving up", 0.3)]
