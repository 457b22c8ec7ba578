"""Supplied controls, the frame map and the structure score. A job that makes only controls needs no weights."""

import random

import numpy as np
import pytest
from PIL import Image

from backends.adapters.video.controls.frame_map import Placement
from backends.adapters.video.controls.measured import read_values
from backends.adapters.video.controls.structure import StructureScore
from backends.adapters.video.windows import padded_chunk
from backends.errors import BadInput
from backends.media.framing import Framing
from backends.media.video import write_frames
from tests.support.media import ffmpeg
from tests.support.transfer import TRANSFER, moving_blocks, save_frames

NTSC = 30000 / 1001


def controls_of(video, **fields):
    request = {"model": TRANSFER, "stage": "controls", "video": str(video), "format": "png", "width": 48, "height": 32}
    return request | fields


def exported(job, name):
    return np.stack([np.array(Image.open(path)) for path in sorted((job.out / name).iterdir())])


def ramp(folder, seconds, rate):
    """A video whose grey level is 200 times the time."""
    levels = (200 * np.arange(round(seconds * rate)) / rate).round().astype(np.uint8)
    return write_frames(np.broadcast_to(levels[:, None, None, None], (len(levels), 32, 48, 3)), folder, "h264", rate)


def centre_of_marker(frame):
    rows, columns = np.nonzero(frame[:, :, 0] > 16)
    return np.average([columns, rows], axis=1, weights=frame[rows, columns, 0]) + 0.5


@pytest.mark.parametrize("rate", [60, 20])
def test_a_control_at_another_rate_is_matched_by_time(shoehorn, tmp_path, rate):
    source = ramp(tmp_path / "source", 1, NTSC)
    controls = {"depth": {"video": str(ramp(tmp_path / "control", 1, rate))}}
    job = shoehorn.run(controls_of(source, controls=controls, start=0.2))
    shown = exported(job, "control_depth").mean(axis=(1, 2, 3)) / 200
    assert shown == pytest.approx(job.result["frame_map"]["source_time"], abs=0.5 / rate + 0.015)
    assert any("paired by time" in warning for warning in job.result["warnings"])


def test_a_control_that_ends_too_soon_or_has_no_times(shoehorn, tmp_path):
    source = ramp(tmp_path / "source", 1, NTSC)
    with pytest.raises(BadInput, match=r"has 45 frames in 0\.75 seconds"):
        shoehorn.plan(controls_of(source, controls={"depth": {"video": str(ramp(tmp_path / "short", 0.75, 60))}}))
    longer = save_frames(tmp_path / "longer", moving_blocks(60))
    notices = shoehorn.plan(controls_of(source, controls={"edge": {"mask": longer}})).notices
    assert any("60 frames and the source 30" in notice for notice in notices)


@pytest.mark.parametrize(("fit", "source_size"), [("crop", False), ("pad", False), ("crop", True), ("pad", True)])
def test_a_marker_lies_where_the_frame_map_says(shoehorn, tmp_path, fit, source_size):
    """The file is stored on its side, at 29.97 frames a second, and is trimmed and resampled."""
    frames = np.zeros((24, 160, 96, 3), np.uint8)
    centres = np.array([(12 + 3 * index, 56 + 2 * index) for index in range(24)])
    for frame, (x, y) in zip(frames, centres, strict=True):
        frame[y - 4 : y + 4, x - 4 : x + 4] = 255
    stored = write_frames(np.rot90(frames, -1, axes=(1, 2)), tmp_path, "h264", NTSC)
    ffmpeg("-display_rotation", 90, "-i", stored, "-c", "copy", tmp_path / "phone.mp4")
    fields = {"start": 0.1, "end": 0.7, "fps": 10, "width": 64, "height": 64, "fit": fit, "source_size": source_size}
    job = shoehorn.run(controls_of("phone.mp4", controls={"vis": {"strength": "none"}}, **fields))

    found = job.result["frame_map"]
    made = exported(job, "control_vis")
    assert (found["source_size"], found["size"]) == ([96, 160], list(made.shape[2:0:-1]))
    assert found["source_index"] == [3, 6, 9, 12, 15, 18]
    assert found["source_time"] == pytest.approx([index / NTSC for index in found["source_index"]], abs=1e-3)
    assert found["crop"] == pytest.approx([0, 0, 96, 160] if fit == "pad" else [0, 32, 96, 128], abs=1)
    expected = centres[found["source_index"]] * found["scale"] + found["offset"]
    assert np.abs([centre_of_marker(frame) for frame in made] - expected).max() < 0.6


