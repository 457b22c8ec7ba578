"""The default estimators at full size with random weights, on a clip long enough to fill the tracker's memory."""

from dataclasses import replace
from pathlib import Path

import torch
import transformers

from benchmarks.transfer import shoehorn
from benchmarks.transfer.cases import FULL
from benchmarks.weights import DEVICE
from tests.support.estimators import write_detector_tokenizer

FRAMES = 18


def _configs() -> dict[str, tuple[type, object]]:
    swin = transformers.SwinConfig(
        embed_dim=128, depths=[2, 2, 18, 2], num_heads=[4, 8, 16, 32], window_size=12, out_indices=[2, 3, 4]
    )
    hiera = {"model_type": "sam2_hiera_det_model", "hidden_size": 144, "blocks_per_stage": [2, 6, 36, 4]}
    hiera |= {"embed_dim_per_stage": [144, 288, 576, 1152], "num_attention_heads_per_stage": [2, 4, 8, 16]}
    hiera |= {"global_attention_blocks": [23, 33, 43], "window_size_per_stage": [8, 4, 16, 8]}
    vision = {"backbone_config": hiera, "backbone_channel_list": [1152, 576, 288, 144]}
    siglip = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    return {
        "depth": (transformers.DepthAnythingForDepthEstimation, transformers.DepthAnythingConfig()),
        "detector": (
            transformers.GroundingDinoForObjectDetection,
            transformers.GroundingDinoConfig(backbone_config=swin),
        ),
        "tracker": (transformers.Sam2VideoModel, transformers.Sam2VideoConfig(vision_config=vision)),
        "style": (transformers.Siglip2VisionModel, transformers.Siglip2VisionConfig(**siglip)),
    }


def write_estimators(root: Path) -> dict[str, str]:
    folders: dict[str, str] = {}
    for name, (kind, config) in _configs().items():
        with torch.device(DEVICE):
            kind(config).save_pretrained(folders.setdefault(name, str(root / name)))
    write_detector_tokenizer(root / "detector")
    return folders


def measure(root: Path) -> None:
    fields = {"stage": "controls", "controls": {"depth": {}, "seg": {}}, "estimators": write_estimators(root)}
    shoehorn.job(root, "estimators", replace(FULL, frames=FRAMES), fields)
