"""History as a table, for a spreadsheet or a script."""

import csv
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, TextIO

from backends.jobs.queue.database import Queue
from backends.store.home import Home

EXPORT_VERSION = 1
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


def write_csv(home: Home, queue: Queue, file: TextIO) -> None:
    """One row for each job that has ended, oldest first."""
    table = csv.writer(file)
    table.writerow(COLUMNS)
    table.writerows([_cell(row[name]) for name in COLUMNS] for row in _rows(home, queue))


def write_jsonl(home: Home, queue: Queue, file: TextIO) -> None:
    """The same, with a version on each line."""
    file.writelines(json.dumps({"version": EXPORT_VERSION} | row) + "\n" for row in _rows(home, queue))


def _rows(home: Home, queue: Queue) -> Iterator[dict[str, Any]]:
    for job in reversed(queue.ended()):
        result = job.result or {}
        request = job.full_request
        yield {
            "job": job.id,
            "status": job.status,
            "finished": datetime.fromtimestamp(job.finished, UTC).isoformat(timespec="seconds"),
            "model": request["model"],
            "prompt": job.prompt,
            "seed": request.get("seed"),
            "seconds": round(sum(result["seconds"].values()), 3) if result else None,
            "peak_vram_gib": result.get("peak_vram_gib"),
            "output": str(home.output_of(job.id) / result["outputs"][0]) if result else None,
            "error": job.error,
            "request": request,
        }


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value
    return f"'{text}" if isinstance(text, str) and text.lstrip()[:1] in ("=", "+", "-", "@") else text