def test_a_placement_agrees_with_any_framing():
    chance = random.Random(0)
    for _ in range(60):
        source = chance.randint(60, 200), chance.randint(60, 200)
        framing = Framing(source, (16 * chance.randint(4, 12), 16 * chance.randint(4, 12)), chance.random() < 0.5)
        at_source_scale = chance.random() < 0.5
        x, y = (side // 2 + chance.randint(-2, 2) for side in source)
        frame = np.zeros((*source[::-1], 3), np.uint8)
        frame[y - 6 : y + 6, x - 6 : x + 6] = 255
        made = framing.leave(framing.enter(frame), at_source_scale)
        placement = Placement.of(framing, at_source_scale)
        assert placement.size == made.shape[1::-1]
        expected = np.array([x, y]) * placement.scale + placement.offset
        assert centre_of_marker(made) == pytest.approx(expected, abs=0.75)
        assert centre_of_marker(placement.place_labels(frame)) == pytest.approx(expected, abs=0.51)


@pytest.mark.parametrize(("suffix", "units"), [(".png", "mm"), (".TIFF", "m"), (".npy", "m")])
def test_metric_depth_has_one_scale_for_the_clip(shoehorn, tmp_path, suffix, units):
    millimetres = np.full((3, 32, 48), 2000)
    millimetres[0, :, :8] = 500
    millimetres[2, :, :8] = 4000
    millimetres[:, :4, 40:] = 0
    (tmp_path / "深度").mkdir()
    for index, depth in enumerate(millimetres):
        path = tmp_path / "深度" / f"{index}{suffix}"
        if suffix == ".npy":
            np.save(path, np.where(depth, depth / 1000, np.nan))
        else:
            Image.fromarray(depth.astype(np.uint16) if units == "mm" else (depth / 1000).astype(np.float32)).save(path)
    source = save_frames(tmp_path / "source", moving_blocks(3))
    request = controls_of(source, controls={"depth": {"video": "深度", "units": units}})
    job = shoehorn.run(request)
    depth = exported(job, "control_depth")[..., 0]
    middle = round(255 * (1 / 2 - 1 / 4) / (1 / 0.5 - 1 / 4))
    assert (depth[:, 10, 0].tolist(), depth[:, 10, 20].tolist()) == ([255, middle, 0], [middle] * 3)
    assert not depth[:, :4, 40:].any()
    assert any("from 0.5 m, which becomes white, to 4 m" in warning for warning in job.result["warnings"])
    assert np.array_equal(exported(shoehorn.run(request | {"frame": 1}), "control_depth")[0, ..., 0], depth[1])
    if units == "mm":
        notices = shoehorn.plan(request | {"controls": {"depth": {"video": "深度"}}}).notices
        assert any("only levels 0 to 15" in notice and "depth.units" in notice for notice in notices)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("colour.png", "one number for each pixel"),
        ("video.mp4", "cannot hold exact"),
        ("holes.png", "all holes"),
        ("stack.tif", "several frames"),
        (".", r"both holes\.npy and holes\.png"),
    ],
)
def test_what_is_not_metric_depth(shoehorn, tmp_path, name, words):
    source = ramp(tmp_path, 0.1, 30)
    Image.fromarray(moving_blocks(1)[0]).save(tmp_path / "colour.png")
    Image.fromarray(np.zeros((32, 48), np.uint16)).save(tmp_path / "holes.png")
    np.save(tmp_path / "holes.npy", np.zeros((32, 48)))
    page = Image.fromarray(np.ones((32, 48), np.uint16))
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    with pytest.raises(BadInput, match=words):
        shoehorn.plan(controls_of(source, controls={"depth": {"video": name, "units": "mm"}}))


