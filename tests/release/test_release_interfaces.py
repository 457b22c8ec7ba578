"""Programs written against the release keep working: its Python names, requests, flags and API."""

import json
from pathlib import Path

import gradio as gr
import pytest
from gradio_client import Client, handle_file

from backends.adapters import adapter_for
from backends.engine.planning.options import MemoryOptions
from backends.jobs.queue.studio import Studio
from backends.store.home import Home
from tests.release import cases
from tests.release.archive import Frozen, read_json
from tests.release.matching import lacking, phases_by_name, released_part
from tests.release.signatures import signatures
from ui.cli.arguments import parse_arguments
from ui.web.api import add_endpoints

TIGHTER = {"minimum": max, "exclusiveMinimum": max, "minLength": max, "maximum": min, "maxLength": min, "maxItems": min}


def broken_calls(now, released):
    """How a call that suited the released parameters can fail."""
    known = {each["name"]: each for each in released}
    in_order = [each["name"] for each in released if each["by_position"]]
    moved = [each["name"] for each in now if each["by_position"]][: len(in_order)] != in_order
    gone = known.keys() - {each["name"] for each in now}
    required = [
        each["name"] for each in now if each["is_required"] and not known.get(each["name"], {}).get("is_required")
    ]
    return [*(["the order"] if moved else []), *gone, *required]


def test_python_names_keep_their_paths_and_signatures():
    now = signatures()
    released = read_json("signatures.json")
    assert released.keys() - now.keys() == set()
    broken = {name: broken_calls(now[name], parameters) for name, parameters in released.items() if parameters}
    assert {name: ways for name, ways in broken.items() if ways} == {}


def alternatives(schema, root):
    if "$ref" in schema:
        return alternatives(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema:
        return [each for option in schema["anyOf"] for each in alternatives(option, root)]
    return [schema]


def narrowings(now, released, roots, where):
    """Where today's JSON schema refuses a value that the release's took, or has another default."""
    default = released.get("default")
    is_kept = "default" not in released or released_part(now.get("default"), default) == default
    found = [] if is_kept else [f"{where}: default"]
    for old in alternatives(released, roots[1]):
        alike = [new for new in alternatives(now, roots[0]) if new.get("type") in (old.get("type"), None)]
        found += min((_narrowings_of(new, old, roots, where) for new in alike), key=len, default=[f"{where}: type"])
    return found


def _narrowings_of(new, old, roots, where):
    found = [
        f"{where}: {key}"
        for key in TIGHTER
        if key in new and TIGHTER[key](new[key], old.get(key, new[key])) != old.get(key)
    ]
    found += [f"{where}: {choice}" for choice in old.get("enum", ()) if choice not in new.get("enum", [choice])]
    found += [f"{where}.{name}: required" for name in new.get("required", ()) if name not in old.get("required", ())]
    for name, field in old.get("properties", {}).items():
        kept = new.get("properties", {}).get(name)
        found += [f"{where}.{name}"] if kept is None else narrowings(kept, field, roots, f"{where}.{name}")
    if "items" in old:
        found += narrowings(new["items"], old["items"], roots, where)
    return found


def test_requests_take_every_field_and_value_that_they_took():
    for model, released in read_json("schemas.json").items():
        now = adapter_for(model).request_type.model_json_schema()
        assert narrowings(now, released, (now, released), model) == []


def test_command_lines_mean_what_they_meant():
    for line, released in read_json("arguments.json").items():
        now = {
            name: str(value) if isinstance(value, Path) else value
            for name, value in vars(parse_arguments(line.split())).items()
        }
        assert released_part(now, released) == released


@pytest.mark.parametrize("name", cases.FULL_SIZE)
def test_a_plan_keeps_its_keys_and_names_and_a_request_its_defaults(frozen, command, name):
    request = frozen.given / f"plan-{name}.json"
    request.write_text(json.dumps(cases.FULL_SIZE[name]))
    status, printed, said = command("plan", request, "--json", "--preset", "8gb")
    assert status == 0, said
    now = json.loads(printed)
    released = frozen.json("plans.json")[name]
    assert lacking(now, released) == []
    assert lacking(phases_by_name(now), phases_by_name(released)) == []
    assert released_part(now["request"], released["request"]) == released["request"]
    assert now["fits"] or not released["fits"]


def test_the_api_answers_the_releases_calls(frozen, tmp_path, monkeypatch):
    own = Frozen(tmp_path, frozen.given)
    home = Home(own.root / "home")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(home.uploads))
    with gr.Blocks(analytics_enabled=False) as page:
        add_endpoints(Studio(home, MemoryOptions(device="cpu")))
    _, address, _ = page.launch(prevent_thread_lock=True, quiet=True, allowed_paths=[str(home.outputs)], ssr_mode=False)
    try:
        client = Client(address, verbose=False, analytics_enabled=False, download_files=tmp_path / "fetched")
        fields = {"model": "starter", "prompt": "a red circle", "image": handle_file(frozen.given / "first.png")}
        memory = {"preset": "My laptop", "offload": "phase", "quantization": "none", "dtype": "float32"}
        memory |= {"budget_gib": 3, "ram_budget_gib": 4}
        plan = client.predict(fields=fields, memory=memory, api_name="/plan")
        assert (plan["fits"], plan["offload"], plan["budget_gib"], plan["ram_budget_gib"]) == (True, "phase", 3, 4)
        assert client.predict(fields, api_name="/submit") == 7
        waiting = {"job": 7, "status": "queued", "progress": None, "error": None}
        assert released_part(client.predict(job=7, api_name="/status"), waiting) == waiting
        assert client.predict(5, api_name="/status")["progress"].keys() >= {"phase", "detail", "fraction"}
        assert client.predict(7, api_name="/cancel")["status"] == "cancelled"
        result, files = client.predict(1, api_name="/result")
        client.close()
    finally:
        page.close(verbose=False)
    assert result == own.result(home.output_of(1))
    assert [Path(file).read_bytes() for file in files] == [(home.output_of(1) / "video.mp4").read_bytes()]
