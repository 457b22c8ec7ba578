"""A job of each kind on tiny checkpoints. Together they go through every phase of every family."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from backends.jobs.demo import demo_fields
from backends.store.home import Home

Fields = dict[str, Any]
HAS_MEDIA = all(map(importlib.util.find_spec, ("imageio_ffmpeg", "soundfile")))
"""Without them there are only PNGs, and a song stops after its score."""


@dataclass(frozen=True)
class Counts:
    """How much each part does."""

    models: tuple[str, ...] | None = None
    """None is all of them, and Transfer's estimators."""
    kills: int = 100
    jobs: int = 200
    history: tuple[int, ...] = (100, 10_000)
    length: float = 1.0
    """The share of their steps and tokens that the long jobs take."""


TINY = Counts(models=("wan22-t2v-a14b",), kills=1, jobs=2, history=(10,), length=0.01)


class Cases:
    """The requests that every part draws on."""

    def __init__(self, root: Path, counts: Counts) -> None:
        self.counts = counts
        self._root = root
        demo = demo_fields(Home(root))
        footage = root / "footage"
        picture = root / "footage/00.png"
        footage.mkdir()
        for number in range(13):
            Image.effect_mandelbrot((48, 32), (-2 + number / 20, -1, 1, 1), 30).save(footage / f"{number:02d}.png")
        clip = {"width": 48, "height": 32, "format": "png"}
        kinds: dict[str, Fields] = {
            "wan22-ti2v-5b": clip | {"image": str(picture), "format": "h264" if HAS_MEDIA else "png", "width": 64},
            "wan22-t2v-a14b": clip,
            "wan22-i2v-a14b": clip | {"image": str(picture)},
            "cosmos3-nano": clip | {"image": str(picture), "sound": HAS_MEDIA, "guardrail": True},
            "cosmos-transfer25": clip | {"video": str(footage), "chunk_frames": 5, "overlap": 1},
            "yue2-3b": {"lyrics": "la la", "cfg_scale": 1.5, "stage": "audio" if HAS_MEDIA else "plan"},
        }
        self.kinds = {model: demo[model] | kinds[model] | {"model": model} for model in counts.models or kinds}

    def request(self, model: str, number: int, **fields: Any) -> Fields:
        """The number makes its text and seed new, so that little of it is cached."""
        text = {"style" if model == "yue2-3b" else "prompt": f"A red fox, take {number}."}
        return self.kinds[model] | text | {"seed": number} | fields

    def with_estimators(self, number: int) -> Fields:
        """A Transfer job that computes depth, segments and a style."""
        # Importing transformers' models takes seconds.
        from transformers import Siglip2VisionConfig, Siglip2VisionModel

        from tests.support.estimators import LAYER, build_estimators

        folders = build_estimators(self._root / "estimators")
        style = Siglip2VisionConfig(**LAYER | {"hidden_size": 1152}, num_patches=4)  # As wide as the demo takes.
        Siglip2VisionModel(style).save_pretrained(folders["style"])
        fields = {"controls": {"depth": {}, "seg": {"prompt": "car"}}, "style_frame": 0, "max_frames": 5}
        return self.request("cosmos-transfer25", number, estimators=folders, **fields)
