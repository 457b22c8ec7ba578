"""Finished jobs: their thumbnails, their deletion, their export, and the request inside a result's file."""

import csv
import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from backends.adapters.request import TAG_VERSION
from backends.errors import BadInput
from backends.files import replacing
from backends.jobs.queue.database import Job, Queue
from backends.media.images import open_image
from backends.media.tags import read_comment
from backends.media.video_input import end_frames
from backends.store.home import Home

EXPORT_VERSION = 1
THUMBNAIL_SIDE = 256
COLUMNS = (
    "job",
    "status",
    "finished",
    "model",
    "prompt",
    "seed",
    "seconds",
    "peak_vram_gib",
    "output",
    "error",
    "request",
)


class History:
    def __init__(self, home: Home, queue: Queue) -> None:
        self._home, self._queue = home, queue

    def outputs(self, job: Job) -> list[Path]:
        """The main one first."""
        return [self._home.output_of(job.id) / name for name in job.result["outputs"]] if job.result else []

    def shown_file(self, job: Job) -> Path | None:
        """The main output, or its first frame."""
        if job.result is None:
            return None
        path = self.outputs(job)[0]
        path = min(path.glob("*.png"), default=path) if path.is_dir() else path
        return path if path.is_file() else None

    def thumbnail(self, job: Job) -> Path:
        path = self._thumbnail_path(job.id)
        if not path.exists():
            picture = self._picture(job)
            picture.thumbnail((THUMBNAIL_SIDE,) * 2)
            with replacing(path) as partial:
                picture.save(partial, "JPEG", quality=85)
        return path

    def delete(self, job: int) -> None:
        """With its outputs, and the kept inputs that no other job has. A job that has not ended is left alone."""
        known = self._queue.get(job)
        if known and self._queue.delete(job):
            request = json.dumps(known.request)
            for path in self._home.inputs.glob("[!.]*"):
                if path.stem in request and not self._queue.mentions(path.stem):
                    with suppress(OSError):
                        path.unlink()
            shutil.rmtree(self._home.output_of(job), ignore_errors=True)
            self._thumbnail_path(job).unlink(missing_ok=True)

    def export(self, suffix: str) -> Path:
        """As ".csv" or ".jsonl", oldest first."""
        path = self._home.uploads / f"history{suffix}"
        with (
            replacing(path) as partial,
            partial.open("w", encoding="utf-8-sig" if suffix == ".csv" else "utf-8", newline="") as file,
        ):
            if suffix == ".csv":
                csv.writer(file).writerows([COLUMNS, *([_cell(row[name]) for name in COLUMNS] for row in self._rows())])
            else:
                file.writelines(json.dumps({"version": EXPORT_VERSION} | row) + "\n" for row in self._rows())
        return path

    def _rows(self) -> Iterator[dict[str, Any]]:
        for job in reversed(self._queue.ended()):
            result, request = job.result or {}, job.full_request
            yield {
                "job": job.id,
                "status": job.status,
                "finished": datetime.fromtimestamp(job.finished, UTC).isoformat(timespec="seconds"),
                "model": request["model"],
                "prompt": job.prompt,
                "seed": request["seed"],
                "seconds": round(sum(result["seconds"].values()), 3) if result else None,
                "peak_vram_gib": result.get("peak_vram_gib"),
                "output": str(self.outputs(job)[0]) if result else None,
                "error": job.error,
                "request": request,
            }

    def _thumbnail_path(self, job: int) -> Path:
        return self._home.uploads / "thumbnails" / f"{job}.jpg"

    def _picture(self, job: Job) -> Image.Image:
        path, word = self.shown_file(job), job.status
        try:
            if path and path.suffix in (".png", ".mp4"):
                return open_image(path) if path.suffix == ".png" else end_frames(path, 1, "first", "")[0].copy()
        except BadInput:
            path = None
        if job.result:
            word = "missing" if path is None else "score" if path.suffix == ".abc" else "song"
        tile = Image.new("RGB", (THUMBNAIL_SIDE,) * 2, "#0f766e" if path else "#52525b")
        ImageDraw.Draw(tile).text((THUMBNAIL_SIDE / 2,) * 2, word, "white", anchor="mm", font_size=40)
        return tile


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
    return f"'{text}" if isinstance(text, str) and text.lstrip()[:1] in ("=", "+", "-", "@") else text


def request_in(path: Path) -> dict[str, Any]:
    try:
        tag = json.loads(read_comment(path) or "")
        version, request = int(tag["version"]), dict(tag["request"])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise BadInput(
            f"{path.name} holds no Shoehorn request. Use a result as it was saved; editors and uploads often strip it."
        ) from error
    if version > TAG_VERSION:
        raise BadInput(f"{path.name} was made by a newer Shoehorn. Update to read its settings.")
    return request
