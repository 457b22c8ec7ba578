"""Every preset plans every model, and its own default jobs fit its card and take minutes."""

from pathlib import Path
from typing import Any

import pytest
from PIL import Image

import presets
from backends.adapters import MODELS, adapter_for, parse_request
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.engine.planning.plan import Plan
from backends.jobs.home import Home
from backends.jobs.planning import plan_task, prepare

TIGHT_BUDGETS_GIB = {"8gb": 4.9}
"""What is left to torch when a desktop leaves 5.5 GiB free."""


@pytest.fixture(scope="module")
def footage(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """One whole chunk of a wide video."""
    folder = tmp_path_factory.mktemp("footage")
    for number in range(93):
        Image.new("RGB", (64, 36)).save(folder / f"{number:02d}.png")
    return folder


def plan(fields: dict[str, Any], options: MemoryOptions, footage: Path, home: Path) -> Plan:
    plainest = adapter_for(fields["model"]).plainest_request(fields["model"], footage / "00.png")
    request = parse_request(plainest | ({"video": str(footage)} if "video" in plainest else {}) | fields, home)
    return plan_task(prepare(request, options, Home(home)), options, nominal_machine(options)).plan


@pytest.mark.parametrize("name", presets.card_classes())
def test_a_preset_plans_every_model_and_its_defaults_take_minutes(name: str, footage: Path, tmp_path: Path) -> None:
    card = presets.card_classes()[name]
    for model in MODELS:
        planned = plan({"model": model}, MemoryOptions(name), footage, tmp_path)
        assert planned.fits, model
    assert list(card.defaults) == ["video", "transfer", "music"]
    for tab, fields in card.defaults.items():
        planned = plan(dict(fields), MemoryOptions(name, budget_gib=TIGHT_BUDGETS_GIB.get(name)), footage, tmp_path)
        assert (planned.fits, planned.quantization) == (True, "none"), tab
        assert planned.seconds < 45 * 60, tab
