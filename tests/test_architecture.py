"""Imports point one way, and a job loads nothing that would fetch code."""

import ast
import subprocess
import sys
import tomllib

import pytest

from tests.support.processes import ROOT

PIPELINES = "backends/adapters/*/pipeline.py"
FORBIDDEN = {
    "presets": ("backends", "ui"),
    "backends/media": ("backends.engine", "backends.adapters", "backends.jobs", "ui", "gradio"),
    "backends/engine": ("backends.media", "backends.adapters", "backends.jobs", "ui", "gradio"),
    "backends/adapters": ("backends.jobs", "ui", "gradio"),
    "backends/jobs": ("ui", "gradio"),
    "ui": ("torch", "diffusers"),
}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_one_way(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names = (
                [alias.name for alias in node.names] if isinstance(node, ast.Import) else [getattr(node, "module", "")]
            )
            assert not [name for name in names for other in FORBIDDEN[package] if f"{name}.".startswith(f"{other}.")], (
                path
            )


def test_only_the_devices_package_names_a_vendor():
    sources = [
        path for folder in ("backends", "ui") for path in (ROOT / folder).rglob("*.py") if "devices" not in path.parts
    ]
    assert [path for path in sources if any(word in path.read_text("utf-8") for word in ("cuda", "xpu"))] == []


def test_a_job_imports_neither_bitsandbytes_nor_diffusers():
    """On some processors, importing the first downloads a kernel and runs it. The second doubles the start-up."""
    pipelines = ", ".join(f"backends.adapters.{path.parent.name}.pipeline" for path in ROOT.glob(PIPELINES))
    unwanted = "{'bitsandbytes', 'diffusers'}"
    check = f"import sys, backends.jobs.worker, {pipelines}; sys.exit(bool({unwanted} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


def test_a_wheel_holds_every_file_of_the_packages():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["package-data"]
    packed = {path for package, globs in patterns.items() for each in globs for path in (ROOT / package).glob(each)}
    for path in (path for package in ("backends", "presets", "ui") for path in (ROOT / package).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith("."):
            assert (path.parent / "__init__.py").exists() if path.suffix == ".py" else path in packed, path
