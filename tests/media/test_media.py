import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

from backends.errors import JobFailed
from backends.media import video
from backends.media.images import image_size, load_image

COLOURS = [(220, 30, 30), (30, 200, 60), (20, 40, 230), (128, 128, 128), (250, 250, 250)]


def frames(width=112, height=48):
    return (np.full((height, width, 3), colour, np.uint8) for colour in COLOURS)


@pytest.mark.parametrize(("video_format", "codec"), [("h264", "h264"), ("h265", "hevc")])
def test_mp4_has_the_stated_size_rate_length_and_colours(tmp_path, video_format, codec):
    path = video.write_frames(frames(), tmp_path / "-视频: out", video_format, 24)
    reader = imageio_ffmpeg.read_frames(str(path))
    facts = next(reader)
    assert (facts["codec"], facts["size"], facts["fps"]) == (codec, (112, 48), 24)
    assert facts["pix_fmt"].startswith("yuv420p")
    decoded = np.array([np.frombuffer(frame, np.uint8).reshape(-1, 3).mean(0) for frame in reader])
    assert np.abs(decoded - COLOURS).max() < 4


@pytest.mark.parametrize("video_format", ["h264", "png"])
def test_a_failure_leaves_the_earlier_result_and_nothing_else(tmp_path, video_format):
    path = video.write_frames(frames(), tmp_path, video_format, 16)
    before = {entry: entry.is_file() and entry.read_bytes() for entry in tmp_path.rglob("*")}

    def failing():
        yield from frames(64, 32)
        raise KeyError

    with pytest.raises(KeyError):
        video.write_frames(failing(), tmp_path, video_format, 16)
    assert {entry: entry.is_file() and entry.read_bytes() for entry in tmp_path.rglob("*")} == before
    assert path in before


def test_ffmpegs_complaint_reaches_the_user(tmp_path, monkeypatch):
    monkeypatch.setitem(video.CODECS, "h264", ("-c:v", "no_such_codec"))
    with pytest.raises(JobFailed, match="no_such_codec"):
        video.write_frames((np.zeros((512, 512, 3), np.uint8) for _ in range(50)), tmp_path, "h264", 16)


def test_frames_do_not_pile_up(tmp_path, monkeypatch):
    written, ahead = [], []
    monkeypatch.setattr(video, "write_png", lambda _, path, tag: written.append(path))
    source = (ahead.append(index - len(written)) or np.zeros((2, 2, 3), np.uint8) for index in range(200))
    video.write_frames(source, tmp_path, "png", 16)
    assert len(written) == 200
    assert max(ahead) <= video.WAITING_FRAMES


def test_a_png_folder_holds_this_runs_frames_and_spares_other_files(tmp_path):
    video.write_frames(frames(), tmp_path, "png", 16)
    folder = video.write_frames(list(frames())[:2], tmp_path, "png", 16)
    assert sorted(entry.name for entry in folder.iterdir()) == ["00000.png", "00001.png"]
    (folder / "notes.txt").write_text("mine")
    assert video.write_frames(frames(), tmp_path, "png", 16) == tmp_path / "frames-2"
    assert (folder / "notes.txt").exists()


def test_pictures_as_people_have_them(tmp_path):
    grey = Image.new("L", (40, 20), 100)
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.JPG", exif=exif)
    grey.convert("CMYK").save(tmp_path / "print.tiff")
    grey.convert("P").save(tmp_path / "palette.gif")
    grey.save(tmp_path / "web.png", "WEBP", lossless=True)
    Image.fromarray(np.full((20, 40), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    Image.new("RGBA", (40, 20), (0, 0, 0, 155)).save(tmp_path / "alpha.png")
    for path in tmp_path.iterdir():
        assert image_size(path, "image") == (40, 20)
        assert np.abs(np.array(load_image(path, (16, 16), crop=True), int) - 100).max() <= 1, path
