"""The routes that serve results: to look at, to play, and to download under telling names."""

import io
from collections.abc import Callable
from pathlib import Path

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from backends.adapters.paths import PathAllowlist
from backends.errors import BadInput
from backends.files import hidden_beside, naming_full_disk
from backends.jobs.queue import export, showing
from backends.jobs.queue.database import Job
from backends.jobs.queue.studio import Studio
from ui.web.results import found

PLAYED = {".mp4": "video/mp4", ".png": "image/png", ".flac": "audio/flac", ".wav": "audio/wav", ".mp3": "audio/mpeg"}
KEPT = {"Cache-Control": "private, max-age=3600"}
"""For an address that changes with what it shows."""


def _job(studio: Studio, request: Request) -> Job:
    return found(studio, request.path_params["job"])


def _thumbnail(studio: Studio, request: Request) -> Response:
    return FileResponse(showing.thumbnail(studio.history, _job(studio, request)), media_type="image/jpeg", headers=KEPT)


def _shot(studio: Studio, request: Request) -> Response:
    path = showing.shot_thumbnail(studio.history, _job(studio, request), request.path_params["shot"])
    return FileResponse(path, media_type="image/jpeg")


def _preview(studio: Studio, request: Request) -> Response:
    return Response(_job(studio, request).preview, media_type="image/png")


def _play(studio: Studio, request: Request) -> Response:
    path = showing.playable(studio.history, _job(studio, request), request.path_params["index"])
    if path.suffix not in PLAYED:
        raise BadInput("That file can only be downloaded.")
    return FileResponse(path, media_type=PLAYED[path.suffix])


def _download(studio: Studio, request: Request) -> Response:
    job = _job(studio, request)
    index = request.path_params["index"]
    path = showing.output_of(studio.history, job, index)
    name = showing.download_name(job, path, is_main=index == 0)
    if sound_format := request.query_params.get("as"):
        path = showing.song_as(studio.history, job, sound_format)
        name = str(Path(name).with_suffix(path.suffix))
    return _zipped(studio, [(name, path)], name) if path.is_dir() else FileResponse(path, filename=name)


def _midi(studio: Studio, request: Request) -> Response:
    job = _job(studio, request)
    path = studio.home.output_of(job.id) / ((job.result or {}).get("midi") or "")
    if not path.is_file():
        raise BadInput("This result has no MIDI file.")
    return FileResponse(path, filename=showing.download_name(job, path, is_main=True))


def _archive(studio: Studio, request: Request) -> Response:
    numbers = [int(word) for word in request.query_params.get("jobs", "").split(",") if word.isdecimal()]
    named = [
        (showing.download_name(job, path, is_main=index == 0), path)
        for job in (found(studio, number) for number in numbers)
        for index, path in enumerate(studio.history.outputs(job))
    ]
    return _zipped(studio, named, "shoehorn-results")


def _zipped(studio: Studio, named: list[tuple[str, Path]], name: str) -> Response:
    path = hidden_beside(studio.home.cache / "download.zip")
    try:
        with naming_full_disk(path):
            showing.write_archive(named, path)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return FileResponse(path, filename=f"{name}.zip", background=BackgroundTask(path.unlink))


def _export(studio: Studio, request: Request) -> Response:
    is_csv = request.path_params["kind"] == "csv"
    text = io.StringIO(newline="")
    (export.write_csv if is_csv else export.write_jsonl)(studio.home, studio.queue, text)
    headers = {"Content-Disposition": f'attachment; filename="shoehorn-history.{"csv" if is_csv else "jsonl"}"'}
    encoded = text.getvalue().encode("utf-8-sig" if is_csv else "utf-8", errors="replace")
    return Response(encoded, headers=headers, media_type="text/csv" if is_csv else "application/jsonl")


def _input(studio: Studio, request: Request) -> Response:
    """A thumbnail of a file in a form. Only uploads, results and added folders are ever shown."""
    path = studio.locate(request.query_params.get("path", ""))
    if not PathAllowlist([studio.home.inputs, studio.home.outputs, *studio.library.store.folders()], ()).holds(path):
        raise BadInput("That file is not the page's to show.")
    jpeg = io.BytesIO()
    showing.first_picture(path).save(jpeg, "JPEG", quality=85)
    return Response(jpeg.getvalue(), media_type="image/jpeg")


ROUTES: dict[str, Callable[[Studio, Request], Response]] = {
    "job/{job:int}/thumbnail": _thumbnail,
    "job/{job:int}/shot/{shot:int}": _shot,
    "job/{job:int}/preview": _preview,
    "job/{job:int}/play/{index:int}": _play,
    "job/{job:int}/download/{index:int}": _download,
    "job/{job:int}/midi": _midi,
    "archive": _archive,
    "export/{kind}": _export,
    "input": _input,
}
