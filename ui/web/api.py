"""The named endpoints for programs. They take the same requests as the command line."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import wraps
from typing import Any

import gradio as gr

from backends.adapters.request import Fields, Number, given
from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput, JobFailed
from backends.jobs.queue.database import Job
from backends.jobs.queue.history import files_of
from backends.jobs.queue.studio import Studio

Json = dict[str, Any]
MAX_DEPTH = 8


class _Memory(Fields):
    """The device is the server's to choose."""

    preset: str | None = None
    offload: str | None = None
    quantization: str | None = None
    budget_gib: Number | None = None
    ram_budget_gib: Number | None = None
    dtype: str | None = None


def _with_uploads(value: Any, depth: int = 0) -> Any:
    """A file that the client uploaded stands for its path on the server."""
    if depth > MAX_DEPTH:
        raise BadInput(f"The request is nested more than {MAX_DEPTH} deep. Check that it is the right object.")
    if isinstance(value, list):
        return [_with_uploads(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("meta") == {"_type": "gradio.FileData"}:
        return value.get("path")
    return {name: _with_uploads(inner, depth + 1) for name, inner in value.items()}


def _refusing(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(endpoint)
    def call(*arguments: Any) -> Any:
        try:
            return endpoint(*arguments)
        except (BadInput, JobFailed, OSError) as error:
            raise gr.Error(str(error), print_exception=False) from error

    return call


def ask_clients_to_trust_marks(page: gr.Blocks) -> None:
    """Call it once the page is launched.

    gradio_client downloads every object with a "path", such as a LoRA in a request, unless the server names this
    version of its protocol. Then it downloads only what is marked as a file. The messages are the same in both.
    """
    page.config["protocol"] = "sse_v2.1"


def add_endpoints(studio: Studio) -> None:
    """Call it inside the page's `gr.Blocks`."""

    def parsed(fields: Any, memory: Any) -> tuple[Json, MemoryOptions]:
        if not isinstance(fields, dict):
            raise BadInput("The request must be one JSON object, written {...}.")
        asked = _Memory.checked(memory or {}).model_dump(exclude_none=True)
        options = studio.options
        if name := asked.pop("preset", None):
            options = studio.presets.get(name).applied_to(options)
        return _with_uploads(fields), replace(options, **asked)

    def found(job: Any) -> Job:
        if type(job) is int and (known := studio.queue.get(job)):
            return known
        raise BadInput(f"There is no job {ascii(job)[:40]}. Use the number that submit returned.")

    def plan(fields: Json, memory: Json | None = None) -> Json:
        """Whether a request fits, and its memory, time and download, as `plan --json` prints them."""
        return studio.plan(*parsed(fields, memory)).to_json()

    def submit(fields: Json, memory: Json | None = None) -> int:
        """Checks a request and queues it. Returns the job's number."""
        request, options = parsed(fields, memory)
        return studio.submit([request], options)[0]

    def status(job: int) -> Json:
        """The job's status (queued, running, done, failed or cancelled), with its progress or its error."""
        known = found(job)
        return {
            "job": known.id,
            "status": known.status,
            "progress": known.progress and asdict(known.progress),
            "error": known.error,
        }

    def cancel(job: int) -> Json:
        """Ends a waiting job now, and a running one within a moment. Returns its status."""
        studio.cancel(found(job).id)
        return status(job)

    def result(job: int) -> tuple[Json, list[gr.FileData]]:
        """A finished job's result.json, and its files. A folder of frames comes as its pictures, in order."""
        known = found(job)
        files = [file for output in studio.history.whole_outputs(known) for file in files_of(output)]
        return given(known.result), [gr.FileData(path=str(file), orig_name=file.name).model_dump() for file in files]

    gr.set_static_paths(studio.home.outputs)  # Or Gradio would keep, and serve, a copy of each result.
    for endpoint in (plan, submit, status, cancel, result):
        gr.api(_refusing(endpoint), api_name=endpoint.__name__)
