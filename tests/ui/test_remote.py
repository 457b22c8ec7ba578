"""A page that others can reach: its login, its API, and the fence around its paths."""

import json
import re
import urllib.error
import urllib.request
from pathlib import Path

import httpx
import numpy as np
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image
from playwright.sync_api import expect
from safetensors.numpy import save_file

from backends.engine.planning.options import MemoryOptions
from backends.errors import BadInput
from backends.jobs.queue.studio import Studio
from backends.store.home import Home
from backends.store.model_store import ModelStore
from tests.support.jobs import FIVE_B, T2V
from tests.support.processes import HAS_SYMLINKS, wait_until
from ui.web.access import Access


@pytest.fixture
def login(shared_server):
    return wait_until(
        lambda: re.search(r"Log in as (\S+) with the password (\S{20,})", (shared_server.home / "log").read_text())
    ).groups()


def test_nothing_is_served_without_the_generated_login(shared_server, login, visit):
    address = shared_server.address
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    asked = {"gradio_api/call/status": b'{"data": [1]}', "studio/call/opening": b"{}"}
    asked |= dict.fromkeys(("config", "gradio_api/file=log", "studio/job/1/play/0", "studio/export/csv"))
    for route, body in asked.items():
        with pytest.raises(urllib.error.HTTPError, match="401"):
            direct.open(urllib.request.Request(address + route, body, {"Content-Type": "application/json"}))
    assert httpx.put(f"{address}studio/upload?name=a.png", content=b"a", trust_env=False).status_code == 401

    app = visit(address, is_opened=False)
    page = app.page
    page.goto(address)
    expect(page.get_by_role("heading", name="Shoehorn")).to_be_visible()
    for password, then in (("guess", "Incorrect Credentials"), (login[1], "Log out")):
        page.locator("input[type=text]").fill(login[0])
        page.locator("input[type=password]").fill(password)
        app.click("Login")
        expect(page.get_by_text(then)).to_be_visible()
    app.fill("Your own weights", checkpoint=shared_server.home)
    expect(app.verdict).to_contain_text("not open to a shared page")
    database = shared_server.home / "queue.sqlite"
    assert page.request.get(f"{address}gradio_api/file={database}").status == 403
    assert page.request.get(f"{address}studio/input", params={"path": str(database)}).status == 400
    assert "cannot install" in page.request.post(f"{address}studio/call/install_guardrail", data={}).text()
    app.tab("Models")
    expect(page.locator("#catalogue")).to_contain_text("The disk for downloads")
    expect(app.field("Folder of weights")).to_have_count(0)
    expect(app.button("Install the guardrail")).to_have_count(0)

    page.request.get(page.get_by_role("link", name="Log out").get_attribute("href"))
    expect(page.get_by_role("alert")).to_contain_text("Your login has ended")


def test_the_local_page_answers_no_other_site_and_shows_no_other_file(studio, serve, pictures):
    with httpx.Client(base_url=f"{serve(studio)}studio/", trust_env=False) as client:
        for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "https://example.org"}):
            assert client.post("call/pause", json={"is_paused": True}, headers=headers).status_code == 403
        assert not studio.queue.switch("paused")
        assert client.get("input", params={"path": pictures["image"]}).status_code == 400
        assert client.get("static/..%2Froutes.py").status_code == 404
        for name, body in (("nothing", "{}"), ("cancel", '{"job": "a"}'), ("cancel", f'{{"job": {2**70}}}')):
            assert client.post(f"call/{name}", content=body).json()["error"]
        kept = Path(client.put("upload", params={"name": "../..\\CON?.png"}, content=b"a").json()["path"])
        assert (kept.parents[1], kept.name, kept.read_bytes()) == (studio.home.inputs / "forms", "_.._CON_.png", b"a")


