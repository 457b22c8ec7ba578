"""Depth, objects and a style's features, through transformers.

The frames are prepared here because transformers' own processors for these models need torchvision.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from backends.adapters.video.controls.measured import colour_of
from backends.adapters.video.controls.tracker_memory import TrackerMemory
from backends.engine.modules import on_device
from backends.engine.runtime import Phase
from backends.engine.savepoint import load_tensors, save_tensors
from backends.errors import JobFailed, PlanOutdated
from backends.media.framing import resize
from backends.media.video import Frame

MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)
LONGEST_DEPTH_RATIO = 2.0
DETECTOR_SIDES = (800, 1333)
BOX_THRESHOLDS = (0.15, 0.1)
MAX_OBJECTS = 32


def _holding(phase: Phase, kind: Any, folder: Path, dtype: torch.dtype) -> AbstractContextManager[Any]:
    def load() -> Any:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        safely = {"use_safetensors": True, "local_files_only": True, "trust_remote_code": False}
        model, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **safely)
        if missing := sorted(found["missing_keys"]):
            raise JobFailed(f"{folder} is incomplete: it lacks {missing[0]}. Download it again.")
        return model

    return on_device(phase, load)


def _pixels(phase: Phase, frame: Frame, size: tuple[int, int], dtype: torch.dtype) -> Tensor:
    pixels = torch.from_numpy(resize(frame, size)).to(phase.device.torch) / 255
    return ((pixels - pixels.new_tensor(MEAN)) / pixels.new_tensor(DEVIATION)).permute(2, 0, 1)[None].to(dtype)


def _scaled(frame: Frame, shortest: float, longest: float, multiple: int = 1) -> tuple[int, int]:
    scale = min(shortest / min(frame.shape[:2]), longest / max(frame.shape[:2]))
    width, height = (max(1, round(side * scale / multiple)) * multiple for side in frame.shape[1::-1])
    return width, height


def depth_frames(
    phase: Phase, folder: Path, frames: Iterable[Frame], kept: Path, report: Callable[[int], None]
) -> Iterator[Frame]:
    """Near is bright. One scale serves the whole clip, so the maps wait in `kept`, where a later try finds them."""
    paths = []
    low = math.inf
    high = -math.inf
    with _holding(phase, transformers.DepthAnythingForDepthEstimation, folder, torch.float32) as model:
        for index, frame in enumerate(frames):
            paths.append(kept / f"{index}.safetensors")
            if (saved := load_tensors(paths[-1])) is None:
                saved = {"depth": _depth(phase, model, frame)}
                if not saved["depth"].isfinite().all():
                    raise JobFailed(f"The depth estimator gave NaN, so {folder} is damaged. Download it again.")
                save_tensors(paths[-1], saved)
            low = min(low, float(saved["depth"].min()))
            high = max(high, float(saved["depth"].max()))
            report(index + 1)
    for path in paths:
        if (saved := load_tensors(path)) is None:
            raise PlanOutdated("A depth map was removed from the cache. Run the job again.")
        yield ((saved["depth"].numpy() - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)


def _depth(phase: Phase, model: Any, frame: Frame) -> Tensor:
    side = model.config.backbone_config.image_size
    size = _scaled(frame, side, LONGEST_DEPTH_RATIO * side, model.config.patch_size)
    depth = model(_pixels(phase, frame, size, torch.float32)).predicted_depth[None]
    return F.interpolate(depth, frame.shape[:2], mode="bilinear", align_corners=True)[0, 0].cpu()


def find_objects(phase: Phase, folder: Path, frame: Frame, wanted: str) -> Tensor:
    """[objects, (left, top, right, bottom)] as shares of the frame, the surest first."""
    with _holding(phase, transformers.AutoModelForZeroShotObjectDetection, folder, torch.float32) as model:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.enable_truncation(model.config.max_text_len)
        ids = torch.tensor([tokenizer.encode(wanted.lower().strip(". ") + ".").ids], device=phase.device.torch)
        found = model(_pixels(phase, frame, _scaled(frame, *DETECTOR_SIDES), torch.float32), ids)
    scores, order = found.logits[0].sigmoid().amax(dim=1).cpu().sort(descending=True, stable=True)
    count = next(filter(None, (int((scores > threshold).sum()) for threshold in BOX_THRESHOLDS)), 0)
    centres, sizes = found.pred_boxes[0].cpu()[order[: min(count, MAX_OBJECTS)]].chunk(2, dim=1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1).clamp(0, 1)


def track_objects(
    phase: Phase, folder: Path, frames: Iterable[Frame], boxes: Tensor, kept: Path, first: int
) -> Generator[Tensor, None, None]:
    """For each frame from the `first` on, [objects, rows, columns] of booleans on the device.

    What the model remembers of its latest frames waits in `kept`, where a later try finds it.
    """
    with _holding(phase, transformers.Sam2VideoModel, folder, phase.dtype) as model:
        config = model.config
        session = transformers.Sam2VideoInferenceSession(inference_device=phase.device.torch, dtype=phase.dtype)
        session.obj_with_new_inputs = list(range(len(boxes)))
        for number, corners in enumerate(boxes.view(-1, 1, 1, 2, 2) * config.image_size):
            labels = torch.tensor([[[2, 3]]], dtype=torch.int32)  # They mark a box's two corners.
            session.add_point_inputs(
                session.obj_id_to_idx(number), 0, {"point_coords": corners, "point_labels": labels}
            )
        start = 1
        with TrackerMemory(kept, session, _reach(config)) as memory:
            for index, frame in enumerate(frames):
                if 0 < index < start:
                    continue
                pixels = _pixels(phase, frame, (config.image_size,) * 2, phase.dtype)
                logits = model(session, frame_idx=index, frame=pixels).pred_masks
                if index:
                    memory.keep(index)
                else:
                    start = memory.restore(first)
                if index >= first:
                    yield F.interpolate(logits.float(), frame.shape[:2], mode="bilinear")[:, 0] > 0
                _forget(session, index, config)


def _reach(config: Any) -> int:
    return int(max(config.max_object_pointers_in_encoder, config.num_maskmem))


def _forget(session: Any, index: int, config: Any) -> None:
    """A session keeps every frame and result, though the model looks back only a few."""
    session.processed_frames.clear()
    for outputs in session.output_dict_per_obj.values():
        tracked = outputs["non_cond_frame_outputs"]
        tracked.pop(index - _reach(config), None)
        for age, unused in (
            (0, ("high_res_masks", "pred_masks")),
            (config.num_maskmem, ("maskmem_features", "maskmem_pos_enc")),
        ):
            for name in unused:
                tracked.get(index - age, {}).pop(name, None)


def painted(masks: Tensor) -> Frame:
    """Each object in the colour of its number, the largest first, on black."""
    picture = torch.zeros(*masks.shape[1:], 3, dtype=torch.uint8, device=masks.device)
    for number in masks.sum(dim=(1, 2)).argsort(descending=True, stable=True).tolist():
        picture = torch.where(masks[number, :, :, None], picture.new_tensor(colour_of(number)), picture)
    return picture.cpu().numpy()


def style_features(phase: Phase, folder: Path, picture: Frame, tokens: int) -> list[Tensor]:
    """[tokens, hidden size] on the host: of the picture, and of a mid-grey one of the same size."""
    with _holding(phase, transformers.Siglip2VisionModel, folder, phase.dtype) as model:
        processor = transformers.Siglip2ImageProcessorPil(patch_size=model.config.patch_size, max_num_patches=tokens)
        inputs = dict(processor(Image.fromarray(picture), return_tensors="pt").to(phase.device.torch))
        grey = inputs | {"pixel_values": torch.zeros_like(inputs["pixel_values"])}  # They run from -1 to 1.
        return [model(**each).last_hidden_state[0].cpu() for each in (inputs, grey)]
