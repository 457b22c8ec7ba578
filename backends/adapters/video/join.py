"""A film's last step: its clips end to end, with their sound, and a record of where each shot lies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from backends.adapters.contract import Download, Output
from backends.adapters.phases import PhaseSpec
from backends.adapters.steps import MadeClip, Media, StepRun
from backends.adapters.video.shots import ShotStep
from backends.engine.planning.demand import PhaseDemand, Setup
from backends.engine.planning.work import Work
from backends.files import replacing
from backends.media.ffmpeg import ffmpeg_path
from backends.media.joined_sound import join_sounds
from backends.media.sound import Sound, extract_sound
from backends.media.video import Frame

SOUND_FILE = "sound.wav"
THUMBNAIL_FOLDER = "shots"
"""Beside the video, they would make the result's folder look like a folder of frames."""
THUMBNAIL_BOX = (384, 384)
FRAMES_IN_RAM = 96
"""Those that are read ahead, that wait for the encoder, and that it looks ahead at."""
READING_COST = 0.25
"""Of a stored frame, in compressions of it."""


@dataclass(frozen=True)
class JoinStep:
    """A `Step`."""

    shots: Sequence[ShotStep]
    source: Media | None
    """The request's `video`, if the film starts with it."""
    sound: Sound | None
    """That video's, or the restyled one's."""
    video_format: str | None
    lists_shots: bool
    notices: Sequence[str] = ()
    downloads: Sequence[Download] = ()

    @property
    def media(self) -> Media:
        last = self.shots[-1]
        cuts = [shot.first_frame for shot in self.shots if shot.first_frame and not shot.clip.carried_frames]
        has_sound = self._makes_sound or self.sound is not None
        return replace(last.media, frames=last.first_frame + last.media.frames, has_sound=has_sound, cuts=tuple(cuts))

    def require_tools(self) -> None:
        """Sound is cut by ffmpeg, even beside PNG frames."""
        if self.media.has_sound:
            ffmpeg_path()

    def weights_key(self) -> str:
        """It has no weights."""
        return ""

    def lossy(self, quantization: str) -> Sequence[str]:
        """Nothing."""
        return ()

    def phases(self, quantization: str, dtype: str) -> list[PhaseSpec[StepRun]]:
        """One, on the host."""
        media = self.media
        pixels = media.width * media.height
        work = Work(saved_pixels=(1 + READING_COST) * pixels * media.frames)
        setup = Setup(0, ram_bytes=3 * pixels * min(FRAMES_IN_RAM, media.frames), work=work)
        return [PhaseSpec(PhaseDemand("join", (setup,)), self._join)]

    def start(self, given: StepRun) -> StepRun:
        """It needs no pipeline."""
        return given

    @property
    def _makes_sound(self) -> bool:
        return any(shot.media.has_sound for shot in self.shots)

    def _join(self, given: StepRun) -> Output:
        made = given.earlier[-len(self.shots) :]
        clips = given.earlier if self.source else made
        total = self.media.frames
        first = given.sink.done
        with given.run.phase("join") as phase:

            def frames() -> Iterator[Frame]:
                for number, frame in enumerate(_frames_from(clips, first), first):
                    phase.report(number / total, f"frame {number + 1} of {total}")
                    yield frame

            sound, sound_files = self._soundtrack(clips, given.out / SOUND_FILE)
            files = given.sink.write(frames(), sound, first)
            facts: dict[str, Any] = {"passes": _passes(made)}
            if self.lists_shots:
                facts["shots"] = [self._listed(number, clip, given.out) for number, clip in enumerate(made)]
        return Output([*files, *sound_files], dict, facts=facts)

    def _soundtrack(self, clips: Sequence[MadeClip], path: Path) -> tuple[Sound | None, list[Path]]:
        """With the file that it is also delivered in, if any."""
        if self._makes_sound:
            return Sound(join_sounds([(clip.sound, clip.media.seconds) for clip in clips], path)), [path]
        if self.sound is None:
            return None, []
        seconds = self.media.seconds
        sound = replace(self.sound, seconds=min(seconds, self.sound.seconds or seconds), padded_to=seconds)
        return sound, [extract_sound(sound, path)] if self.video_format == "png" else []

    def _listed(self, number: int, clip: MadeClip, out: Path) -> dict[str, Any]:
        shot = self.shots[number]
        request = shot.clip.request
        [middle] = clip.store.frames([clip.media.frames // 2])
        thumbnail = Image.fromarray(middle)
        thumbnail.thumbnail(THUMBNAIL_BOX)
        path = out / THUMBNAIL_FOLDER / f"{number + 1:02d}.jpg"
        with replacing(path) as partial:
            thumbnail.save(partial, "JPEG", quality=85)
        return {
            "first_frame": shot.first_frame,
            "frames": clip.media.frames,
            "start": round(shot.first_frame / clip.media.fps, 3),
            "seconds": round(clip.media.seconds, 3),
            "model": request.model,
            "prompt": request.prompt,
            "seed": request.seed,
            "kept": bool(clip.facts.get("kept")),
            "thumbnail": path,
        }


def _frames_from(clips: Sequence[MadeClip], first: int) -> Iterator[Frame]:
    for clip in clips:
        yield from clip.frames(max(0, first))
        first -= clip.media.frames


def _passes(clips: Sequence[MadeClip]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for clip in clips:
        total.update(clip.facts.get("passes", {}))
    return dict(total)
