"""Makes `stored.zip`. It runs only on the release's code:

copy this folder into a checkout of commit 5e1d7cc, and there run `python -m tests.release.freeze` on Linux.
"""

import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import zipfile
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from backends.jobs.model_store import ModelStore
from backends.jobs.studio import Studio
from PIL import Image
from safetensors.numpy import save_file
from ui.arguments import parse_arguments

from backends import files
from backends.adapters import ADAPTERS, parse_request
from backends.engine.planning.machine import nominal_machine
from backends.engine.planning.options import MemoryOptions
from backends.jobs import timings, worker
from backends.jobs.demo import _build as build_models
from backends.jobs.demo import checkpoints
from backends.jobs.home import Home
from backends.jobs.planning import plan_task, prepare
from backends.jobs.runner import Runner
from backends.media.video import ffmpeg_path
from tests.release import adapter, cases
from tests.release.archive import ARCHIVE, FROZEN_ROOT, GIVEN, KEY, outline, write_given
from tests.release.signatures import signatures
from tests.support.jobs import Recorder
from tests.support.transfer import moving_blocks
from ui.cli import main as run_command

ROOT = Path(FROZEN_ROOT)
INPUTS = ROOT / "given"
HOME = Home(ROOT / "home")
SPARE = ROOT / "spare"
"""For what is not kept."""
CPU = MemoryOptions(device="cpu")


def make_inputs():
    narrower = {"num_hidden_layers": 2, "num_key_value_heads": 1}  # For smaller caches.
    with mock.patch.object(checkpoints, "LAYERS", 2), mock.patch.dict(checkpoints.QWEN, narrower):
        build_models(INPUTS / "models")
    for control in ("depth", "seg"):
        shutil.rmtree(INPUTS / "models" / cases.TRANSFER / "controlnet/general" / control)
    frames = moving_blocks(9, (32, 16))
    (INPUTS / "footage").mkdir()
    for number, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(INPUTS / f"footage/frame{number}.png")
    for seed, name in enumerate(("first", "last")):
        Image.fromarray(moving_blocks(1, (32, 32), seed)[0]).save(INPUTS / f"{name}.png")
    Image.fromarray(np.tri(16, 32, 8, np.uint8) * 255).save(INPUTS / "mask.png")
    subprocess.run(
        [ffmpeg_path(), *f"-v error -r 16 -i {INPUTS}/footage/frame%d.png -pix_fmt yuv420p {INPUTS}/clip.mp4".split()],
        check=True,
    )
    (INPUTS / "loras").mkdir()
    shapes = {"lora_down": (4, 64), "lora_up": (64, 4)}
    lora = {f"diffusion_model.blocks.1.self_attn.v.{half}.weight": shape for half, shape in shapes.items()}
    plaid = {f"{layer}.weight": (adapter.SIDE, adapter.SIDE) for layer in range(adapter.LAYERS)}
    for name, tensors in {"loras/one": lora, "loras/two": lora, "plaid": plaid}.items():
        zeros = {key: np.zeros(shape, np.float16) for key, shape in tensors.items()}
        save_file(zeros, INPUTS / f"{name}.safetensors")
    (INPUTS / "batch.jsonl").write_text("".join(json.dumps(line) + "\n" for line in cases.BATCH))
    settle(INPUTS)


def settle(folder):
    """Gives the files the values and the date that they will have when unpacked."""
    for path in filter(Path.is_file, folder.rglob("*")):
        write_given(path, outline(path))


def run(fields, out, home, listener=None, **memory):
    request = parse_request(fields, INPUTS)
    return Runner(home, "cpu").run(request, replace(CPU, **memory), out, listener or Recorder(), True)


def stop_in_last_loop(progress):
    is_last_loop = "part 1 of" not in progress.detail
    if is_last_loop and progress.detail.startswith("step 2 "):
        raise KeyboardInterrupt


def run_jobs():
    for name, fields in cases.FINISHED.items():
        home = HOME if name in cases.MEMORY else Home(SPARE)  # The quantized weights are kept.
        run(fields, ROOT / "finished" / name, home, **cases.MEMORY.get(name, {}))
    with adapter.registered():
        run(adapter.REQUEST, ROOT / "finished/plaid", Home(SPARE))
    for name, fields in cases.UNFINISHED.items():
        out = ROOT / "unfinished" / name
        with suppress(KeyboardInterrupt):
            run(fields, out, HOME, Recorder(stop_in_last_loop))
        seed = json.loads((out / ".resume/job.json").read_text())["seed"]
        run(fields | {"seed": seed}, SPARE / name, Home(SPARE / f"home-{name}"))
        (ROOT / "unbroken").mkdir(exist_ok=True)
        shutil.copy(SPARE / name / "latents.safetensors", ROOT / f"unbroken/{name}.safetensors")
    command = f"batch {INPUTS}/batch.jsonl --out {ROOT}/batch --home {SPARE} --device cpu"
    assert run_command(parse_arguments(command.split())) == 0
    (SPARE / "a.json").write_text(json.dumps(cases.FINISHED["starter"] | {"frames": 1}))
    command = f"compare {SPARE}/a.json --out {ROOT}/compared --home {SPARE} --device cpu"
    with mock.patch("platform.platform", return_value="Linux"):
        assert run_command(parse_arguments(command.split())) == 0


