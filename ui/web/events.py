"""Gradio events that stay cheap on a page with hundreds of controls.

At each call to the server, Gradio's page searches its whole tree for every component that has ever been an input of
such a call or a target of progress, and redraws it. So no component is a target of progress, and forms travel as one.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gradio as gr

from ui.web.controls import Values

QUIET: dict[str, Any] = {"show_progress": "hidden", "show_progress_on": [], "api_visibility": "private"}
LATEST: dict[str, Any] = {"trigger_mode": "always_last", "queue": False}


def on_values(
    triggers: Sequence[Any], handle: Callable[[Values], Any], controls: Iterable[Any], outputs: Any, **options: Any
) -> None:
    """Calls `handle` with each control's value. Uploads go the usual way, on which Gradio checks where they lie."""
    controls = list(dict.fromkeys(controls))
    uploads = [control for control in controls if isinstance(control, gr.File | gr.Image)]
    plain = [control for control in controls if control not in uploads]
    carrier = gr.Textbox(visible=False)
    packed = f"window.packed{carrier._id}"

    def unpack(text: str, *files: Any) -> Any:
        values = {control: _checked(control, value) for control, value in zip(plain, json.loads(text), strict=True)}
        return handle(values | dict(zip(uploads, files, strict=True)))

    pack = gr.on(triggers, None, plain, js=f"(...values) => {{ {packed} = JSON.stringify(values); }}", **QUIET)
    send = f"(_, ...files) => [{packed}, ...files.slice(0, {len(uploads)})]"
    pack.then(unpack, [carrier, *uploads], outputs, js=send, **options, **QUIET)


def _checked(control: Any, value: Any) -> Any:
    """A radio's choices may have changed since the page was built, and ranges are the request's to check."""
    if isinstance(control, gr.Radio):
        return None if value is None else str(value)
    return value if isinstance(control, gr.Slider | gr.Number) else control.preprocess(value)
