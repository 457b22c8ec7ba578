"""What is inferred from a LoRA's name is right, and is said with the file's name."""

import pytest

from backends.errors import BadInput
from tests.support import files
from tests.support.jobs import FIVE_B, I2V, T2V


@pytest.fixture
def plan(shoehorn, tmp_path, pictures):
    """Plans the default weights, which are not downloaded, with full-size LoRAs of these names."""

    def plan(*names, model=T2V, prefixes=("",), lora=None, **fields):
        width = 3072 if model == FIVE_B else 5120
        pair = {"blocks.0.self_attn.q.lora_A.weight": (2, width), "blocks.0.self_attn.q.lora_B.weight": (width, 2)}
        shapes = {prefix + key: shape for prefix in prefixes for key, shape in pair.items()}
        paths = [files.write_header_only(tmp_path / f"{name}.safetensors", shapes) for name in names]
        request = {"model": model, "prompt": "a fox", "loras": [{"path": str(path)} | (lora or {}) for path in paths]}
        return shoehorn.plan(request | ({"image": pictures["image"]} if model == I2V else {}) | fields)

    return plan


def published(job):
    return [download.name.lower() for download in job.task.downloads if "lora" in download.name]


def about(job, name):
    return " ".join(notice for notice in job.notices if f"{name}.safetensors" in notice)


def updated(job):
    experts = job.task.components.experts.values()
    return [[update.scale for update in each.weights["blocks.0.attn1.to_q.weight"].low_ranks] for each in experts]


def test_everyday_names_leave_the_lightning_pair_in(plan):
    job = plan("orbit_2000steps_high", "turbo_car_high", "lightning_strike_low", recipe="lightning")
    assert (len(published(job)), job.task.request.lightning_loras) == (2, True)
    assert not any("left out" in notice for notice in job.notices)


def test_a_distillation_replaces_the_published_lora_of_its_own_expert_and_is_named(plan):
    job = plan("lightx2v_4step", recipe="lightning")
    assert (published(job), "Lightning LoRA is left out" in about(job, "lightx2v_4step")) == ([], True)

    job = plan("lightx2v_high_noise", recipe="lightning")
    assert ["low_noise" in name for name in published(job)] == [True]
    assert "high-noise Lightning LoRA is left out" in about(job, "lightx2v_high_noise")
    assert job.task.request.lightning_loras is None  # So that the result's request does the same again.

    assert len(published(plan("lightx2v_4step", lora={"strength": 0}, recipe="lightning"))) == 2
    job = plan("lightx2v_4step", recipe="lightning", lightning_loras=True)
    assert (len(published(job)), "on top" in about(job, "lightx2v_4step")) == (2, True)


def test_the_5b_and_svi_have_published_loras_too(plan):
    assert ["fastwan" in name for name in published(plan(model=FIVE_B, recipe="lightning"))] == [True]
    assert published(plan("Wan22_TI2V_5B_Turbo", model=FIVE_B, recipe="lightning")) == []
    assert sum("svi_" in name for name in published(plan("cosvideo", model=I2V, recipe="svi"))) == 2
    job = plan("my_SVI_HIGH", model=I2V, recipe="svi")
    assert ["_low_" in name for name in published(job) if "svi_" in name] == [True]
    assert "SVI LoRA is left out" in about(job, "my_SVI_HIGH")


def test_only_a_stated_expert_goes_unsaid(plan):
    names = {"a_H": "high", "a_L": "low", "b_HN": "high", "b_LN": "low", "low_poly": "both"}
    unsaid = {"c_high_noise": "high", "c_low_noise": "low", "plain": "both"}
    job = plan(*names, *unsaid)
    assert [lora.expert for lora in job.task.request.loras] == [*names.values(), *unsaid.values()]
    assert [len(updates) for updates in updated(job)] == [5, 5]
    assert [name for name in (*names, *unsaid) if about(job, name)] == list(names)
    assert not about(plan("a_H", lora={"expert": "high"}), "a_H")


def test_half_a_pair_stays_with_its_expert_and_its_other_half_is_named(plan):
    job = plan("orbit_low_noise")
    assert (updated(job), "add the high-noise half" in about(job, "orbit_low_noise")) == ([[], [1]], True)
    assert "seems to be orbit_low_noise.safetensors" in about(plan("orbit_high_noise"), "orbit_high_noise")


def test_experts_in_the_keys_win_over_the_name(plan):
    both = ("transformer.", "transformer_2.")
    assert updated(plan("a_low", prefixes=both, lora={"strength": 2, "strength_2": 3})) == [[2], [3]]
    assert updated(plan("a_low", prefixes=both, lora={"expert": "high"})) == [[1], []]
    assert updated(plan("b", prefixes=both[1:])) == [[], [1]]
    with pytest.raises(BadInput, match="only a low-noise LoRA"):
        plan("b", prefixes=both[1:], lora={"expert": "high"})


def test_what_has_no_effect_is_said_or_refused(plan):
    assert "runs no step" in about(plan("a_high_noise", boundary=1), "a_high_noise")
    assert '"strength_2" is not used' in about(plan("a_high_noise", lora={"strength_2": 2}), "a_high_noise")
    with pytest.raises(BadInput, match=r"loras\.0\.strength_2"):
        plan("b", model=FIVE_B, lora={"strength_2": 2})
