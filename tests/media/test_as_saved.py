"""Text, paths, pictures and video as people's tools save them give the clean file's result."""

import json
import os
import struct
import unicodedata

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms

from backends.adapters import parse_request
from backends.adapters.paths import PathAllowlist, locate, restricted_to
from backends.errors import BadInput
from backends.files import MAX_JSON_DEPTH, read_json_object, read_text
from backends.media import decoding
from backends.media.footage import open_footage
from backends.media.images import image_size, open_image
from backends.media.video import Sound, extract_sound, write_frames
from backends.media.video_input import end_frames
from tests.support.media import ffmpeg

COLOURS = np.uint8([[(200, 60, 50), (60, 170, 80)], [(50, 70, 190), (128, 128, 128)]])
QUARTERS = COLOURS.repeat(16, 0).repeat(24, 1)
HDR = "zscale=tin=bt709:pin=bt709:min=bt709:t={}:p=bt2020:m=bt2020nc:npl=203,format=yuv420p10le"
OPEN_GROUPS = ("-x264-params", "keyint=10:open-gop=1:b-adapt=0:scenecut=0")


def assert_quarters(frame, size=(48, 32), colours=COLOURS):
    frame = np.asarray(frame)
    assert frame.shape[1::-1] == size
    assert np.abs(frame[8::16, 12::24].astype(int) - colours).max() <= 6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_in_any_unicode(tmp_path, encoding):
    (tmp_path / "a").write_text('\n{"a":\n"雨"}', encoding, newline="\r\n")
    assert (read_text(tmp_path / "a", 99), read_json_object(tmp_path / "a")) == ('\n{"a":\n"雨"}', {"a": "雨"})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"a": "é"}'.encode("cp1252"), "not UTF-8"),
        (b'{"a": 1, "b": 2, "b": 3}', '"b" twice'),
        (b'// mine\n{"a": 1}', "line 1.*at '// mine"),
        (b'{"a": "C:\\Users"}', "Write paths with /"),
        (b'{"a":' + b"[" * MAX_JSON_DEPTH + b"]" * MAX_JSON_DEPTH + b"}", "nested too deeply"),
        (b" " * 100, "over the limit"),
    ],
)
def test_json_that_cannot_be_understood_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(BadInput, match=words):
        read_json_object(tmp_path / "a", 99)


def test_paths_written_on_another_system(tmp_path):
    photo = tmp_path / "Fotos" / unicodedata.normalize("NFD", "Café 雨.JPG")
    photo.parent.mkdir()
    photo.touch()
    assert locate(' "fotos\\café 雨.jpg" ', tmp_path).samefile(photo)
    with restricted_to(PathAllowlist([tmp_path], ())):
        assert locate("fotos/café 雨.jpg", tmp_path).name == "café 雨.jpg"
    bad = {json.loads('"C:\\new\\test.png"'): "Write paths with /", "caf\udce9.png": "not named in UTF-8"}
    for path, words in (bad | ({} if os.name == "nt" else {"a" * 300: "too long"})).items():
        with pytest.raises(BadInput, match=f'"image" .*{words}'):
            parse_request({"model": "wan22-ti2v-5b", "prompt": "a", "image": path}, tmp_path)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff"])
