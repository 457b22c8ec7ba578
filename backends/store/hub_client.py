"""Requests to the hub that time out, wait as a rate limit asks, and can be cancelled while nothing arrives.

The hub's own client waits for some replies for ever, and drops the token when a mirror redirects to the hub.
"""

import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

SITE = "https://huggingface.co"
SHORT_SITE = "https://hf.co"
RETRY_SECONDS = (0.0, 1.0, 2.0, 4.0, 8.0)
"""The pauses between tries that bring nothing."""
MAX_RATE_LIMIT_SECONDS = 900
"""The longest wait that is sat out. The hub's windows are five minutes long."""
MAX_LOOK_UP_SECONDS = 60
MAX_REDIRECTS = 10
REPORT_SECONDS = 0.2
Waiting = Callable[[str], None]
"""Called often, with a remark or "". It may raise, to cancel."""
Item = TypeVar("Item")


class NetworkError(Exception):
    """The connection failed. The client's transports share no base error."""


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    is_redirect: bool
    body: Iterator[bytes]


@contextmanager
def request(
    method: str, url: str, waiting: Waiting, headers: Mapping[str, str] | None = None, is_look_up: bool = True
) -> Iterator[Reply]:
    """One try. A refusal raises one of the client's errors. A `HEAD` is not followed beyond the hub."""
    timeout = (
        min(constants.HF_HUB_ETAG_TIMEOUT, MAX_LOOK_UP_SECONDS) if is_look_up else constants.HF_HUB_DOWNLOAD_TIMEOUT
    )
    sent = build_hf_headers() | {"Accept-Encoding": "identity"} | dict(headers or {})
    with closing(_in_background(_exchange(method, url, sent, timeout), waiting)) as parts:
        response = next(parts)
        yield Reply(response.status_code, response.headers, response.has_redirect_location, parts)


def _exchange(method: str, url: str, headers: dict[str, str], timeout: float) -> Generator[Any, None, None]:
    """The response, and then its body piece by piece."""
    for _ in range(MAX_REDIRECTS):
        with get_session().stream(method, url, headers=headers, follow_redirects=False, timeout=timeout) as response:
            hf_raise_for_status(response)
            target = urljoin(url, response.headers.get("Location", ""))
            is_described = "X-Linked-Etag" in response.headers or not is_hub(target)
            if not response.has_redirect_location or (method == "HEAD" and is_described):
                yield response
                yield from response.iter_bytes()
                return
        url = target
        if not is_hub(url):
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
    raise NetworkError("too many redirects")


def is_hub(url: str) -> bool:
    """Whether the token may go there: to the hub or the chosen mirror, by the same scheme and port."""
    return _origin(url) in map(_origin, (SITE, SHORT_SITE, constants.ENDPOINT))


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _in_background(items: Generator[Item, None, None], waiting: Waiting) -> Generator[Item, None, None]:
    """Only a thread that nobody waits for blocks on the network. Once abandoned, it ends with its next item."""
    arrived: queue.Queue[list[Item] | Exception] = queue.Queue(maxsize=64)
    abandoned = threading.Event()

    def hand_on(entry: list[Item] | Exception) -> bool:
        while not abandoned.is_set():
            with suppress(queue.Full):
                arrived.put(entry, timeout=REPORT_SECONDS)
                return True
        return False

    def pump() -> None:
        try:
            with closing(items):
                if all(hand_on([item]) for item in items):
                    hand_on([])
        except Exception as error:
            hand_on(error)

    threading.Thread(target=pump, name="hub", daemon=True).start()
    try:
        while True:
            waiting("")
            try:
                entry = arrived.get(timeout=REPORT_SECONDS)
            except queue.Empty:
                continue
            if isinstance(entry, errors.HfHubHTTPError | errors.OfflineModeIsEnabled):
                raise entry
            if isinstance(entry, Exception):
                raise NetworkError(str(entry).strip() or type(entry).__name__) from entry
            if not entry:
                return
            yield entry[0]
    finally:
        abandoned.set()


def persisting(attempt: Callable[[], Item], waiting: Waiting, gained: Callable[[], int] = lambda: 0) -> Item:
    """Tries until it works, the failure is final, or several tries in a row have not raised `gained`."""
    most = gained()
    failures = 0
    while True:
        try:
            return attempt()
        except (NetworkError, errors.HfHubHTTPError) as error:
            status = status_of(error)
            asked = asked_wait_seconds(error)
            if (status and status < 500 and status not in (408, 429)) or asked > MAX_RATE_LIMIT_SECONDS:
                raise
            if gained() > most:
                most = gained()
                failures = 0
            elif failures == len(RETRY_SECONDS):
                raise
            else:
                remark = "the hub's rate limit ends" if status == 429 else "trying again"
                _pause(max(asked, RETRY_SECONDS[failures]), remark, waiting)
                failures += 1


def status_of(error: Exception) -> int | None:
    """None if the hub did not answer."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def asked_wait_seconds(error: Exception) -> float:
    """How long a refusal asks us to stay away, or 0."""
    if not isinstance(error, errors.HfHubHTTPError) or status_of(error) not in (429, 503):
        return 0
    limit = parse_ratelimit_headers(error.response.headers)
    if limit and status_of(error) == 429:
        return limit.reset_in_seconds + 0.5  # It is rounded to whole seconds.
    retry_after = error.response.headers.get("Retry-After", "").strip()
    return int(retry_after) if retry_after.isdecimal() else 0


def _pause(seconds: float, remark: str, waiting: Waiting) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        waiting(f"{remark} in {math.ceil(left)} s")
        time.sleep(min(left, REPORT_SECONDS))
