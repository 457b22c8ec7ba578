"""Shoehorn's own version, and the check that keeps it from spoiling a newer one's files."""

import importlib.metadata
import tomllib
from pathlib import Path

from backends.errors import BadInput
from backends.files import read_json_object

PROJECT_FILE = Path(__file__).resolve().parents[2] / "pyproject.toml"


def own_version() -> str:
    """A checkout's or, where the project's file is not beside the code, the installed package's."""
    try:
        project = tomllib.loads(PROJECT_FILE.read_text("utf-8"))["project"] if PROJECT_FILE.exists() else {}
        return str(project["version"]) if project.get("name") == "shoehorn" else importlib.metadata.version("shoehorn")
    except (KeyError, importlib.metadata.PackageNotFoundError):
        return "unknown"


def refuse_newer(path: Path, version: int, instead: str) -> None:
    """For a JSON file that is about to be replaced. One that is missing or damaged passes."""
    try:
        found = read_json_object(path).get("version")
    except BadInput:
        return
    if isinstance(found, int) and found > version:
        raise BadInput(f"{path} was written by a newer Shoehorn. Update, or {instead}.")
