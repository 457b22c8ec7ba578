"""Downloads, from a hub served on this machine and from the real one."""

import hashlib
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, scan_cache_dir

from backends.adapters.contract import HubFile, HubFolders
from backends.adapters.wan import catalogue
from backends.adapters.wan.variants import VARIANTS
from backends.errors import BadInput, Cancelled, JobFailed
from backends.store import hub_cache, hub_client
from backends.store.catalogue import Catalogue
from backends.store.hub import Gated, fetch, read_range, save_token
from backends.store.hub_cache import find
from backends.units import MIB
from tests.support import files
from tests.support.checkpoints import reference_pipeline
from tests.support.guardrail import GuardrailDouble
from tests.support.hub import TOKEN, serving_hub, using_hub
from tests.support.jobs import FIVE_B, Recorder, Shoehorn
from tests.support.processes import ROOT, needs_symlinks, wait_until
from tests.support.transfer import transfer_request
from tests.support.yue2 import song_request


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with using_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def large(hub):
    file = HubFile("me/large", "deep/w.safetensors", MIB)
    hub.files[file.repo, file.name] = random.Random(0).randbytes(MIB)
    return file


@pytest.fixture
def defaults(hub, checkpoints, tmp_path):
    """The tiny model's parts under the names of the catalogue's files."""
    reference = reference_pipeline(checkpoints[FIVE_B])
    for component in ("transformer", "text_encoder", "vae"):
        file = catalogue.default_edition(VARIANTS[FIVE_B], component, "auto").file
        files.save(tmp_path / "part", files.state_of(getattr(reference, component)))
        hub.files[file.repo, file.name] = (tmp_path / "part").read_bytes()
    lora = catalogue.lightning_lora(VARIANTS[FIVE_B], "transformer").file
    hub.files[lora.repo, lora.name] = Path(
        files.save(tmp_path / "part", {"blocks.0.self_attn.q.diff_b": torch.zeros(256)})
    ).read_bytes()
    hub.files[catalogue.TOKENIZER.repo, catalogue.TOKENIZER.name] = (
        checkpoints[FIVE_B] / "tokenizer/tokenizer.json"
    ).read_bytes()


def test_default_weights_download_once_with_progress(shoehorn, ask, hub, defaults):
    listener = Recorder()
    job = shoehorn.run(ask(checkpoint=None), listener)
    assert (job.frames == shoehorn.run(ask()).frames).all()
    assert any(
        "wan2.2_vae.safetensors" in progress.detail for progress in listener.heard if progress.phase == "download"
    )
    hub.requests.clear()
    shoehorn.run(ask(checkpoint=None))
    assert hub.requests == []
    models = Catalogue(shoehorn.home, "auto")
    hub_cache.delete(catalogue.TOKENIZER)  # Only the text encoder's file shows that it is needed.
    models.download(FIVE_B, listener)
    assert not shoehorn.plan(ask(checkpoint=None)).task.downloads


def cancel_halfway(file):
    def cancel(progress):
        if progress.fraction > 0.4:
            raise Cancelled

    with pytest.raises(Cancelled):
        fetch([file], Recorder(cancel))


