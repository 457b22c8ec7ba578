"""Downloads, through the real huggingface_hub client, from a hub served on this machine and from the real one."""

import hashlib
import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

from backends.adapters.contract import HubFile
from backends.adapters.wan import catalogue
from backends.adapters.wan.variants import VARIANTS
from backends.errors import BadInput, Cancelled, JobFailed
from backends.jobs.catalogue import Catalogue
from backends.jobs.hub import fetch, find
from backends.units import MIB
from tests.support import files
from tests.support.checkpoints import stock_pipeline
from tests.support.guardrail import GuardrailDouble
from tests.support.jobs import FIVE_B, Recorder, Shoehorn
from tests.support.transfer import transfer_request
from tests.support.yue2 import song_request


def commit_of(repo):
    return hashlib.sha1(repo.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path, served = unquote(urlsplit(self.path).path), self.server.files
        self.server.requests.append((self.command, path))
        if path.startswith("/api/models/"):
            repo = path.removeprefix("/api/models/").removesuffix("/revision/main").replace("/revision/", "@")
            listed = [{"rfilename": name, "size": len(body)} for (owner, name), body in served.items() if owner == repo]
            body = listed and json.dumps({"id": repo, "sha": commit_of(repo), "siblings": listed}).encode()
        else:
            repo, branch, name = re.fullmatch("/(.*)/resolve/([^/]*)/(.*)", urlsplit(self.path).path).groups()
            repo += "" if branch == "main" else f"@{unquote(branch)}"
            body = served.get((repo, unquote(name)))
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        self.send_response(404 if not body else 206 if start else 200)
        headers = (
            {"X-Repo-Commit": commit_of(repo), "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
            if body
            else {"X-Error-Code": "RepoNotFound"}
        )
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        for name, value in (headers | {"Content-Length": len(body or b"") - start}).items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command == "GET":
            self.server.starts.append(start)
            self.wfile.write(self.server.spoil(body[start:]))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.requests, server.starts, server.spoil = {}, [], [], bytes
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def defaults(hub, checkpoints, tmp_path):
    """The tiny model's parts under the names of the catalogue's files."""
    stock = stock_pipeline(checkpoints[FIVE_B])
    for component in ("transformer", "text_encoder", "vae"):
        file = catalogue.default_edition(VARIANTS[FIVE_B], component, "auto").file
        files.save(tmp_path / "part", files.state_of(getattr(stock, component)))
        hub.files[file.repo, file.name] = (tmp_path / "part").read_bytes()
    hub.files[catalogue.TOKENIZER.repo, catalogue.TOKENIZER.name] = (
        checkpoints[FIVE_B] / "tokenizer/tokenizer.json"
    ).read_bytes()


@pytest.fixture
def roomy_disk(monkeypatch):
    monkeypatch.setattr("backends.jobs.hub.free_bytes", lambda: 1 << 50)


def test_default_weights_download_once_with_progress(shoehorn, ask, hub, defaults, roomy_disk):
    listener = Recorder()
    job = shoehorn.run(ask(checkpoint=None), listener)
    assert (job.frames == shoehorn.run(ask()).frames).all()
    assert any(
        "wan2.2_vae.safetensors" in progress.detail for progress in listener.heard if progress.phase == "download"
    )
    hub.requests.clear()
    shoehorn.run(ask(checkpoint=None))
    assert hub.requests == []


def test_a_cancelled_download_leaves_no_file_that_looks_whole(shoehorn, ask, hub, defaults, roomy_disk):
    def cancel(progress):
        if progress.detail:
            raise Cancelled

    with pytest.raises(Cancelled):
        shoehorn.run(ask(checkpoint=None), Recorder(cancel))
    assert len(shoehorn.plan(ask(checkpoint=None)).task.downloads) == 3


def test_a_dropped_connection_goes_on_where_it_stopped(hub):
    file, body = HubFile("me/large", "w.safetensors", 25 * MIB), random.Random(0).randbytes(25 * MIB)
    hub.files[file.repo, file.name], hub.spoil = body, lambda rest: rest[: 11 * MIB]
    fetch([file], Recorder())
    assert find(file).read_bytes() == body
    assert len(hub.starts) == 3
    assert 0 == hub.starts[0] < hub.starts[1] < hub.starts[2]


def test_a_damaged_download_is_deleted_and_fetched_anew(hub):
    file = HubFile("me/small", "w.safetensors", 7)
    hub.files[file.repo, file.name], hub.spoil = b"weights", bytes.upper
    with pytest.raises(JobFailed, match="arrived damaged"):
        fetch([file], Recorder())
    assert find(file) is None
    hub.spoil = bytes
    fetch([file], Recorder())
    assert find(file).read_bytes() == b"weights"


def test_a_small_file_from_the_real_hub_passes_the_check(tmp_path, monkeypatch):
    file = HubFile("timm/resnet18.a1_in1k", "model.safetensors", 45 * MIB)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        etag = get_hf_file_metadata(hf_hub_url(file.repo, file.name), timeout=10).etag
    except Exception:  # The client's transports share no base error.
        pytest.skip("needs the hub")
    fetch([file], Recorder())
    assert hashlib.sha256(find(file).read_bytes()).hexdigest() == etag


def test_a_hub_checkpoint_fetches_only_what_the_job_needs(shoehorn, ask, hub, checkpoints):
    folder = checkpoints[FIVE_B]
    hub.files |= {("me/tiny", path.relative_to(folder).as_posix()): path.read_bytes() for path in folder.rglob("*.*")}
    hub.files["me/tiny", "assets/demo.mp4"] = b"large"
    request = ask(checkpoint="me/tiny", files={"vae": str(folder / "vae")})
    assert (shoehorn.run(request).frames == shoehorn.run(ask()).frames).all()
    fetched = [path for method, path in hub.requests if method == "GET"]
    assert not [path for path in fetched if "assets" in path or "vae/diffusion" in path]

    shard = sorted(shoehorn.plan(request).task.components.experts["transformer"].file.path.glob("*.safetensors"))[-1]
    shard.unlink()
    assert shoehorn.plan(request).task.downloads


def test_an_unknown_repository_is_bad_input(shoehorn, ask, hub):
    with pytest.raises(BadInput, match="no me/typo"):
        shoehorn.run(ask(checkpoint="me/typo"))


def test_a_full_disk_or_no_network_is_said_plainly(shoehorn, ask, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("backends.jobs.hub.free_bytes", lambda: 10**9)
    with pytest.raises(JobFailed, match=r"needs 18\.1 GB.*HF_HOME"):
        shoehorn.run(ask(checkpoint=None))
    monkeypatch.setattr("backends.jobs.hub.free_bytes", lambda: 1 << 50)
    with pytest.raises(JobFailed, match="Check the network"):
        shoehorn.run(ask(checkpoint=None))


def serve_folder(hub, repo, folder):
    hub.files |= {(repo, path.relative_to(folder).as_posix()): path.read_bytes() for path in folder.rglob("*.*")}


def test_a_songs_two_repositories_are_fetched_without_their_code(shoehorn, hub, yue2):
    for name in ("YuE2-3B", "YuE2-Vae"):
        serve_folder(hub, f"m-a-p/{name}", yue2.folder.parent / name)
        hub.files[f"m-a-p/{name}", "modeling_yue2.py"] = b"raise SystemExit"
    job = shoehorn.run(song_request(yue2.folder, checkpoint=None))
    assert job.latents.equal(shoehorn.run(song_request(yue2.folder)).latents)
    assert not [path for _, path in hub.requests if path.endswith(".py")]


def test_transfer_comes_from_the_branches_that_its_controls_need(hub, transfer, pictures, tmp_path):
    shoehorn = Shoehorn(tmp_path, guardrail=GuardrailDouble)  # Before the download, they count as NVIDIA's weights.
    for branch in ("general", "controlnet/general/edge", "controlnet/general/blur"):
        serve_folder(hub, f"nvidia/Cosmos-Transfer2.5-2B@diffusers/{branch}", transfer.parent / branch)
    request = transfer_request(transfer, pictures["image"], controls={"vis": {}}, chunk_frames=5, steps=1)
    job = shoehorn.run(request | {"checkpoint": None})
    assert job.latents.equal(shoehorn.run(request).latents)
    assert not [path for _, path in hub.requests if "edge" in path]
    assert not shoehorn.plan(request | {"checkpoint": None}).task.downloads


def test_the_catalogue_downloads_and_removes_a_model(shoehorn, hub, yue2, tmp_path):
    for name in ("YuE2-3B", "YuE2-Vae"):
        serve_folder(hub, f"m-a-p/{name}", yue2.folder.parent / name)
    models = Catalogue(shoehorn.home, "auto")
    assert models.entry("yue2-3b").missing_bytes == pytest.approx(7.8e9, rel=0.01)
    models.download("yue2-3b", Recorder())
    assert [entry.model for entry in models.entries() if not entry.missing] == ["yue2-3b"]
    assert models.remove("yue2-3b") == sum(map(len, hub.files.values()))
    assert models.entry("yue2-3b").missing
    assert sum(path.stat().st_size for path in (tmp_path / "hub").rglob("*") if path.is_file()) < 1000
