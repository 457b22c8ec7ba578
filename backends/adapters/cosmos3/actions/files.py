"""Actions as JSON or CSV: a row of numbers for each step."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from backends.adapters.cosmos3.actions.domains import ALIASES, ARM, DOMAINS, Domain
from backends.errors import BadInput
from backends.files import parse_json, read_text, replacing, write_json
from backends.units import MIB

FORMAT_VERSION = 1
MAX_FILE_BYTES = 4 * MIB
LARGEST_VALUE = 1e4
"""Published actions lie within a few units, and float16 ends at 65,504."""
FIELD = "actions.file"
Rows = Sequence[Sequence[float]]


@dataclass(frozen=True)
class _Table:
    rows: dict[str, list[Any]]
    """By their place in the file, in a message's words."""
    columns: Sequence[str] = ()
    domain: str = ""
    """The one that the file names."""


def read_actions(path: Path, domain_name: str) -> tuple[list[list[float]], list[str]]:
    """At least one row, each of the domain's width, and notices of what was guessed or left out."""
    domain = DOMAINS[domain_name]
    text = read_text(path, MAX_FILE_BYTES).rstrip()
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
    table = _json_table(text, path) if is_json else _csv_table(text, path)
    if not table.rows:
        raise BadInput(f"{path} holds no actions. Give a row of numbers for each step.", field=FIELD)
    table, notices = _in_the_domains_order(table, domain, path)
    rows = _numbers(table, path)
    own_domain = ALIASES.get(table.domain, table.domain)
    if len(rows[0]) not in domain.widths:
        is_mistaken = own_domain in DOMAINS and len(rows[0]) in DOMAINS[own_domain].widths
        fix = f'Set "actions.domain" to {own_domain}.' if is_mistaken else 'Correct the file, or "actions.domain".'
        raise BadInput(
            f"{path} has {len(rows[0])} numbers in each action, and {domain_name} has "
            f"{' or '.join(map(str, domain.widths))}. {fix}",
            field=FIELD,
        )
    if own_domain and own_domain != domain_name:
        notices.append(f"{path.name} holds actions of {table.domain[:60]}, which are read as those of {domain_name}.")
    return rows, notices


def _in_the_domains_order(table: _Table, domain: Domain, path: Path) -> tuple[_Table, list[str]]:
    """By their names, where the file has the domain's. Other columns, such as a time or an index, are left out."""
    names = [name.strip().lower() for name in table.columns]
    known = [name for name in names if name in ARM or re.fullmatch(r"a\d+", name)]
    wanted = domain.column_names(len(known))
    if not known or sorted(known) != sorted(wanted):
        is_named = domain.columns and not all(name.isdigit() for name in names)
        return table, [f"The columns of {path.name} are taken, in order, as {', '.join(wanted)}."] if is_named else []
    for place, row in table.rows.items():
        if len(row) > len(names):
            raise BadInput(f"{path}: {place} has more values than there are columns. Correct it.", field=FIELD)
    order = [names.index(name) for name in wanted]
    rows = {place: [row[index] if index < len(row) else "" for index in order] for place, row in table.rows.items()}
    others = ", ".join(name[:40] for name in names if name and name not in wanted)
    return replace(table, rows=rows), [f"These columns of {path.name} are left out: {others[:200]}."] if others else []


def _numbers(table: _Table, path: Path) -> list[list[float]]:
    width = len(next(iter(table.rows.values())))
    for place, row in table.rows.items():
        for value in row:
            if type(value) not in (int, float) or not abs(value) <= LARGEST_VALUE:
                raise BadInput(
                    f"{path}: {place} holds {ascii(value)[:40]}. Give only numbers within ±{LARGEST_VALUE:,.0f}, "
                    "with a point for decimals.",
                    field=FIELD,
                )
        if len(row) != width:
            raise BadInput(
                f"{path}: {place} has {len(row)} values, and the first action {width}. Give rows of one width.",
                field=FIELD,
            )
    return [list(map(float, row)) for row in table.rows.values()]


def _json_table(text: str, path: Path) -> _Table:
    """A list of rows, a batch of one such list, or an object that holds either as "actions"."""
    value = parse_json(text, path)
    about = {name.strip().lower(): each for name, each in value.items()} if isinstance(value, dict) else {}
    rows = about.get("actions", value)
    match rows:
        case [[list(), *_] as only]:
            rows = only
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise BadInput(f"{path} is not a list of actions. Write it as [[...], [...]], a row a step.", field=FIELD)
    columns = about.get("columns")
    return _Table(
        {f"action {number}": row for number, row in enumerate(rows, 1)},
        list(map(str, columns)) if isinstance(columns, list) else (),
        str(about.get("domain") or "").strip().lower(),
    )


def _csv_table(text: str, path: Path) -> _Table:
    """Lines above the first number are a title or a header. Where commas part no cells, they mark decimals."""
    last_line = text.rpartition("\n")[2]
    delimiter = next((mark for mark in "\t;," if mark in last_line), " ")  # NumPy's savetxt writes spaces.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows: dict[str, list[Any]] = {}
    headers: list[list[str]] = []
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            values = [_as_number(cell, has_decimal_comma=delimiter != ",") for cell in cells]
            if not rows and (_numbers_its_columns(cells) or not any(isinstance(value, float) for value in values)):
                headers.append([cell.removeprefix("#") for cell in cells if cell != "#"])
            elif values:
                rows[f"line {reader.line_num}"] = values
    except csv.Error as error:
        raise BadInput(f"{path} is neither JSON nor CSV ({error}). Check the path.", field=FIELD) from error
    # Of several lines of headers, such as groups, names and units, the names are those that we know.
    header = max(headers, key=lambda cells: sum(cell.strip().lower() in (*ARM, "a0") for cell in cells), default=[])
    if header and not header[0] and _numbers_its_columns(header):
        return _Table({place: row[1:] for place, row in rows.items()})
    return _Table(rows, header)


def _numbers_its_columns(cells: list[str]) -> bool:
    """pandas heads an array's columns 0, 1, 2 and so on, after an empty cell for its index."""
    numbers = cells[1:] if cells[:1] == [""] else cells
    return len(cells) > 2 and numbers == [str(number) for number in range(len(numbers))]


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
