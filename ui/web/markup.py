"""The page's few pieces of HTML. All text goes through here, and is escaped."""

import base64
from collections.abc import Iterable
from html import escape
from typing import Literal


def card(*parts: str, tone: str = "") -> str:
    return f'<div class="card {tone}">{"".join(parts)}</div>'


def refusal(error: Exception | str) -> str:
    return card(line(str(error)), tone="bad")


def heading(text: str) -> str:
    return f"<strong>{escape(text)}</strong>"


def line(text: str, quiet: bool = False) -> str:
    return f'<p class="as-typed {"quiet" if quiet else ""}">{escape(text)}</p>'


def bullets(items: Iterable[str], tag: Literal["ul", "ol"] = "ul") -> str:
    inner = "".join(f"<li>{escape(item)}</li>" for item in items)
    return inner and f"<{tag}>{inner}</{tag}>"


def link(address: str, text: str) -> str:
    return f'<a href="{escape(address)}" target="_blank" rel="noreferrer">{escape(text)}</a>'


def action(text: str, action: str, name: str, question: str = "") -> str:
    """A button for the component's own script to act on, once any `question` is answered with yes."""
    data = f'data-action="{action}" data-name="{escape(name)}" data-question="{escape(question)}"'
    return f'<button type="button" {data}>{escape(text)}</button>'


def spread(*parts: str) -> str:
    return f'<div class="spread">{"".join(parts)}</div>'


def grid(*cards: str) -> str:
    return f'<div class="cards">{"".join(cards)}</div>'


def meter(label: str, *shares: float) -> str:
    spans = "".join(f'<span style="width:{100 * share:.1f}%"></span>' for share in shares)
    value = f'aria-label="{escape(label)}" aria-valuenow="{100 * sum(shares):.0f}"'
    return f'<div class="meter" role="progressbar" {value}>{spans}</div>'


def gauge(label: str, figures: str, share: float) -> str:
    """A labelled meter, which turns red past its end."""
    text = f"<span>{escape(label)}</span><span>{escape(figures)}</span>"
    return f'<div class="gauge {"over" * (share > 1)}">{text}{meter(label, min(share, 1))}</div>'


def table(caption: str, head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f"<table><caption>{escape(caption)}</caption>{row(head, 'th')}{body}</table>"


def picture(png: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