def test_distances_without_units_are_never_read_silently(shoehorn, tmp_path):
    source = save_frames(tmp_path / "source", moving_blocks(1))
    street = np.linspace(2000, 60_000, 32 * 48).reshape(32, 48)
    Image.fromarray(street.astype(np.uint16)).save(tmp_path / "street.png")
    np.save(tmp_path / "street.npy", street)
    notices = shoehorn.plan(controls_of(source, controls={"depth": {"video": "street.png"}})).notices
    assert any("white is near" in notice and "depth.units" in notice for notice in notices)
    Image.fromarray((street / 256).astype(np.uint8)).save(tmp_path / "street.png")
    notices = shoehorn.plan(controls_of(source, controls={"depth": {"video": "street.png"}})).notices
    assert not any("white is near" in notice for notice in notices)
    with pytest.raises(BadInput, match=r"holds numbers.*depth\.units"):
        shoehorn.plan(controls_of(source, controls={"depth": {"video": "street.npy"}}))
    notices = shoehorn.plan(controls_of(source, controls={"depth": {"video": "street.npy", "units": "m"}})).notices
    assert any("from 2,000 m, which becomes white, to 60,000 m" in notice for notice in notices)


@pytest.mark.parametrize("recipe", ["official", "diffusers"])
def test_label_maps_are_never_blended_or_compressed(shoehorn, tmp_path, recipe):
    labels = moving_blocks(3, (101, 67))
    labels[:, :, 50] = 9  # A line that the working size is too coarse for.
    path = save_frames(tmp_path / "labels", labels)
    request = controls_of(path, controls={"seg": {"video": path}}, format="h264", recipe=recipe)
    small = exported(shoehorn.run(request), "control_seg")
    assert set(map(tuple, small.reshape(-1, 3))) <= set(map(tuple, labels.reshape(-1, 3)))
    assert np.array_equal(exported(shoehorn.run(request | {"source_size": True}), "control_seg"), labels)


def test_class_numbers_get_a_colour_each(shoehorn, tmp_path):
    ids = np.arange(48, dtype=np.uint16)[None].repeat(32, axis=0) // 12
    Image.fromarray(ids).save(tmp_path / "ids.png")
    source = save_frames(tmp_path / "source", moving_blocks(2))
    job = shoehorn.run(controls_of(source, controls={"seg": {"video": "ids.png", "ids": True}}))
    colours = exported(job, "control_seg")[:, 0, ::12].astype(int)
    assert np.array_equal(colours[0], colours[1])
    assert not colours[0, 0].any()
    assert all(np.abs(colours[0, a] - colours[0, b]).max() > 60 for a in range(4) for b in range(a))


@pytest.mark.parametrize("damage", ["cut", "missing", "another size"])
def test_a_damaged_cached_control_is_made_again(shoehorn, tmp_path, damage):
    request = controls_of(save_frames(tmp_path / "source", moving_blocks(3)))
    expected = exported(shoehorn.run(request), "control_edge")
    [frame] = shoehorn.home.cache.glob("controls/edge-*/00001.png")
    if damage == "cut":
        frame.write_bytes(frame.read_bytes()[:-30])
    elif damage == "missing":
        frame.unlink()
    else:
        Image.new("L", (8, 8)).save(frame)
    job = shoehorn.run(request)
    assert np.array_equal(exported(job, "control_edge"), expected)
    assert "The cached control_edge was damaged, and was made again." in job.result["warnings"]


def test_the_structure_score_forgives_new_colours_but_not_moved_edges():
    source = moving_blocks(4, (96, 64))

    def facts(made):
        score = StructureScore("source")
        for frame, reference in zip(made, source, strict=True):
            score.add(frame, reference)
        return score.facts()

    assert facts(255 - source[..., ::-1])["score"] > 0.97
    assert facts(np.roll(source, (4, 4), axis=(1, 2)))["score"] < 0.5
    assert facts(source * 0)["score"] == 0
    spoilt = source.copy()
    spoilt[2] = 0
    found = facts(spoilt)
    assert (found["worst_frame"], found["precision"]) == (2, 1)
    assert found["recall"] == pytest.approx(0.75, abs=0.03)


def test_a_short_chunk_is_mirrored_as_nvidia_does_it():
    assert padded_chunk(4, 7, 9, mirrors=True) == [4, 5, 6, 6, 5, 5, 6, 6, 5]
    assert padded_chunk(4, 7, 5, mirrors=False) == [4, 5, 6, 6, 6]


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 1), (1, 6, 8), (1, 1, 6, 8)])
def test_depth_may_be_saved_with_a_channel_or_a_batch_of_one(tmp_path, shape):
    depth = np.arange(48.0).reshape(6, 8)
    np.save(tmp_path / "depth.npy", depth.reshape(shape))
    assert np.array_equal(read_values(tmp_path / "depth.npy"), depth)
