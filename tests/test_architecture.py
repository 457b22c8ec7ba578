"""Imports point one way, and a job loads nothing that would fetch code."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.processes import ROOT

PIPELINES = "backends/adapters/*/pipeline.py"
FAMILIES = sorted(f"backends.adapters.{path.parent.name}" for path in ROOT.glob(PIPELINES))
LAYERS = (
    ("presets", "backends.errors", "backends.threads", "backends.units"),
    ("backends.files",),
    ("backends.engine", "backends.media"),
    ("backends.adapters",),
    ("backends.store",),
    ("backends.jobs",),
    ("shoehorn",),
    ("ui",),
    ("training",),
    ("tests", "benchmarks"),
)
"""Each may import only those above it, and not its neighbours in the row."""
BELOW_THE_RUNTIME = ("devices", "weights", "planning", "kernels", "streaming", "decoding")
ABOVE_THEM = (
    "runtime",
    "sampling",
    "autotune",
    "calibration",
    "prompt_cache",
    "vae",
    "audio_vae",
    "rehearsal",
    "precompile",
)


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def in_engine(name, *parts):
    return within(name, *(f"backends.engine.{part}" for part in parts))


def is_wrong_way(module, name):
    row, own = next((row, each) for row, layer in enumerate(LAYERS) for each in layer if within(module, each))
    family = next((each for each in FAMILIES if within(name, each)), None)
    is_foreign = family and own == "backends.adapters" and not within(module, family, "backends.adapters.__init__")
    return any((
        within(name, *(each for layer in LAYERS[row:] for each in layer if each != own)),
        is_foreign,
        in_engine(module, "devices") and within(name, "backends.engine") and not in_engine(name, "devices"),
        in_engine(module, *BELOW_THE_RUNTIME) and in_engine(name, *ABOVE_THEM),
        in_engine(module, "weights", "planning", "kernels") and in_engine(name, "streaming"),
        within(name, "gradio") and own != "ui",
        within(name, "torch") and (own in ("ui", "backends.media") or in_engine(module, "planning")),
        within(name, "diffusers") and not re.search(r"\.reference(_vae)?$|^backends\.jobs\.compare|^training", module),
    ))  # fmt: skip


def imports_of(module, source):
    """Also those inside functions, those for type checking, and relative ones."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += [f"{origin}.{alias.name}" for alias in node.names]
    return names


def wrong_imports(module, source):
    return [f"{module} imports {name}" for name in imports_of(module, source) if is_wrong_way(module, name)]


def circle_in(sources):
    """Modules that import each other in a ring, or None."""

    def module_of(name):
        candidates = (name, f"{name}.__init__", name.rpartition(".")[0], f"{name.rpartition('.')[0]}.__init__")
        return next((candidate for candidate in candidates if candidate in sources), None)

    graph = {
        module: {module_of(name) for name in imports_of(module, source)} - {None, module}
        for module, source in sources.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.fixture(scope="module")
def sources():
    packages = ("presets", "backends", "shoehorn", "ui", "training")
    paths = [path for package in packages for path in (ROOT / package).rglob("*.py")]
    return {".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_bytes() for path in paths}


def test_imports_point_one_way(sources):
    assert [wrong for module, source in sources.items() for wrong in wrong_imports(module, source)] == []


def test_no_modules_import_each_other_in_a_circle(sources):
    assert circle_in(sources) is None


def test_a_circle_through_a_function_is_noticed():
    sources = {"p.task": "def run():\n  from p.pipeline import Pipeline", "p.pipeline": "from . import task"}
    assert set(circle_in(sources)) == set(sources)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("backends.engine.runtime", "from backends import jobs"),
        ("backends.engine.runtime", "from ..media.video import Frame"),
        ("backends.files", "def late():\n  import backends.engine.runtime"),
        ("backends.engine.planning.plan", "from backends.engine.runtime import Run"),
        ("backends.engine.planning.plan", "import torch"),
        ("backends.engine.devices.ram", "from ..weights import stored"),
        ("backends.adapters.wan.task", "from ..cosmos3 import task"),
        ("backends.adapters.transfer.task", "from backends.adapters.wan import pipeline"),
        ("backends.adapters.cosmos3.components", "from backends.adapters.wan import identify"),
        ("backends.store.timings", "from backends.jobs.planning import PlannedJob"),
        ("backends.adapters.video.clip", "from backends.adapters.wan.variants import VARIANTS"),
        ("backends.jobs.runner", "from tests.support import jobs"),
        ("backends.jobs.runner", "import diffusers"),
        ("ui.web.page", "from torch import Tensor"),
    ],
)
def test_a_wrong_import_is_noticed(module, source):
    assert wrong_imports(module, source)


def test_only_the_devices_package_names_a_vendor():
    sources = [
        path for folder in ("backends", "ui") for path in (ROOT / folder).rglob("*.py") if "devices" not in path.parts
    ]
    assert [path for path in sources if any(word in path.read_text("utf-8") for word in ("cuda", "xpu"))] == []


def test_a_job_imports_neither_bitsandbytes_nor_diffusers():
    """On some processors, importing the first downloads a kernel and runs it. The second doubles the start-up."""
    pipelines = ", ".join(f"{family}.pipeline" for family in FAMILIES)
    unwanted = "{'bitsandbytes', 'diffusers'}"
    check = f"import sys, backends.jobs.queue.worker, {pipelines}; sys.exit(bool({unwanted} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


def test_a_wheel_holds_every_file_of_the_packages():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["package-data"]
    packed = {path for package, globs in patterns.items() for each in globs for path in (ROOT / package).glob(each)}
    for path in (path for package in ("backends", "presets", "ui") for path in (ROOT / package).rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith("."):
            assert (path.parent / "__init__.py").exists() if path.suffix == ".py" else path in packed, path
