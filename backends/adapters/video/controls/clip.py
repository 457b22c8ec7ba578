"""A clip to be made under controls: its source's frames, its signals, and the estimators that compute them."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from backends.adapters.request import given
from backends.adapters.resolver import Resolver
from backends.adapters.video.clip import Clip
from backends.adapters.video.controls.request import ControlFields, Estimators
from backends.adapters.video.controls.signals import Signals, find_signals
from backends.adapters.video.controls.timeline import Track, source_track
from backends.adapters.video.windows import chunk_starts
from backends.engine.weights.reader import open_weights
from backends.errors import BadInput
from backends.files import fingerprint, read_json_object
from backends.media.footage import Footage

# The default's download, counted from its parameters, and the `model_type`s that are understood.
ESTIMATORS = {
    "depth": (100_000_000, ("depth_anything",)),
    "detector": (930_000_000, ("grounding-dino", "mm-grounding-dino")),
    "tracker": (900_000_000, ("sam2_video",)),
    "style": (4_540_000_000, ("siglip2", "siglip2_vision_model")),
}


@dataclass(frozen=True)
class ControlledClip:
    request: ControlFields
    """With every default filled in."""
    source: Track
    signals: Signals
    estimators: dict[str, Path | None]
    """The folders of those that the signals need; None before a download."""
    cache: Path

    @property
    def frames(self) -> int:
        """Of the result."""
        return len(self.source.picks)

    @property
    def chunk(self) -> Clip:
        return Clip(given(self.request.width), given(self.request.height), given(self.request.chunk_frames))

    @property
    def starts(self) -> range:
        """Each chunk's first frame."""
        return chunk_starts(self.frames, self.chunk.frames, given(self.request.overlap))

    @property
    def is_picture(self) -> bool:
        """One chunk of one frame is saved as an image."""
        return self.frames == self.chunk.frames == 1 and self.request.stage == "video"

    @property
    def video_format(self) -> str | None:
        return None if self.is_picture else self.request.format


def find_controls(
    request: ControlFields, footage: Footage, resolver: Resolver, cache_folder: Path
) -> tuple[ControlledClip, list[str]]:
    """For a request whose defaults have been filled in. Also returns notices."""
    source, notices = source_track(request, footage)
    estimator = cache(partial(find_estimator, request, resolver))
    signals, signal_notices = find_signals(request, source, cache_folder, estimator)
    estimators = {name: estimator(name) for signal in signals.all() for name in signal.estimators}
    chunk_frames = given(request.chunk_frames)
    if request.stage == "video" and len(source.picks) < 0.75 * chunk_frames:
        notices.append(
            f'The clip is short, but costs a whole chunk of {chunk_frames} frames. "chunk_frames" can be lower.'
        )
    if request.stage == "video" and chunk_frames == 1 < len(source.picks):
        notices.append('With "chunk_frames" at 1 each frame is made on its own, so the video will flicker.')
    controls = ControlledClip(request, source.only(request.frame), signals, estimators, cache_folder)
    return controls, notices + signal_notices


def find_estimator(request: ControlFields, resolver: Resolver, name: str) -> Path | None:
    """Its checked folder, or None while it has to be downloaded."""
    checkpoint = getattr(request.estimators, name)
    default_bytes, kinds = ESTIMATORS[name]
    nbytes = default_bytes if checkpoint == getattr(Estimators(), name) else 0
    patterns = ("config.json", "*.json", "*.safetensors")
    folder = resolver.checkpoint(checkpoint, patterns, nbytes, field=f"estimators.{name}")
    if folder:
        if read_json_object(folder / "config.json").get("model_type") not in kinds:
            raise BadInput(f'{folder} is not a {kinds[0]} model. Correct the field "estimators.{name}".')
        open_weights(folder)
        fingerprint([folder])  # transformers reads more of it than we do.
        if name == "detector":
            read_json_object(folder / "tokenizer.json")
    return folder