def test_the_api_plans_submits_follows_cancels_and_fetches(shared_server, login, ask, pictures, tmp_path):
    client = Client(shared_server.address, auth=login, verbose=False, download_files=tmp_path, analytics_enabled=False)
    assert set(client.view_api(return_format="dict")["named_endpoints"]) == {
        "/plan",
        "/submit",
        "/status",
        "/cancel",
        "/result",
    }
    request = ask(image=handle_file(pictures["image"]), frames=5, steps=1)
    with pytest.raises(AppError, match='"checkpoint" is not open to a shared page'):
        client.predict(request, api_name="/submit")
    (lora := tmp_path / "loras/ink.safetensors").parent.mkdir()
    hidden_size = json.loads(Path(request["checkpoint"], "transformer/config.json").read_text())
    hidden_size = hidden_size["num_attention_heads"] * hidden_size["attention_head_dim"]
    pair = {"lora_A": np.ones((2, hidden_size), "float32"), "lora_B": np.ones((hidden_size, 2), "float32")}
    save_file({f"diffusion_model.blocks.0.self_attn.q.{name}.weight": each for name, each in pair.items()}, lora)
    for folder in (Path(request["checkpoint"]), lora.parent):
        ModelStore(Home(shared_server.home).models).add(folder)
    request["loras"] = [{"path": str(lora)}]
    plan = client.predict(request, {"offload": "disk"}, api_name="/plan")
    assert (plan["fits"], plan["offload"], plan["request"]["loras"][0]["path"]) == (True, "disk", str(lora))

    job, unwanted = (client.predict(request, api_name="/submit") for _ in range(2))
    assert client.predict(unwanted, api_name="/cancel")["status"] == "cancelled"
    wait_until(lambda: client.predict(job, api_name="/status")["status"] == "done")
    result, files = client.predict(job, api_name="/result")
    assert (result["outputs"], [Image.open(file).size for file in files]) == (["frames"], [(96, 64)] * 5)
    assert result["request"]["loras"][0]["path"] == str(lora)
    address = f"{shared_server.address}gradio_api/file={lora}"
    assert httpx.get(address, cookies=client.cookies, trust_env=False).status_code == 403
    refusals = [
        ((unwanted,), "/result", "is cancelled"), ((99,), "/status", "no job 99"), (([],), "/plan", "one JSON object"),
        ((request, {"device": "cpu"}), "/plan", 'unknown field "device"'),
    ]  # fmt: skip
    for arguments, endpoint, words in refusals:
        with pytest.raises(AppError, match=words):
            client.predict(*arguments, api_name=endpoint)
    client.close()


def test_the_page_opens_with_the_starter_until_there_is_a_real_model(tmp_path, checkpoints):
    def opening():
        studio = Studio(Home(tmp_path), MemoryOptions())
        return studio.form_defaults(studio.presets.get("8gb"), "cpu")

    assert (opening().model("video"), opening().fields("video", "starter")) == ("starter", {})
    assert opening().fields("video", T2V)["recipe"] == "lightning"
    ModelStore(Home(tmp_path).models).add(checkpoints[T2V])
    assert opening().model("video") == T2V


def test_no_field_names_a_path_outside_the_fence(tmp_path, monkeypatch):
    monkeypatch.delenv("GRADIO_TEMP_DIR", raising=False)
    studio, secret = Studio(Home(tmp_path / "home"), MemoryOptions(), is_remote=True), tmp_path / "private.json"
    secret.write_text("{}")
    studio.home.uploads.mkdir(parents=True)
    upload, link = studio.home.uploads / "a.png", studio.home.uploads / "link.png"
    outside = [secret, tmp_path / "absent", studio.home.uploads / "../../queue.sqlite", "~", "someone/model"]
    if HAS_SYMLINKS:
        link.symlink_to(secret)
        outside.append(link)
    wan, song = {"model": FIVE_B, "prompt": "a"}, {"style": "", "lyrics": ""}
    transfer = {"video_path": str(upload), "edge": {}}
    for path in map(str, outside):
        requests = [wan | {name: path} for name in ("image", "checkpoint")] + [
            song | {name: path} for name in ("abc_path", "config")
        ]
        requests += [
            wan | {"files": {"vae": path}},
            wan | {"loras": [{"path": path}]},
            transfer | {"prompt_path": path},
        ]
        requests += [transfer | {"edge": {"mask_path": path}}, transfer | {"estimators": {"depth": path}}]
        for request in requests:
            with pytest.raises(BadInput, match="not open to a shared page"):
                studio.parse(request)
    assert (
        studio.parse(
            studio.parse(transfer | {"checkpoint": "nvidia/Cosmos-Transfer2.5-2B"}).model_dump(mode="json")
        ).video
        == upload
    )


def test_a_visitor_can_change_neither_folders_nor_weights_nor_the_token(tmp_path, yue2):
    library = Studio(Home(tmp_path), MemoryOptions(), is_remote=True).library
    library.store.add(yue2.folder)
    for action, *arguments in (
        (library.add_folder, str(yue2.folder.parent)),
        (library.forget_folder, str(yue2.folder)),
        (library.remove, FIVE_B, "auto"),
        (library.save_token, "hf_something"),
    ):
        with pytest.raises(BadInput, match="A shared page cannot"):
            action(*arguments)
    assert list(library.store.folders()) == [yue2.folder]


def test_access():
    assert (Access.of(False, False, None).login, Access.of(False, False, None).host) == (None, "127.0.0.1")
    shared, again = (Access.of(False, True, None) for _ in range(2))
    assert (shared.admits(*shared.login), shared.admits(*again.login), shared.host) == (True, False, "127.0.0.1")
    assert "could not be made" in shared.announcement(None)[0]
    assert Access.of(True, False, "me:pä:ss").admits("me", "pä:ss")
    with pytest.raises(BadInput, match="USER:PASSWORD"):
        Access.of(True, False, "me:")
