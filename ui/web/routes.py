"""The page's own routes, under /studio: its script and styles, its calls, and uploads. `files` has the rest."""

import inspect
import json
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import BaseModel, ValidationError, create_model
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from backends.errors import BadInput, JobFailed
from backends.files import naming_full_disk
from backends.jobs.queue.inputs import MAX_UPLOAD_BYTES
from backends.jobs.queue.studio import Studio
from backends.units import MIB
from ui.web import files
from ui.web.calls import CALLS
from ui.web.forms.form import Form
from ui.web.forms.words import Words

PREFIX = "/studio"
STATIC = Path(__file__).parent / "static"
MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
"""Windows' registry may call a script plain text, which no browser runs."""
MAX_CALL_BYTES = 8 * MIB
MAX_SAFE_INTEGER = 2**53
Handler = Callable[[Studio, Request], Awaitable[Response] | Response]


def routes(studio: Studio) -> list[Route]:
    """All but the script and the styles need the login, if there is one."""
    reading = [Route(f"{PREFIX}/{path}", _guarded(studio, handler)) for path, handler in files.ROUTES.items()]
    return [
        Route(f"{PREFIX}/static/{{name:path}}", _static),
        Route(f"{PREFIX}/call/{{name}}", _guarded(studio, _call), methods=["POST"]),
        Route(f"{PREFIX}/upload", _guarded(studio, _upload), methods=["PUT"]),
        *reading,
    ]


def static_files() -> dict[str, Path]:
    """By their address under static/."""
    paths = (path for path in sorted(STATIC.rglob("*")) if path.suffix in MEDIA_TYPES)
    return {path.relative_to(STATIC).as_posix(): path for path in paths}


_served = cache(static_files)


async def _static(request: Request) -> Response:
    path = _served().get(request.path_params["name"])
    if path is None:
        return Response(status_code=404)
    return FileResponse(path, media_type=MEDIA_TYPES[path.suffix], headers={"Cache-Control": "no-cache"})


def _guarded(studio: Studio, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        if not await request.app.is_authenticated(request):
            return _refusal("Your login has ended.", status=401)
        if _is_from_another_site(request):
            return _refusal("Only Shoehorn's own page may ask this.", status=403)
        try:
            if inspect.iscoroutinefunction(handler):
                answer: Response = await handler(studio, request)
            else:
                answer = await run_in_threadpool(handler, studio, request)  # type: ignore[arg-type]
        except (BadInput, JobFailed, OSError) as error:
            return _refusal(Words("", studio.home.root).of(error))
        except ClientDisconnect:
            return Response(status_code=400)
        return answer

    return endpoint


def _is_from_another_site(request: Request) -> bool:
    """Any site that the user visits can send requests to this machine. A browser says so in one of these headers."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    hosts = (request.headers.get(name) for name in ("host", "x-forwarded-host"))
    return origin is not None and origin.partition("://")[2] not in hosts


def _refusal(message: str, field: str | None = None, status: int = 400) -> Response:
    return _answer({"error": message, "field": field}, status)


def _answer(value: object, status: int = 200) -> Response:
    text = json.dumps(_safe(value), default=str)
    return Response(text, status, media_type=JSONResponse.media_type)


def _safe(value: Any) -> Any:
    """A browser would round a long seed, so that goes as text."""
    if isinstance(value, dict):
        return {name: _safe(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_safe(inner) for inner in value]
    return str(value) if isinstance(value, int) and abs(value) >= MAX_SAFE_INTEGER else value


@cache
def _arguments_of(name: str) -> type[BaseModel]:
    hints = get_type_hints(CALLS[name])
    _, *parameters = inspect.signature(CALLS[name]).parameters.values()
    fields: dict[str, Any] = {
        each.name: (hints[each.name], ... if each.default is each.empty else each.default) for each in parameters
    }
    return create_model(name, **fields)


async def _call(studio: Studio, request: Request) -> Response:
    name = request.path_params["name"]
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_CALL_BYTES:
            raise BadInput("The form holds too much. Shorten its longest text.")
    try:
        arguments = dict(_arguments_of(name).model_validate_json(body))
    except (KeyError, ValidationError) as error:
        raise BadInput("The server did not understand the page. Reload it.") from error
    return await run_in_threadpool(_run, studio, name, arguments)


def _run(studio: Studio, name: str, arguments: dict[str, Any]) -> Response:
    """A refusal is worded with the labels of the form or the job that the call is about."""
    try:
        return _answer(CALLS[name](studio, **arguments))
    except BadInput as error:
        model = ""
        if "draft" in arguments:
            model = Form(studio, arguments["draft"], arguments["settings"]).model
        elif job := studio.queue.get(arguments.get("job", 0)):
            model = job.request["model"]
        words = Words(model, studio.home.root)
        return _refusal(words.of(error), words.field_of(error))


async def _upload(studio: Studio, request: Request) -> Response:
    arriving = studio.inputs.arriving()
    try:
        with naming_full_disk(arriving), arriving.open("wb") as file:
            async for chunk in request.stream():
                if file.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                    raise BadInput(f"An upload may have {MAX_UPLOAD_BYTES // MIB} MiB. Give a larger file by its path.")
                file.write(chunk)
        kept = await run_in_threadpool(studio.inputs.keep_for_form, arriving, request.query_params.get("name", ""))
    finally:
        arriving.unlink(missing_ok=True)
    return _answer({"path": str(kept)})
