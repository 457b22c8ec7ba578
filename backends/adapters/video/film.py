"""Turns a request with `shots`, or with a `video` to go on from or to restyle, into a chain of shots and a join."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from backends.adapters.chain import Chain, Link
from backends.adapters.contract import Context
from backends.adapters.request import MAX_SEED, Fields, given
from backends.adapters.steps import MadeClip
from backends.adapters.video.clip import round_sides, size_from_picture
from backends.adapters.video.join import JoinStep
from backends.adapters.video.request import FILM_FIELDS, MAX_SHOTS, Shot, VideoRequest
from backends.adapters.video.shots import ClipStep, Scene, ShotStep
from backends.adapters.video.source_clip import rate_for, source_clip
from backends.errors import BadInput
from backends.files import digest, fingerprint, note_reads, noting_reads
from backends.media.footage import open_footage
from backends.media.video import check_format
from backends.units import size_text

SHOT_CACHE_VERSION = 1
TIME_STRIDE = 4
"""Both families make 4n+1 frames."""
NEVER_FILLED_IN = (*FILM_FIELDS, "model", "checkpoint", "files", "image", "last_image", "seed")
"""The film's request keeps these as they were given, whatever its shots have."""

R = TypeVar("R", bound=VideoRequest)


@dataclass(frozen=True)
class Family(Generic[R]):
    """How one request's model makes a shot."""

    prepare_shot: Callable[[R, bool], ClipStep]
    """From a request for one clip, and whether that goes on from earlier frames."""
    fps: float
    area: int
    """The recipe's. With `multiple`, they bound the size and rate that a `video` is taken at."""
    multiple: int
    base: Callable[[R, Any, bool], R] = lambda request, shot, continues: request
    """The request that a shot is laid over, for a family that changes its model from shot to shot."""


def prepare_film(request: R, context: Context, family: Family[R]) -> Chain:
    """Checks every shot and finds its files, so that no mistake waits for the shots before it."""
    film = _Film(request, context, family)
    for shot in film.shots_to_make():
        with film.naming_the_shot():
            film.add(shot)
    return film.chain()


def laid_over(request: R, shot: Shot) -> R:
    """The fields that the shot sets take the place of the request's. Those of `files` do so one by one."""
    changes = {name: value for name, value in shot if value is not None and name != "cut"}
    for name, value in changes.items():
        if isinstance(value, Fields):
            own = {key: each for key, each in value if each is not None}
            changes[name] = getattr(request, name).model_copy(update=own)
    return request.model_copy(update=changes)


