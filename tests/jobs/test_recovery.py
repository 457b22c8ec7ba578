"""Every family goes on to the same bytes after an interruption, a shortage of memory and a full disk."""

import errno
import itertools
import os
import threading
from collections import Counter

import pytest
import torch

from backends.engine import savepoint
from backends.engine.devices import container, ram
from backends.engine.devices.shortage import short_of
from backends.engine.kernels.attention import sdpa
from backends.engine.sampling import solver
from backends.engine.sampling.saver import Saver
from backends.errors import BadInput, Cancelled, DeadEnd, JobFailed
from backends.jobs.queue import worker
from backends.jobs.queue.database import Queue
from backends.store.timings import Timings
from backends.units import GIB
from tests.support.jobs import Recorder
from tests.support.samples import FAMILIES, contents
from tests.support.shortages import SHORTAGES

STEPPING = ("denoise", "score", "tokens", "solve")


def fail_once_in_each_phase(errors):
    """In a loop, after its first step or token."""
    heard, failed = Counter(), []

    def fail(progress):
        heard[progress.phase] += 1
        is_due = heard[progress.phase] > 2 and not progress.detail.startswith("step 1 ")
        if progress.phase not in failed and (is_due or not progress.phase.startswith(STEPPING)):
            failed.append(progress.phase)
            raise next(errors)()

    return Recorder(fail), failed


@pytest.mark.parametrize("family", FAMILIES)
def test_running_out_of_memory_in_every_phase_changes_nothing(shoehorn, samples, unbroken, monkeypatch, family):
    expected = unbroken(family)
    monkeypatch.setattr(Timings, "learn", pytest.fail)
    listener, failed = fail_once_in_each_phase(itertools.cycle(SHORTAGES))
    # At their smallest from the start, so that no phase can step down to settings that round differently.
    job = shoehorn.run(samples[family], listener, offload="phase", tight_phase="*")
    assert set(failed) >= set(expected.result["seconds"])
    assert contents(job.out, job.result) == contents(expected.out, expected.result)
    assert len(listener.previews) == expected.previews
    assert sum("ran out of memory" in warning for warning in job.result["warnings"]) == len(failed)
    assert (job.result["plan"]["offload"], job.result["plan"]["quantization"]) == ("disk", "none")
    assert listener.heard[-1].detail.endswith("after running out of memory")
    if family == "song":
        assert Counter(each.detail.partition(",")[0] for each in listener.heard)["1 tokens"] == 1


def test_a_shortage_that_lasts_ends_the_job_at_its_smallest_and_keeps_its_work(shoehorn, ask, tmp_path):
    def fail(progress):
        if progress.phase == "decode":
            raise torch.OutOfMemoryError

    request, listener = ask(steps=1, frames=1, guidance=1), Recorder(fail)
    with pytest.raises(JobFailed, match="decode phase, even at its smallest"):
        shoehorn.run(request, listener, tmp_path / "job")
    listener.on_progress = None
    shoehorn.run(request, listener, tmp_path / "job")
    assert len(listener.previews) == 1


def test_only_a_shortage_is_called_one(monkeypatch):
    others = [RuntimeError("CUDA error: an illegal memory access was encountered"), ValueError("CUDA out of memory")]
    others += [RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), OSError(errno.ENOSPC, "out of memory.png")]
    others += [BadInput("XPU out of memory"), RuntimeError("out of resource: shared memory"), Cancelled()]
    assert [short_of(error) for error in others] == [None] * len(others)
    assert short_of(OSError(errno.ENOMEM, "Cannot allocate memory")) == "ram"

    def full(*_, **__):
        raise SHORTAGES[0]()

    monkeypatch.setattr(sdpa.F, "scaled_dot_product_attention", full)
    with pytest.raises(torch.OutOfMemoryError):  # Taken for a refusal, it would change the backend for good.
        sdpa.fastest_backend(sdpa.Device(), torch.float32, 16, container.GROUPS / "absent")


def test_a_resumed_job_keeps_the_settings_that_it_began_with(shoehorn, ask, tmp_path):
    def stop(progress):
        if progress.detail.startswith("step 2"):
            raise KeyboardInterrupt

    request, out = ask(steps=2, frames=1, guidance=1), tmp_path / "job"
    tight = shoehorn.plan(request, budget_gib=1e-9).plan.phase("denoise").settings
    assert tight != shoehorn.plan(request).plan.phase("denoise").settings
    with pytest.raises(KeyboardInterrupt):
        shoehorn.run(request, Recorder(stop), out, tight_phase="denoise")
    (out / ".resume/.0123abcd.job.json").touch()  # As a kill leaves them.
    (out / ".resume/shoehorn/out").mkdir()
    (out / ".resume/shoehorn/out/.0123abcd.image.png").touch()
    job = shoehorn.run(request, out=out)
    assert job.phase("denoise")["settings"] == tight
    assert "Resumed after step 1 of 2." in job.result["warnings"]
    assert sorted(os.listdir(out)) == ["image.png", "latents.safetensors", "result.json"]


def test_a_seed_that_led_nowhere_is_not_drawn_again(shoehorn, ask, tmp_path):
    def fail(progress):
        raise DeadEnd

    with pytest.raises(DeadEnd):
        shoehorn.run(ask(seed=None), Recorder(fail), tmp_path / "job")
    assert not (tmp_path / "job/.resume/job.json").exists()


def test_a_job_that_filled_the_disk_goes_on_when_it_is_queued_again(shoehorn, ask, monkeypatch):
    def full(path, tensors):
        raise OSError(errno.ENOSPC, "No space left on device")

    def serve():
        job = queue.add(ask(steps=3, frames=1, guidance=1, seed=None), {})
        assert worker.run_job(queue.claim(), shoehorn.runner, queue, shoehorn.home)
        return queue.get(job)

    queue = Queue(shoehorn.home.database)
    with monkeypatch.context() as patch:
        patch.setattr(savepoint, "save_tensors", full)
        patch.setattr(solver, "SAVE_EVERY_SECONDS", 0)
        assert "The disk is full" in serve().error
    assert "Resumed after step 2 of 3." in serve().result["warnings"]
    assert os.listdir(shoehorn.home.outputs) == ["000002"]


def test_a_job_is_not_made_twice_if_its_worker_died_as_it_ended(shoehorn, ask, monkeypatch):
    queue = Queue(shoehorn.home.database)
    job = queue.add(ask(steps=1, frames=1, guidance=1, seed=None), {})
    made = worker._result_of(queue.claim(), shoehorn.runner, queue, shoehorn.home)
    queue.release("killed")
    worker.run_job(queue.claim(), shoehorn.runner, queue, shoehorn.home)
    assert queue.get(job).result == made


def test_saving_does_not_hold_the_loop_up_and_ends_with_the_last_state():
    saved, may_end = [], threading.Event()
    with Saver(0) as saver:
        for state in range(3):
            saver.offer(lambda state=state: saved.append(may_end.wait(10) and state))
        may_end.set()
    assert saved == [0, 2]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/memory.max": GIB,
                "a/memory.current": 900,
                "a/memory.stat": "inactive_file 800",
            },
        ),
        (
            "4:cpu,memory:/docker/b\n0::/",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.usage_in_bytes": 900,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 800",
            },
        ),
    ],
)
def test_a_containers_limit_bounds_the_ram(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(container, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(container, "GROUPS", tmp_path)
    assert ram.total_and_available_bytes() == (GIB, GIB - 100)
    assert ram.pinnable_bytes() < GIB / 2
