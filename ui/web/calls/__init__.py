"""What the page's script may ask of the server. Each call takes the studio and JSON arguments, and answers in JSON."""

from collections.abc import Callable
from typing import Any

from ui.web.calls import asking, history, live, models, reuse, settings, songs

CALLS: dict[str, Callable[..., Any]] = {
    call.__name__: call for module in (asking, history, live, models, reuse, settings, songs) for call in module.CALLS
}
