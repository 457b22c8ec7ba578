"""Where a step that is not its job's last leaves its clip, for the next step and for a resumed job."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from backends.adapters.contract import Output
from backends.adapters.steps import MadeClip, Media
from backends.engine.sampling.schedule import RESUMED
from backends.errors import BadInput
from backends.files import hidden_beside, read_json_object, rename, replacing, write_json
from backends.media.frame_store import FrameStore
from backends.media.sound import Sound
from backends.media.video import Frame

RECORD_FILE = "step.json"
FILE = "$file"
"""The one key of an object that stands for a path among a record's facts."""


class Record(BaseModel):
    """Written last, so it marks the step as finished."""

    version: Literal[1] = 1
    files: list[str]
    """Under the step's `out`."""
    notices: list[str]
    facts: dict[str, Any]
    sound: Sound | None
    """A relative path is one in the folder."""
    ending: str
    """A hash of its last frame, which a clip that goes on from it must have started from."""
    sizes: dict[str, int]
    """Of the latents and the sound in the folder, by name."""

    def facts_for(self, out: Path) -> dict[str, Any]:
        """As they are once the step's files have been copied into `out`."""
        return dict(
            json.loads(json.dumps(self.facts), object_hook=lambda each: out / each[FILE] if FILE in each else each)
        )


class StepFolder:
    """A `Sink`."""

    def __init__(self, path: Path, work: Path | None = None) -> None:
        """`work` is the step's scratch folder. Sound that lies there is copied, since the step may move it."""
        self.path = path
        self._work = work or path
        self.out = self._work / "out"
        self.latents_file = path / "latents.safetensors"
        self._store = FrameStore(path)
        self._sound: Sound | None = None

    @property
    def done(self) -> int:
        return len(self._store)

    def write(self, frames: Iterable[Frame], sound: Sound | None = None, first: int = 0) -> list[Path]:
        """Stores the frames that are not there yet."""
        self._store.fill(lambda done: itertools.islice(frames, done - first, None))
        if sound and sound.path.is_relative_to(self._work):
            name = Path(f"sound{sound.path.suffix}")
            with replacing(self.path / name) as partial:
                shutil.copyfile(sound.path, partial)
            sound = replace(sound, path=name)
        self._sound = sound
        return []

    def close(self, output: Output) -> Record:
        """Marks the step as finished."""
        from backends.engine.savepoint import save_tensors  # Imports torch.

        if latents := output.latents():
            save_tensors(self.latents_file, latents)
        files = [path.relative_to(self.out).as_posix() for path in output.files]
        facts = json.loads(json.dumps(output.facts, default=lambda path: {FILE: path.relative_to(self.out).as_posix()}))
        ending = hashlib.sha256(self._store.frame(self.done - 1).tobytes()).hexdigest()
        record = Record(
            files=files,
            notices=list(output.notices),
            facts=facts,
            sound=self._sound,
            ending=ending,
            sizes=self._sizes(),
        )
        write_json(self.path / RECORD_FILE, record.model_dump(mode="json"))
        return record

    def copy_to(self, entry: Path, record: Record) -> None:
        """Into a cache, whole or not at all. The job needs no copy, so a full disk or another worker's is no error."""
        partial = hidden_beside(entry)
        lasting = [notice for notice in record.notices if not notice.startswith(RESUMED)]
        with suppress(OSError):
            shutil.copytree(self.path, partial, copy_function=shutil.copyfile)
            write_json(partial / RECORD_FILE, record.model_dump(mode="json") | {"notices": lasting})
            shutil.rmtree(entry, ignore_errors=True)
            rename(partial, entry)
        shutil.rmtree(partial, ignore_errors=True)

    def record(self) -> Record | None:
        """None unless the step is finished."""
        try:
            record = Record.model_validate(read_json_object(self.path / RECORD_FILE))
            is_whole = self._store.is_complete and record.sizes == self._sizes()
        except (BadInput, ValidationError, OSError):
            return None
        return record if is_whole else None

    def clip(self, media: Media, record: Record) -> MadeClip:
        """The finished step's clip."""
        sound = record.sound and replace(record.sound, path=self.path / record.sound.path)
        latents_file = self.latents_file if self.latents_file.exists() else None
        return MadeClip(media, self._store, sound, latents_file, record.facts)

    def _sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for name in ("latents.*", "sound.*") for path in self.path.glob(name)}
