"""The page's few pieces of HTML. All text goes through here, and is escaped."""

import base64
from collections.abc import Iterable
from html import escape


def card(*parts: str, tone: str = "") -> str:
    return f'<div class="card {tone}">{"".join(parts)}</div>'


def refusal(error: Exception) -> str:
    return card(line(str(error)), tone="bad")


def heading(text: str) -> str:
    return f"<strong>{escape(text)}</strong>"


def line(text: str, quiet: bool = False) -> str:
    return f'<p class="as-typed {"quiet" if quiet else ""}">{escape(text)}</p>'


def bullets(items: Iterable[str]) -> str:
    inner = "".join(f"<li>{escape(item)}</li>" for item in items)
    return inner and f"<ul>{inner}</ul>"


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