def test_every_exif_orientation(tmp_path, suffix):
    turned = QUARTERS.transpose(1, 0, 2)
    stored = [QUARTERS, QUARTERS[:, ::-1], QUARTERS[::-1, ::-1], QUARTERS[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(tmp_path / f"a{suffix}", exif=exif, **{"quality": 98} if suffix == ".jpg" else {})
        assert_quarters(open_image(tmp_path / f"a{suffix}"))


def test_a_damaged_tag_beside_the_orientation_is_ignored(tmp_path):
    entries = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc", 0)  # Text where a ratio belongs.
    Image.fromarray(np.rot90(QUARTERS)).save(tmp_path / "a.png", exif=b"Exif\0\0II*\0\x08\0\0\0" + entries)
    assert_quarters(open_image(tmp_path / "a.png"))


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    swapped = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    for mode in ("RGB", "RGBA"):
        Image.fromarray(QUARTERS[..., ::-1]).convert(mode).save(tmp_path / "a.png", icc_profile=swapped)
        assert_quarters(open_image(tmp_path / "a.png"))
    Image.fromarray(QUARTERS).save(tmp_path / "a.png", icc_profile=swapped[:99])
    assert_quarters(open_image(tmp_path / "a.png"))


def test_pictures_that_would_be_misread_are_refused(tmp_path):
    Image.fromarray(np.full((4, 4), 0.4, np.float32)).save(tmp_path / "float.tiff")
    assert open_image(tmp_path / "float.tiff").getpixel((0, 0)) == (102, 102, 102)
    Image.fromarray(np.full((4, 4), 80, np.float32)).save(tmp_path / "metres.tiff")
    Image.new("1", (900, 2)).save(tmp_path / "sliver.png")
    Image.new("1", (11_000, 11_000)).save(tmp_path / "vast.png")
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    cases = {"metres.tiff": "80 to 80", "sliver.png": "20 to 1", "vast.png": "120 mega", "phone.heic": "as PNG or JPEG"}
    for name, words in cases.items():
        for reader in (image_size, open_footage):
            with pytest.raises(BadInput, match=f"{name}.*{words}"):
                reader(tmp_path / name, "image")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write_frames([QUARTERS] * 30, tmp_path_factory.mktemp("clean"), "h264", 10)


@pytest.mark.parametrize(
    ("name", "steps", "count"),
    [
        ("10-bit.mov", [("-pix_fmt", "yuv422p10le")], 30),
        ("hlg.mov", [("-vf", HDR.format("arib-std-b67"))], 30),
        ("pq.mkv", [("-vf", HDR.format("smpte2084"))], 30),
        ("wide pixels 雨 100%d.MP4", [("-vf", "scale=24:32,setsar=2")], 30),
        ("phone.mov", [("-vf", "transpose=1"), ("-display_rotation", 90)], 30),
        ("cut.mp4", [OPEN_GROUPS, ("-ss", 1.3)], 17),
        ("a.gif", [("-vf", "split[a][b];[a]palettegen[p];[b][p]paletteuse")], 30),
        ("raw.h264", [("-c", "copy")], 30),
    ],
)
def test_video_for_transfer_and_for_cosmos_3(clean, tmp_path, name, steps, count):
    """A second step copies the stream, with those options for its input."""
    path = ffmpeg("-i", clean, *steps[0], tmp_path / name)
    for options in steps[1:]:
        path = ffmpeg(*options, "-i", path, "-c", "copy", tmp_path / f"copy {name}")
    footage = open_footage(path, "video")
    assert (len(footage), footage.rate, footage.has_sound) == (count, pytest.approx(10), False)
    for frame in (*footage.frames([0, count - 1]), *end_frames(path, 5, "last", "video")):
        assert_quarters(frame)


def test_odd_sides_and_transparency(clean, tmp_path):
    clear = "format=rgba,crop=47:31:0:0,geq=r='r(X,Y)':g='g(X,Y)':b='b(X,Y)':a='255*gt(X,23)'"
    path, expected = ffmpeg("-i", clean, "-vf", clear, "-c:v", "png", tmp_path / "a.mov"), COLOURS.copy()
    expected[:, 0] = 255
    assert_quarters(end_frames(path, 1, "first", "video")[0], (47, 31), expected)


@pytest.mark.parametrize("suffix", [".webp", ".png", ".gif"])
def test_an_animated_picture_is_a_video(tmp_path, suffix):
    first, *others = (Image.new("RGB", (8, 8), (grey,) * 3) for grey in (0, 50, 100))
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=others, duration=[100, 300, 100], lossless=True)
    footage = open_footage(tmp_path / f"a{suffix}", "video")
    assert [frame.max() for frame in footage.frames(footage.resampled(10, 0, None))] == [0, 50, 50, 50, 100]
    assert [np.max(frame) for frame in end_frames(footage.path, 2, "last", "video")] == [50, 100]


def test_sound_that_starts_late_stays_in_step_and_unusable_sound_is_known_at_once(clean, tmp_path):
    tone = ("-f", "lavfi", "-i", "sine=d=2", "-c:v", "copy", "-c:a", "pcm_s16le")
    late = ffmpeg("-i", clean, "-itsoffset", 1, *tone, tmp_path / "late.mkv")
    wave, rate = soundfile.read(extract_sound(Sound(late, 0, 3), tmp_path / "sound.wav"))
    assert wave.nonzero()[0][0] / rate == pytest.approx(1, abs=0.01)
    many = ffmpeg("-i", clean, *tone, "-af", "pan=10c|c0=c0", tmp_path / "many.mkv")
    assert [open_footage(path, "video").has_sound for path in (late, many)] == [True, False]


def test_a_video_past_a_limit_is_refused_before_it_is_decoded(clean, monkeypatch):
    monkeypatch.setattr(decoding, "_running", None)
    monkeypatch.setattr(decoding, "MAX_FRAMES", 29)
    with pytest.raises(BadInput, match="limit of 29 frames"):
        decoding.open_stream(clean).times()
    for pixels in (100, 48 * 32 - 1):
        monkeypatch.setattr(decoding, "MAX_PIXELS", pixels)
        with pytest.raises(BadInput, match="megapixels a frame"):
            decoding.open_stream(clean)