def use_the_page():
    """Leaves jobs that are done (two), failed, cancelled, running and queued."""
    studio = Studio(HOME, CPU)
    queue = studio.queue
    video = cases.clip(cases.FIVE_B, image="first.png", format="h264")
    requests = [
        video,
        cases.song(seed=4, cot="off"),
        *(video | {"seed": seed} for seed in (8, 9, 10)),
        cases.cosmos(frames=1),
    ]
    os.chdir(INPUTS)
    studio.submit(requests, replace(CPU, offload="stream", budget_gib=2.0))
    settle(HOME.inputs)
    runner = Runner(HOME, "cpu")
    for _ in range(2):
        worker.run_job(queue.claim(), runner, queue, HOME)
    queue.finish(queue.claim().id, "failed", error="The disk is full.")
    queue.cancel(4)

    def report(self, progress):
        queue.report(5, progress)
        stop_in_last_loop(progress)

    with suppress(KeyboardInterrupt), mock.patch.object(worker._QueueListener, "progress", report):
        worker.run_job(queue.claim(), runner, queue, HOME)
    queue.publish(worker.WorkerUsage("cpu", False, 1, 0, 1, 1, "cpu"))
    queue.set_switch("paused", True)
    with closing(sqlite3.connect(HOME.database)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    studio.preferences.set("guardrail", False)
    tabs = {"video": {"model": cases.T2V, "recipe": "lightning", "width": 640, "height": 368, "frames": 49}}
    tabs |= {"transfer": {"resolution": "256", "chunk_frames": 93, "steps": 20}, "music": {"max_minutes": 3}}
    studio.presets.save("My laptop", MemoryOptions("8gb", "stream", "nf4", 5.5), tabs, "fast")
    ModelStore(HOME.models).add(INPUTS / "loras")
    machine = nominal_machine(MemoryOptions("8gb"))
    record = timings._Record(speeds=replace(machine.speeds, products=12e12), past={"starter denoise": [(1.0, 2.0)]})
    timings.Timings(HOME)._write(machine, record)


def plan(fields, options, home):
    task = prepare(parse_request(fields, INPUTS), options, home)
    return plan_task(task, options, nominal_machine(replace(options, preset="8gb"))).to_json()


def answers():
    schemas = {model: each.request_type.model_json_schema() for each in ADAPTERS for model in each.models}
    return {
        "signatures.json": signatures(),
        "schemas.json": schemas,
        "arguments.json": {line: vars(parse_arguments(line.split())) for line in cases.COMMAND_LINES},
        "cached.json": {
            name: [phase["name"] for phase in plan(fields, replace(CPU, dtype="float32", **memory), HOME)["phases"]]
            for name, (fields, memory) in cases.CACHED.items()
        },
        "plans.json": {name: plan(fields, MemoryOptions("8gb"), HOME) for name, fields in cases.FULL_SIZE.items()},
    }


def pack(hashed, answered):
    keys = {}
    for text in hashed:
        if FROZEN_ROOT in text or keys.keys() & KEY.findall(text):
            keys[hashlib.sha256(text.encode()).hexdigest()[:32]] = text
    shutil.rmtree(SPARE)
    with zipfile.ZipFile(ARCHIVE, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for name, value in (answered | {"keys.json": keys}).items():
            archive.writestr(name, json.dumps(value, default=str))
        for path in sorted(filter(Path.is_file, ROOT.rglob("*")), key=lambda path: path.stat().st_mtime_ns):
            name = path.relative_to(ROOT).as_posix()
            archive.writestr(name, outline(path) if name.startswith(GIVEN) else path.read_bytes())


def main():
    hashed = []

    def sha256(text):
        hashed.append(text.decode())
        return hashlib.sha256(text)

    ROOT.mkdir()
    try:
        with mock.patch.object(files, "hashlib", SimpleNamespace(sha256=sha256)):
            make_inputs()
            run_jobs()
            use_the_page()
            pack(hashed, answers())
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
