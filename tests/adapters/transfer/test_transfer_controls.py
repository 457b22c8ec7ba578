"""Computed controls, against their recipes and against transformers used in the ordinary way."""

import itertools
import shutil
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from backends.adapters.video.controls import estimators as estimating
from backends.adapters.video.controls import frames, tracker_memory
from backends.errors import Cancelled, JobFailed
from tests.support.jobs import Recorder
from tests.support.transfer import moving_blocks, save_frames

BOXES = [[0.1, 0.1, 0.5, 0.6], [0.4, 0.3, 0.9, 0.9]]


def exported(job, name):
    return np.stack([np.array(Image.open(path)) for path in sorted((job.out / name).iterdir())])


def test_edge_and_vis_follow_nvidias_recipes(shoehorn, ask, tmp_path):
    source = moving_blocks(3, (160, 80))
    request = ask(video=save_frames(tmp_path / "wide", source), width=160, height=80, stage="controls")
    job = shoehorn.run(request | {"controls": {"edge": {"threshold": "High"}, "vis": {}}})
    assert np.array_equal(
        exported(job, "control_edge"), [np.dstack([cv2.Canny(frame, 200, 300)] * 3) for frame in source]
    )
    smooth = (
        cv2.bilateralFilter(cv2.resize(frame, (80, 40), interpolation=cv2.INTER_AREA), 30, 150, 100) for frame in source
    )
    blurred = torch.from_numpy(np.stack([cv2.resize(frame, (160, 80)) for frame in smooth])).permute(0, 3, 1, 2).float()
    for size in ((8, 16), (80, 160)):
        blurred = F.interpolate(blurred, size, mode="bicubic", antialias=True)
    assert np.abs(exported(job, "control_vis") - blurred.permute(0, 2, 3, 1).numpy()).mean() < 1


@pytest.mark.parametrize(
    ("control", "phase", "worker"),
    [("vis", "controls", (frames, "blur")), ("depth", "depth", (estimating, "_depth"))],
)
def test_an_interrupted_control_goes_on_from_its_whole_frames(shoehorn, ask, estimators, control, phase, worker):
    request = ask(controls={control: {}}, estimators=estimators, max_frames=9, stage="controls")
    expected, cache = exported(shoehorn.run(request), f"control_{control}"), shoehorn.home.cache / "controls"
    shutil.rmtree(cache)

    def stop(progress):
        if progress.phase == phase and next(reports) == 6 + (control == "vis"):
            raise Cancelled

    reports = itertools.count()
    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(stop))
    begun = sorted(cache.glob(".*/*"))
    assert len(begun) == 6
    begun[-1].write_bytes(begun[-1].read_bytes()[:-3])  # As a power cut leaves it.
    with mock.patch.object(*worker, wraps=getattr(*worker)) as counted:
        assert np.array_equal(exported(shoehorn.run(request), f"control_{control}"), expected)
    assert (counted.call_count, list(cache.glob(".*"))) == (4, [])


