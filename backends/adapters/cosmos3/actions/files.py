"""Actions as JSON or CSV: a row of numbers for each step."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backends.errors import BadInput
from backends.files import parse_json, read_text, replacing, write_json
from backends.units import MIB

FORMAT_VERSION = 1
MAX_FILE_BYTES = 4 * MIB
LARGEST_VALUE = 1e4
"""Published actions lie within a few units, and float16 ends at 65,504."""
FIELD = "actions.file"
Rows = Sequence[Sequence[float]]


def read_actions(path: Path) -> list[list[float]]:
    """At least one row, all of one width. JSON is a list of rows, or an object that holds one as "actions"."""
    text = read_text(path, MAX_FILE_BYTES).strip()
    rows = _json_rows(text, path) if text.startswith(("[", "{")) else _csv_rows(text, path)
    if not rows:
        raise BadInput(f"{path} holds no actions. Give a row of numbers for each step.", field=FIELD)
    width = len(next(iter(rows.values())))
    for place, row in rows.items():
        if len(row) != width:
            raise BadInput(
                f"{path}: {place} has {len(row)} values, and the first action {width}. Give rows of one width.",
                field=FIELD,
            )
        for value in row:
            if type(value) not in (int, float) or not abs(value) <= LARGEST_VALUE:
                raise BadInput(
                    f"{path}: {place} holds {ascii(value)[:40]}. Give only numbers within ±{LARGEST_VALUE:,.0f}, "
                    "with a point for decimals.",
                    field=FIELD,
                )
    return [list(map(float, row)) for row in rows.values()]


def _json_rows(text: str, path: Path) -> dict[str, list[Any]]:
    value = parse_json(text, path)
    rows = value.get("actions") if isinstance(value, dict) else value
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise BadInput(f"{path} is not a list of actions. Write it as [[...], [...]], a row a step.", field=FIELD)
    return {f"action {number}": row for number, row in enumerate(rows, 1)}


def _csv_rows(text: str, path: Path) -> dict[str, list[Any]]:
    """Lines above the first number are a title or a header. Where commas part no cells, they mark decimals."""
    delimiter = next((mark for mark in "\t;" if mark in text.rpartition("\n")[2]), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    rows: dict[str, list[Any]] = {}
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            values = [_as_number(cell, has_decimal_comma=delimiter != ",") for cell in cells]
            if values and (rows or any(isinstance(value, float) for value in values)):
                rows[f"line {reader.line_num}"] = values
    except csv.Error as error:
        raise BadInput(f"{path} is neither JSON nor CSV ({error}). Check the path.", field=FIELD) from error
    return rows


def _as_number(cell: str, has_decimal_comma: bool) -> float | str:
    try:
        return float(cell.replace(",", ".") if has_decimal_comma else cell)
    except ValueError:
        return cell


def write_actions(folder: Path, rows: Rows, columns: Sequence[str], about: dict[str, Any]) -> list[Path]:
    """Writes actions.json and actions.csv. `read_actions` reads either."""
    as_json = folder / "actions.json"
    as_csv = folder / "actions.csv"
    write_json(as_json, {"version": FORMAT_VERSION, **about, "columns": list(columns), "actions": rows})
    with replacing(as_csv) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *rows])
    return [as_json, as_csv]