@pytest.mark.parametrize("has_links", [pytest.param(True, marks=needs_symlinks), False])
def test_a_cancelled_download_goes_on_and_lands_where_the_hubs_client_looks(hub, large, monkeypatch, has_links):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_links)
    hub.spoil = hub.trickle
    cancel_halfway(large)
    hub.spoil, begun = bytes, hub_cache.stored_bytes(large)
    assert find(large) is None
    monkeypatch.setattr(hub_cache, "free_bytes", lambda: MIB - begun)
    fetch([large], Recorder())
    assert (hub.starts, begun >= MIB // 2) == ([0, begun], True)
    path = Path(hf_hub_download(large.repo, large.name, local_files_only=True))
    assert (path.read_bytes(), path.is_symlink()) == (hub.files[large.repo, large.name], has_links)
    assert (scan_cache_dir(hub_cache.root()).size_on_disk, hub_cache.stored_bytes(large)) == (MIB, MIB)


def test_a_killed_download_goes_on_and_its_lock_holds_another_back_until_then(hub, large):
    hub.spoil = hub.trickle
    script = "from backends.store import downloads, hub; "
    script += f"hub.fetch([hub.HubFile({large.repo!r}, {large.name!r})], downloads.Fetch(''))"
    variables = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    variables["HF_TOKEN_PATH"] = constants.HF_TOKEN_PATH
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, env=os.environ | variables) as other:
        try:
            wait_until(lambda: hub_cache.stored_bytes(large) > MIB // 3, 60)
            reports = []

            def kill_later(progress):
                reports.append(list(hub.starts))
                if len(reports) == 3:
                    other.kill()
                    other.wait()
                    hub.spoil = bytes

            fetch([large], Recorder(kill_later))
        finally:
            other.kill()
    assert (reports[2], hub.starts[1] > MIB // 3) == ([0], True)
    assert find(large).read_bytes() == hub.files[large.repo, large.name]


def test_a_half_that_was_damaged_meanwhile_is_found_out_and_a_server_may_ignore_the_range(hub, large):
    for takes_ranges in (True, False):
        hub.spoil = hub.trickle
        cancel_halfway(large)
        [partial] = hub_cache.root().rglob("*.incomplete")
        partial.write_bytes(partial.read_bytes()[::-1])
        hub.spoil, hub.takes_ranges = bytes, takes_ranges
        with pytest.raises(JobFailed, match="arrived damaged") if takes_ranges else nullcontext():
            fetch([large], Recorder())
    assert find(large).read_bytes() == hub.files[large.repo, large.name]


def test_a_dropped_connection_goes_on_where_it_stopped_but_not_for_ever(hub, large, monkeypatch):
    monkeypatch.setattr("backends.store.hub_client.RETRY_SECONDS", (0, 0))
    hub.spoil = lambda rest: b""
    with pytest.raises(JobFailed, match="Check the network"):
        fetch([large], Recorder())
    hub.spoil = lambda rest: rest[: MIB // 4]
    fetch([large], Recorder())
    assert find(large).read_bytes() == hub.files[large.repo, large.name]
    assert hub.starts == [0, 0, 0, *range(0, MIB, MIB // 4)]


@needs_symlinks
def test_a_new_commit_does_not_hide_a_file_and_removal_spares_what_another_repository_shares(hub, large):
    later = HubFile(large.repo, "lora.safetensors", 4)
    fetch([large], Recorder())
    hub.commit()
    hub.files[later.repo, later.name] = b"lora"
    fetch([later], Recorder())
    assert find(large).parents[1] != find(later).parent
    # The hub's client keeps some content once for all repositories.
    blob, stored = find(large).resolve(), hub_cache.root() / "blobs/ab/abcd"
    twin = hub_cache.root() / "models--you--twin/snapshots/1/w.safetensors"
    for path in (stored, twin):
        path.parent.mkdir(parents=True)
    blob.rename(stored)
    for path in (blob, twin):
        path.symlink_to(stored)
    assert (hub_cache.delete(large), hub_cache.delete(later), twin.stat().st_size) == (0, 4, MIB)
    assert (find(large), list(blob.parent.iterdir())) == (None, [])


def test_a_gate_a_wrong_token_and_a_reply_that_is_not_the_hubs_are_told_apart(hub, large, monkeypatch):
    hub.gated.add(large.repo)
    with pytest.raises(Gated, match=r"huggingface\.co/me/large, then give a token"):
        fetch([large], Recorder())
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    with pytest.raises(BadInput, match="refused your token"):
        fetch([large], Recorder())
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    disabled = {"X-Error-Message": "Access to this resource is disabled."}
    for hub.refusal, words in (((402, {}), "allowance is used up"), ((403, disabled), "has disabled me/large")):
        with pytest.raises((BadInput, JobFailed), match=words):
            fetch([large], Recorder())
    hub.refusal = None
    for headers in ({"ETag": ""}, {"X-Repo-Commit": "../.."}):
        hub.headers = headers
        with pytest.raises(JobFailed, match="not the hub's"):
            fetch([large], Recorder())
    assert not hub_cache.root().exists()


def test_every_gate_is_met_before_a_byte_is_fetched(hub, large):
    closed = [HubFile("nvidia/one", "w.safetensors"), HubFolders("nvidia/two", ("w.safetensors",))]
    for download in closed:
        hub.files[download.repo, "w.safetensors"] = b"weights"
        hub.gated.add(download.repo)
    with pytest.raises(Gated, match=r"co/nvidia/one, and those at \S+/nvidia/two, then give a token") as raised:
        fetch([large, *closed], Recorder())
    assert raised.value.url == "https://huggingface.co/nvidia/one"
    assert hub.starts == []


@pytest.mark.parametrize("has_links", [pytest.param(True, marks=needs_symlinks), False])
def test_files_are_added_at_the_commit_that_is_held(hub, large, monkeypatch, has_links):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_links)
    hub.files |= {(large.repo, name): name.encode() for name in ("index.json", "tokenizer/a.json", "small.json")}
    folders = HubFolders(large.repo, ("index.json", "deep/*"))
    fetch([folders], Recorder())
    held = find(folders)
    hub.commit()
    hub.files[large.repo, "new.json"] = b"new"
    hub.requests.clear()
    wider = HubFolders(large.repo, (*folders.patterns, "tokenizer/*"))
    fetch([wider, HubFile(large.repo, "small.json")], Recorder())
    assert find(wider) == find(HubFile(large.repo, "small.json")).parent == held
    fetch([HubFile(large.repo, "new.json")], Recorder())  # Only the new commit has it.
    assert (find(wider), find(HubFile(large.repo, "new.json")).read_bytes()) == (held, b"new")
    assert [path for method, path in hub.requests if method == "GET" and large.name in path] == []
    assert scan_cache_dir(hub_cache.root()).size_on_disk < 1.1 * MIB


def test_a_commit_that_the_hub_has_dropped_gives_way_to_the_newest(hub):
    hub.files |= {("me/old", name): name.encode() for name in ("index.json", "more.json")}
    fetch([HubFolders("me/old", ("index.json",))], Recorder())
    hub.history.append({})
    both = HubFolders("me/old", ("index.json", "more.json"))
    fetch([both], Recorder())
    assert find(both).name == hub.tree("me/old", "main")[0]


STAGES = {"listing": ("GET", "/api/"), "look-up": ("HEAD", "/resolve/"), "bytes": ("GET", "/resolve/")}


def is_at(stage, handler):
    return handler.command == STAGES[stage][0] and STAGES[stage][1] in handler.path


@pytest.mark.parametrize(
    ("stage", "headers"),
    [
        ("listing", {"RateLimit": '"api";r=0;t=1'}),
        ("look-up", {"RateLimit": '"resolvers";r=0;t=1'}),
        ("bytes", {"Retry-After": "1"}),
    ],
)
def test_a_rate_limit_is_sat_out(hub, large, monkeypatch, stage, headers):
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", (0,))
    asked_at = []

    def limit(handler):
        asked_at.extend([time.monotonic()] if is_at(stage, handler) else [])
        if is_limited := is_at(stage, handler) and asked_at[-1] - asked_at[0] < 1:
            handler.reply(429, headers)
        return is_limited

    hub.interrupt = limit
    listener = Recorder()
    fetch([HubFolders(large.repo, (large.name,))], listener)
    assert (find(large).read_bytes(), len(asked_at)) == (hub.files[large.repo, large.name], 2)
    assert any("rate limit ends in" in progress.detail for progress in listener.heard)


def test_a_rate_limit_of_an_hour_is_said_at_once(hub, large):
    hub.refusal = 429, {"RateLimit": '"resolvers";r=0;t=3570'}
    with pytest.raises(JobFailed, match="Try again in 60 minutes"):
        fetch([large], Recorder())
    assert len(hub.requests) == 1


@pytest.fixture
def stall(hub):
    """Makes the hub accept the requests of one stage, and never answer. Returns an event for the first of them."""
    reached = threading.Event()
    over = threading.Event()

    def at(stage):
        def hang(handler):
            if stage is None or is_at(stage, handler):
                reached.set()
                return over.wait(60)
            return False

        hub.interrupt = hang
        return reached

    yield at
    over.set()


@pytest.mark.parametrize("stage", STAGES)
def test_a_hub_that_never_answers_can_be_cancelled_and_times_out(hub, large, stall, monkeypatch, stage):
    folders = HubFolders(large.repo, (large.name,))
    reached = stall(stage)

    def cancel(_):
        if reached.is_set():
            raise Cancelled

    with pytest.raises(Cancelled):
        fetch([folders], Recorder(cancel))
    monkeypatch.setattr(hub_client, "RETRY_SECONDS", (0,))
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT" if stage == "bytes" else "HF_HUB_ETAG_TIMEOUT", 0.2)
    with pytest.raises(JobFailed, match=r"timed out.*Check the network"):
        fetch([folders], Recorder())


def test_a_token_is_not_waited_on_for_ever(hub, stall, monkeypatch):
    stall(None)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with pytest.raises(BadInput, match="and the network"):
        save_token(TOKEN)


def test_the_wait_for_a_rate_limit_can_be_cancelled(hub, large):
    hub.refusal = 429, {"RateLimit": '"resolvers";r=0;t=200'}

    def cancel(progress):
        if "rate limit" in progress.detail:
            raise Cancelled

    with pytest.raises(Cancelled):
        fetch([large], Recorder(cancel))


def redirecting(address, headers=dict, when=lambda handler: True):
    def redirect(handler):
        if when(handler):
            handler.reply(302, {"Location": address + handler.path} | headers())
        return when(handler)

    return redirect


def test_the_token_follows_a_mirror_to_the_hub_and_goes_no_further(hub, large, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    content = hub.files[large.repo, large.name]
    with serving_hub() as real, serving_hub() as storage:
        monkeypatch.setattr(hub_client, "SITE", real.address)
        real.files = storage.files = hub.files
        facts = {"X-Linked-Etag": hashlib.sha256(content).hexdigest(), "X-Linked-Size": len(content)}
        facts["X-Repo-Commit"] = real.tree(large.repo, "main")[0]
        hub.interrupt = redirecting(real.address)
        real.interrupt = redirecting(storage.address, facts.copy, lambda handler: "/resolve/" in handler.path)
        fetch([HubFolders(large.repo, (large.name,))], Recorder())
    assert find(large).read_bytes() == content
    assert (real.tokens, storage.tokens, [method for method, _ in storage.requests]) == ({TOKEN}, {""}, ["GET"])


@pytest.mark.parametrize(
    ("url", "is_hub"),
    [
        ("https://huggingface.co:443/a", True),
        ("https://HF.co/a", True),
        ("http://huggingface.co/a", False),
        ("https://huggingface.co.example/a", False),
        ("https://huggingface.co@files.example/a", False),
        ("https://cdn-lfs.hf.co/a", False),
    ],
)
def test_which_hosts_are_the_hubs(url, is_hub):
    assert hub_client.is_hub(url) == is_hub


def test_a_part_of_a_file_is_read_alone(hub, large):
    part = read_range(large.repo, large.name, "main", 0, 100, lambda _: None)
    assert part == hub.files[large.repo, large.name][:100]
    hub.takes_ranges = False
    with pytest.raises(JobFailed, match="only whole files"):
        read_range(large.repo, large.name, "main", 0, 100, lambda _: None)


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
    hub.serve_folder("me/tiny", folder)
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


def test_a_full_disk_a_closed_folder_or_being_offline_is_said_plainly(hub, large, monkeypatch):
    hub_cache.root().touch()
    with pytest.raises(JobFailed, match=r"cannot be saved.*HF_HOME"):
        fetch([large], Recorder())
    monkeypatch.setattr(hub_cache, "free_bytes", lambda: MIB - 1)
    with pytest.raises(JobFailed, match=r"needs 0\.0 GB.*HF_HOME"):
        fetch([large], Recorder())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(JobFailed, match="HF_HUB_OFFLINE is set"):
        fetch([large], Recorder())
    assert hub.starts == []


def test_a_songs_two_repositories_are_fetched_without_their_code(shoehorn, hub, yue2):
    for name in ("YuE2-3B", "YuE2-Vae"):
        hub.serve_folder(f"m-a-p/{name}", yue2.folder.parent / name)
        hub.files[f"m-a-p/{name}", "modeling_yue2.py"] = b"raise SystemExit"
    job = shoehorn.run(song_request(yue2.folder, checkpoint=None))
    assert job.latents.equal(shoehorn.run(song_request(yue2.folder)).latents)
    assert not [path for _, path in hub.requests if path.endswith(".py")]


def test_transfer_comes_from_the_branches_that_its_controls_need(hub, transfer, pictures, tmp_path):
    shoehorn = Shoehorn(tmp_path, guardrail=GuardrailDouble)  # Before the download, they count as NVIDIA's weights.
    for branch in ("general", "controlnet/general/edge", "controlnet/general/blur"):
        hub.serve_folder(f"nvidia/Cosmos-Transfer2.5-2B@diffusers/{branch}", transfer.parent / branch)
    request = transfer_request(transfer, pictures["image"], controls={"vis": {}}, chunk_frames=5, steps=1)
    job = shoehorn.run(request | {"checkpoint": None})
    assert job.latents.equal(shoehorn.run(request).latents)
    assert not [path for _, path in hub.requests if "edge" in path]
    assert not shoehorn.plan(request | {"checkpoint": None}).task.downloads


def test_the_catalogue_downloads_and_removes_a_model(shoehorn, hub, yue2, tmp_path):
    for name in ("YuE2-3B", "YuE2-Vae"):
        hub.serve_folder(f"m-a-p/{name}", yue2.folder.parent / name)
    models = Catalogue(shoehorn.home, "auto")
    assert models.entry("yue2-3b").missing_bytes == pytest.approx(7.8e9, rel=0.01)
    models.download("yue2-3b", Recorder())
    assert [entry.model for entry in models.entries() if not entry.missing] == ["starter", "yue2-3b"]
    assert models.remove("yue2-3b") == sum(map(len, hub.files.values()))
    assert models.entry("yue2-3b").missing
    assert sum(path.stat().st_size for path in (tmp_path / "hub").rglob("*") if path.is_file()) < 1000
