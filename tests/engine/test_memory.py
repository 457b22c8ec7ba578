"""The bytes that a job's tensors really hold stay within its plan. On the CPU they are counted one by one."""

import gc
import weakref

import pytest

from backends.engine.kernels.plain import Kernels
from tests.support.cosmos import COSMOS
from tests.support.jobs import FIVE_B, I2V, T2V, Recorder
from tests.support.live_bytes import LiveBytes
from tests.support.transfer import moving_blocks, save_frames, transfer_request
from tests.support.yue2 import song_request


@pytest.fixture(autouse=True)
def _no_collector():
    """A tensor that only the cycle collector would free can still be there when the next phase starts."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(("model", "quantization"), [(T2V, "none"), (I2V, "nf4"), (FIVE_B, "int8"), (COSMOS, "fp8")])
@pytest.mark.parametrize("tight", [False, True])
def test_each_phase_stays_within_its_plan(shoehorn, ask, cosmos, pictures, model, quantization, tight):
    request = ask(FIVE_B if model == COSMOS else model, width=256, height=256, frames=9, steps=3)
    if model == COSMOS:
        request |= {
            "model": model,
            "checkpoint": str(cosmos),
            "guardrail": False,
            "sound": True,
            "image": pictures["image"],
        }
    memory = {"offload": "disk", "quantization": quantization}
    memory |= {"budget_gib": shoehorn.smallest_budget(request, "", **memory) if tight else None}
    plan = shoehorn.plan(request, **memory).plan
    with LiveBytes() as counter:
        job = shoehorn.run(request, Recorder(counter.enter), **memory)
    for phase in plan.phases:
        # On the CPU the counter also sees what the plan puts in RAM: the solver's history, spilled frames,
        # and the text tower's results.
        in_ram = 16 * job.latents.nbytes if "denoise" in phase.name else phase.settings.get("spill_bytes", 0)
        if phase.name == "text":
            in_ram = sum(path.stat().st_size for path in shoehorn.home.cache.glob("text-towers/*"))
        assert 0 < counter.peaks[phase.name] <= phase.vram_bytes + in_ram


@pytest.mark.parametrize(("quantization", "kv_cache", "tight"), [("none", "full", False), ("nf4", "int8", True)])
def test_each_phase_of_a_song_stays_within_its_plan(shoehorn, yue2, quantization, kv_cache, tight):
    """Counted from the job's start, since a song's phases hand weights and a cache on."""
    request = song_request(yue2.folder, lyrics="la " * 300, cfg_scale=1.5, kv_cache=kv_cache)
    memory = {"offload": "disk", "quantization": quantization}
    memory |= {"budget_gib": shoehorn.smallest_budget(request, "", **memory) if tight else None}
    plan = shoehorn.plan(request, **memory).plan
    with LiveBytes() as counter:
        shoehorn.run(request, Recorder(lambda progress: setattr(counter, "phase", progress.phase)), **memory)
    score_memory = sum(path.stat().st_size for path in shoehorn.home.cache.glob("score-memories/*"))
    for phase in plan.phases:
        assert 0 < counter.peaks[phase.name] <= phase.vram_bytes + score_memory * (phase.name == "tokens")


@pytest.mark.parametrize("tight", [False, True])
def test_a_transfer_job_stays_within_its_plan_in_every_chunk(shoehorn, transfer, tmp_path, tight):
    """Counted from the job's start, so that what one chunk or control leaves behind shows."""
    video = save_frames(tmp_path / "frames", moving_blocks(9, (192, 128)))
    request = transfer_request(transfer, video, width=192, height=128, chunk_frames=5, steps=1)
    request["controls"] = {"edge": {"mask": video}, "depth": {"video": video}}
    memory = {"offload": "disk", "quantization": "int8" if tight else "none"}
    memory |= {"budget_gib": shoehorn.smallest_budget(request, "", **memory) if tight else None}
    plan, at_start = shoehorn.plan(request, **memory).plan, []

    def note(progress):
        counter.phase = progress.phase
        at_start.extend([counter.live] * (progress.phase == "finish"))

    with LiveBytes() as counter:
        job = shoehorn.run(request, Recorder(note), **memory)
    on_host = (
        20 * job.latents.nbytes + 2 * 512 * (96 + 3 * 24) * 4 + 2 * 192 * 128 * 3 * 4
    )  # Also prompts, and a frame.
    for phase in (phase for phase in plan.phases if phase.name in ("text", "encode", "denoise", "decode")):
        assert 0 < counter.peaks[phase.name] <= phase.vram_bytes + on_host + phase.settings.get("spill_bytes", 0)
    assert max(at_start) < on_host


def test_transfers_close_count_is_of_the_weights_that_are_expanded_at_once(shoehorn, transfer, tmp_path, monkeypatch):
    request = transfer_request(transfer, save_frames(tmp_path / "frames", moving_blocks(5)), steps=1)
    task, expand, alive, levels = shoehorn.plan(request).task, Kernels.expand_scaled, weakref.WeakSet(), []

    def counting(kernels, data, scale, out):
        alive.add(out.untyped_storage())
        levels.append(sum(storage.nbytes() for storage in alive))
        return expand(kernels, data, scale, out)

    def counted(method):
        return next(each for each in task.demands(method, "float32") if each.name == "denoise").setups[0].lean_bytes

    monkeypatch.setattr(Kernels, "expand_scaled", counting)
    shoehorn.run(request, quantization="int8")
    assert counted("int8") - counted("none") == max(levels)


def test_nothing_stays_loaded_after_a_job_unless_nothing_is_offloaded(shoehorn, ask):
    with LiveBytes() as counter:
        shoehorn.run(ask(T2V), offload="none")
        kept = counter.live
        shoehorn.run(ask(T2V), offload="phase")
        assert counter.live < 0.01 * kept


def test_one_expert_is_loaded_at_a_time(shoehorn, ask):
    levels = {}
    with LiveBytes() as counter:
        shoehorn.run(
            ask(T2V),
            Recorder(lambda progress: levels.setdefault(progress.phase, []).append(counter.live)),
            offload="phase",
        )
    assert levels["denoise_low"][0] < 0.05 * max(levels["denoise_high"])
    assert max(levels["denoise_low"]) < 1.05 * max(levels["denoise_high"])