class _Film(Generic[R]):
    def __init__(self, request: R, context: Context, family: Family[R]) -> None:
        self.asked = request
        self.context = context
        self.family = family
        self.restyles = getattr(request, "strength", None) is not None
        self.notices: list[str] = []
        self.shots: list[ShotStep] = []
        self.keys: list[str] = []
        self.format: dict[str, Any] = {}
        """The width, height and rate, once the video or the first shot has settled them."""
        self._check()
        self.source = self._open_source(request.video) if request.video else None
        self.lead = None if self.restyles else self.source
        """The clip that the first shot goes on from."""
        self.frames = self.lead.media.frames if self.lead and request.join else 0
        self.scene = Scene(0, is_source=True)
        self.scene_frames = self.lead.media.frames if self.lead else 0

    def shots_to_make(self) -> Iterator[Shot]:
        """A video that is restyled with no length given gets as many as it takes."""
        yield from self.asked.shots or [self.asked.shot_type()]
        while self.restyles and self._frames_left and not self.asked.shots and self.asked.frames is None:
            if len(self.shots) == MAX_SHOTS:
                raise BadInput(
                    f"{self.asked.video} would take over {MAX_SHOTS} shots to restyle, which is the limit. Cut it to "
                    f"{int(self.frames / self.format['fps'])} seconds.",
                    field="video",
                )
            yield self.asked.shot_type()

    @contextmanager
    def naming_the_shot(self) -> Iterator[None]:
        """An error's field is the shot's own, if the shot sets it."""
        index = len(self.shots)
        try:
            yield
        except BadInput as error:
            if not self.asked.shots:
                raise
            field = f"shots.{index}"
            if error.field and getattr(self.asked.shots[index], error.field.split(".")[0], None) is not None:
                field += f".{error.field}"
            raise BadInput(f"Shot {index + 1}: {error}", field=field) from error

    def add(self, shot: Shot) -> None:
        """Prepares the next shot."""
        is_first = not self.shots
        continues = not (shot.cut or shot.image) and (self.lead is not None or not is_first)
        if is_first and self.lead and not continues and not self.asked.join:
            raise BadInput('It starts a new scene, so the "video" would go unused. Set "join", or leave the video out.')
        request = self._request_for(shot, continues)
        with noting_reads() as read:
            clip = self.family.prepare_shot(request, continues)
            if self.restyles:
                clip = self._within_the_footage(clip, request, continues)
            weights = clip.weights_key()
        note_reads(read)
        self._check_clip(clip)

        carried = clip.carried_frames
        if not continues:
            self.scene = Scene(len(self.shots) + bool(self.lead), clip.request.image)
            self.scene_frames = 0
        start = carried if self.frames else 0  # On its own, a continuation opens with the frames that it was given.
        stop = min(clip.media.frames, start + self._frames_left) if self.restyles else clip.media.frames
        restyled = self.source if self.restyles else None
        holds_colour = self._holds_colour(clip)
        notices = self._model_notices(shot, clip)
        step = ShotStep(clip, weights, range(start, stop), self.frames, self.scene, holds_colour, restyled, notices)
        self.keys.append(self._key(step, read))
        self.shots.append(step)
        self.frames += len(step.kept)
        self.scene_frames += stop - carried
        self.format = {"width": clip.media.width, "height": clip.media.height, "fps": clip.media.fps}

    def chain(self) -> Chain:
        """A lone shot's phases keep their plain names, and it is not cached."""
        has_shots = bool(self.asked.shots) or len(self.shots) > 1
        links = [Link(self.shots[0])]
        if has_shots:
            links = [
                Link(step, f"shot {number}", key, step.clip.carried_frames > 0 and number > 1)
                for number, (step, key) in enumerate(zip(self.shots, self.keys, strict=True), 1)
            ]
        if self.restyles and self._frames_left:
            total = given(self.source).media.frames
            self.notices.append(f'Only the first {self.frames} of the {total} frames of the "video" are restyled.')
        request = self._filled_in(has_shots)
        check_format(request.video_format)
        joined = self.lead.media if self.lead and request.join else None
        sound = self.source.sound if self.source and (joined or self.restyles) else None
        join = JoinStep(self.shots, joined, sound, request.video_format, has_shots)
        return Chain(request, (*links, Link(join)), request.video_format, self.lead, self.notices, self.context.cache)

    @property
    def _frames_left(self) -> int:
        """Of the video that is restyled."""
        return given(self.source).media.frames - self.frames

    def _check(self) -> None:
        request = self.asked
        if request.join and not request.video:
            raise BadInput('The field "join" needs a "video" to start with. Add one, or leave it out.', field="join")
        if request.join and self.restyles:
            raise BadInput('A restyled "video" is not continued, so leave out "join" or "strength".', field="join")
        if request.video and request.image and not self.restyles:
            raise BadInput('The request has both an "image" and a "video". Keep one.', field="image")

    def _open_source(self, path: Path) -> MadeClip:
        request = self.asked
        footage = open_footage(path, "video").timed_by_its_tag()
        area = min(self.family.area, footage.size[0] * footage.size[1])
        sides: dict[str, Any] = {"model": request.model, "width": request.width, "height": request.height}
        sides |= size_from_picture(request, footage.size, area, self.family.multiple)
        self.notices += round_sides(sides, self.family.multiple)
        size = sides["width"], sides["height"]
        fps = request.fps or rate_for(footage, self.family.fps)
        self.format = {"width": size[0], "height": size[1], "fps": fps}
        clip, notices = source_clip(footage, size, fps, crops=not _follows_reference(request))
        self.notices += notices
        return clip

    def _request_for(self, shot: Shot, continues: bool) -> R:
        """The request's `image` is the first shot's and its `last_image` the last one's. Seeds count up."""
        asked = self.asked
        index = len(self.shots)
        own = {"shots": (), "video": None, "join": False, "finish": None, "format": "png", **self.format}
        if asked.seed is not None:
            own["seed"] = (asked.seed + index) % (MAX_SEED + 1)
        if index:
            own["image"] = None
        if index + 1 < len(asked.shots) and hasattr(asked, "last_image"):
            own["last_image"] = None
        request = laid_over(self.family.base(asked.model_copy(update=own), shot, continues), shot)
        if not request.prompt.strip() and not request.image:
            raise BadInput('The field "prompt" is empty. Describe what to make.', field="prompt")
        if getattr(request, "strength", None) is not None and not self.restyles:
            raise BadInput('Its "strength" needs a "video" and a "strength" beside "shots".', field="strength")
        return request

    def _within_the_footage(self, clip: ClipStep, request: R, continues: bool) -> ClipStep:
        if not self._frames_left:
            raise BadInput(f'The "video" ends before it, after {self.frames} frames. Leave the shot out.')
        wanted = clip.carried_frames + self._frames_left
        enough = wanted + -(wanted - 1) % TIME_STRIDE
        if clip.media.frames <= enough:
            return clip
        return self.family.prepare_shot(request.model_copy(update={"frames": enough}), continues)

    def _check_clip(self, clip: ClipStep) -> None:
        media = clip.media
        carried = clip.carried_frames
        if media.frames <= carried or (media.frames == 1 and (self.asked.shots or self.lead)):
            opening = f"opens with {carried} frames of the clip before" if carried > 1 else "is part of a video"
            least = max(1, carried) + TIME_STRIDE
            raise BadInput(f'The clip {opening}. Ask for at least {least} "frames".', field="frames")
        if carried > self.scene_frames:
            before = "The scene before it" if self.shots else self.asked.video
            raise BadInput(f"{before} has {self.scene_frames} frames, and {carried} are needed. Use a longer one.")
        if self.format and media.size != (self.format["width"], self.format["height"]):
            raise BadInput(
                f"{clip.request.model} cannot make the film's {self.format['width']}x{self.format['height']}. Set "
                f'"width" to {media.width} and "height" to {media.height}.'
            )

    def _holds_colour(self, clip: ClipStep) -> bool:
        """Not unasked where a last picture or the footage sets the colours, or diffusers' result is wanted."""
        request = clip.request
        is_usual = not (self.restyles or getattr(request, "last_image", None) or _follows_reference(request))
        return clip.carried_frames > 0 and (is_usual if request.hold_colour is None else request.hold_colour)

    def _model_notices(self, shot: Shot, clip: ClipStep) -> list[str]:
        model = clip.request.model
        if model == (getattr(shot, "model", None) or self.asked.model):
            return []
        start = "a picture" if clip.carried_frames or clip.request.image else "text alone"
        notice = f"{model} is used, since {self.asked.model} cannot start from {start}."
        earlier = self.shots[0].downloads if self.shots and self.shots[0].clip.request.model != model else ()
        if added := [each for each in clip.downloads if each not in earlier]:
            names = ", ".join(getattr(each, "name", each.repo).rpartition("/")[2] for each in added)
            notice += f" That downloads {size_text(sum(each.nbytes for each in added))}: {names}."
        return [notice]

    def _key(self, step: ShotStep, read: Iterable[Path]) -> str:
        """All that shapes the shot. Pictures count by their content, since the queue keeps copies under other names."""
        request = step.clip.request
        pictures = {path: _content_key(path) for path in request.inputs()}
        fields = _canonical(request.model_dump(exclude_defaults=True, exclude={"hold_colour"}), pictures)
        files = [path for path in read if path not in pictures and not path.is_relative_to(self.context.cache)]
        continues = step.clip.carried_frames > 0
        follows = self.keys[-1] if continues and self.keys else None
        footage = None
        if self.asked.video and (self.restyles or (continues and not self.keys)):
            footage = _content_key(self.asked.video), _follows_reference(self.asked), step.first_frame
        sources = fingerprint(filter(Path.is_file, files))
        return digest(SHOT_CACHE_VERSION, fields, step.weights, sources, follows, footage, step.kept, step.holds_colour)

    def _filled_in(self, has_shots: bool) -> R:
        """With each default on which all shots agree, so that running it again makes the same film."""
        asked = self.asked
        varied = {name for shot in asked.shots for name, value in shot if value is not None}
        first, *others = (step.clip.request for step in self.shots)
        agreed = {
            name: value
            for name, value in first
            if name not in (*NEVER_FILLED_IN, *varied) and all(getattr(other, name) == value for other in others)
        }
        if has_shots and not asked.shots:
            agreed["shots"] = (asked.shot_type(),) * len(self.shots)
        return asked.model_copy(update=agreed | self.format)


def _follows_reference(request: VideoRequest) -> bool:
    return getattr(request, "recipe", None) == "diffusers"


def _canonical(value: Any, names: Mapping[Path, str]) -> Any:
    """With `names` for paths. A recipe's 16 is 16.0 once it has been through a result."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {name: _canonical(inner, names) for name, inner in value.items()}
    return names.get(value, value) if isinstance(value, Path) else value


def _content_key(path: Path) -> str:
    version = fingerprint([path])
    return version if path.is_dir() else _hash(path, version)


@lru_cache(maxsize=4 * MAX_SHOTS)
def _hash(path: Path, _version: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