def test_interrupted_tracking_goes_on_from_what_the_tracker_remembered(shoehorn, ask, estimators, monkeypatch):
    monkeypatch.setattr(tracker_memory, "WAITING_FRAMES", 1)
    monkeypatch.setattr(estimating, "find_objects", mock.Mock(return_value=torch.tensor(BOXES)))
    request, logits = ask(controls={"seg": {}}, estimators=estimators, max_frames=9, stage="controls"), []
    forward, cache = transformers.Sam2VideoModel.forward, shoehorn.home.cache / "controls"

    def recording(model, session, frame_idx, frame):
        logits.append((frame_idx, (output := forward(model, session, frame_idx=frame_idx, frame=frame)).pred_masks))
        return output

    def stop(progress):
        if progress.phase == "track" and next(reports) == 8:
            raise Cancelled

    monkeypatch.setattr(transformers.Sam2VideoModel, "forward", recording)
    expected, unbroken, reports = exported(shoehorn.run(request), "control_seg"), dict(logits), itertools.count()
    shutil.rmtree(cache)
    with pytest.raises(Cancelled):
        shoehorn.run(request, Recorder(stop))
    assert sorted(path.stem for path in cache.glob(".tracks*/*")) == [*"234567", "boxes"]
    stopped = cache.rename(cache.with_name("stopped"))
    for lost, start in ((".tracks*/7.*", 7), (".seg*/00006.png", 6), (".tracks*/6.*", 6), (".tracks*/4.*", 1)):
        next(shutil.copytree(stopped, cache).glob(lost)).write_bytes(b"cut")
        logits.clear()
        assert np.array_equal(exported(shoehorn.run(request), "control_seg"), expected)
        assert [index for index, each in logits if torch.equal(each, unbroken[index])] == [0, *range(start, 9)]
        assert (estimating.find_objects.call_count, list(cache.glob(".*"))) == (2, [])
        shutil.rmtree(cache)


def test_depth_has_one_scale_for_the_clip_and_is_made_once(shoehorn, ask, estimators):
    request = ask(controls={"depth": {}}, estimators=estimators, max_frames=9, steps=1)
    job = shoehorn.run(request)
    depth = exported(job, "control_depth")
    assert (depth.min(), depth.max()) == (0, 255)
    assert len({(frame.min(), frame.max()) for frame in depth}) > 3
    assert {"depth", "text"} <= set(job.result["seconds"])
    assert not {"depth", "text", "controls"} & set(shoehorn.run(request | {"seed": 6}).result["seconds"])


@torch.no_grad()
def test_objects_keep_their_colours_and_forgetting_changes_nothing(shoehorn, ask, estimators, monkeypatch):
    def segments(**fields):
        request = ask(
            controls={"seg": {"prompt": "Car", "mask_prompt": "car"}},
            estimators=estimators,
            stage="controls",
            max_frames=7,
        )
        job = shoehorn.run(request | fields)
        return exported(job, "control_seg"), exported(job, "mask_seg")

    painted, mask = segments()
    colours = [{tuple(pixel) for pixel in frame.reshape(-1, 3)} - {(0, 0, 0)} for frame in painted]
    assert 1 < len(set.union(*colours)) <= 3
    assert np.array_equal(painted.any(axis=3), mask[..., 0] == 255)
    monkeypatch.setattr(estimating, "_forget", lambda *_: None)
    assert np.array_equal(segments(max_frames=8)[0][:7], painted)


def test_smaller_objects_are_painted_over_larger_ones():
    masks = torch.zeros(2, 4, 4, dtype=torch.bool)
    masks[0, 0, 0] = masks[1, :2] = True
    first, swapped = estimating.painted(masks), estimating.painted(masks.flip(0))
    assert (first[0, 0] != first[0, 1]).any()
    assert np.array_equal(first[0, 0], swapped[0, 1])
    assert not first[2:].any()


def test_finding_nothing_is_said(shoehorn, ask, estimators, monkeypatch):
    monkeypatch.setattr(estimating, "BOX_THRESHOLDS", (2,))
    with pytest.raises(JobFailed, match='Nothing in the first frame matches "a red car"'):
        shoehorn.run(ask(controls={"seg": {}}, estimators=estimators))


def test_an_estimator_that_lacks_a_tensor_is_not_filled_in(shoehorn, ask, estimators, tmp_path):
    model = transformers.DepthAnythingForDepthEstimation.from_pretrained(estimators["depth"])
    model.save_pretrained(
        tmp_path / "cut",
        state_dict={name: tensor for name, tensor in model.state_dict().items() if "conv3" not in name},
    )
    with pytest.raises(JobFailed, match=r"lacks head\.conv3"):
        shoehorn.run(ask(controls={"depth": {}}, estimators={"depth": str(tmp_path / "cut")}))
