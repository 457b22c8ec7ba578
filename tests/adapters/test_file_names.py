"""What is read from a weight file's name, and what is not."""

from pathlib import Path

import pytest

from backends.adapters.components.file_names import half_beside, is_named_distilled, named_expert, pair_name, pair_up

STATED = {
    "HighNoise/Wan2.2-T2V-A14B-HighNoise-Q4_K_M.gguf": "high",
    "wan2.2_i2v_low_noise_14B_fp8_scaled.safetensors": "low",
    "Seko-V1/low_noise_model.safetensors": "low",
    "low_noise_model/diffusion_pytorch_model.safetensors": "low",
    "low_poly_high_noise.safetensors": "high",
    "high_noise/low_poly.safetensors": "high",
    "LOWNOISE.gguf": "low",
    "环绕镜头高噪.safetensors": "high",
}
GUESSED = {
    "Wan2_2-I2V-A14B-HIGH_fp8_e4m3fn_scaled_KJ.safetensors": "high",
    "orbit_H.safetensors": "high",
    "orbit-L.SafeTensors": "low",
    "orbit_l_v2_e40.safetensors": "low",
    "orbit_HN.safetensors": "high",
    "wan22_LN_orbit.safetensors": "low",
    "orbit_2000steps_high.safetensors": "high",
    "OrbitLow.safetensors": "low",
    "LOW_orbit.safetensors": "low",
    "low_poly_high.safetensors": "high",
    "high_heels_L.safetensors": "low",
    "low/orbit.safetensors": "low",
    "wan22_high_low_merge.safetensors": "both",
    "Wan2.2_HighLow_mix.gguf": "both",
}
UNSAID = [
    "yellow_highway_slow.safetensors",
    "high quality/model.gguf",
    "low_poly.safetensors",
    "wan22_high_heels_v2.safetensors",
    "LOW_ANGLE_shot.safetensors",
    "sky_high.safetensors",
    "high_above_the_clouds.safetensors",
    "wan2.1-t2v-14b-Q3_K_L.gguf",
    "h_r_giger.safetensors",
    "artefacts_H264.safetensors",
]


def test_experts_from_names():
    found = {name: named_expert(Path(name)) for name in (*STATED, *GUESSED, *UNSAID)}
    assert {name: named.expert for name, named in found.items() if named and not named.is_guess} == STATED
    assert {name: named.expert for name, named in found.items() if named and named.is_guess} == GUESSED


def test_the_other_half_shows_that_a_word_names_an_expert(tmp_path):
    paths = {name: tmp_path / f"{name}.safetensors" for name in ("high_orbit", "low_orbit", "high_angle", "low_angle")}
    for path in paths.values():
        path.touch()
    found = {name: named.expert for name, path in paths.items() if (named := named_expert(path))}
    assert found == {"high_orbit": "high", "low_orbit": "low"}
    assert half_beside(paths["high_orbit"], "high") == paths["low_orbit"]


@pytest.mark.parametrize(
    ("high", "low", "name"),
    [
        ("a/orbit_H", "a/orbit_L", "orbit"),
        ("a/high_heels_high_noise_v2", "a/high_heels_low_noise_v2", "high_heels_v2"),
        ("a/OrbitHigh_e50", "a/OrbitLow_e80", "Orbit_e50"),
        ("Seko-V1.1/high_noise_model", "Seko-V1.1/low_noise_model", "Seko-V1.1"),
        ("a/HighNoise/Wan-HighNoise-Q4_K_M", "a/LowNoise/Wan-LowNoise-Q4_K_M", "Wan-Q4_K_M"),
    ],
)
def test_pairs(high, low, name):
    high, low, elsewhere, unlike = (Path(f"{each}.gguf") for each in (high, low, f"b/{Path(low).name}", "a/zoom_L"))
    assert pair_up([high], [elsewhere, unlike, low]) == {high: low}
    assert pair_name(high) == name


def test_versions_pair_with_their_own_and_a_doubtful_half_with_none():
    highs = [Path(f"orbit_{version}_high.gguf") for version in ("v1", "v2")]
    lows = [Path(f"orbit_{version}_low.gguf") for version in ("v2", "v1")]
    assert pair_up(highs, lows) == dict(zip(highs, reversed(lows), strict=True))
    assert pair_up([Path("orbit_high.gguf")], lows) == {}


def test_distillations_from_names():
    distilled = [
        "wan2.2_t2v_lightx2v_4steps_lora_v1.1_high_noise",
        "Wan2.2-Lightning_I2V-A14B-4steps-lora_HIGH_fp16",
        "Wan22_TI2V_5B_Turbo_lora_rank_64_fp16",
        "Wan2_2_5B_FastWanFullAttn_lora_rank_128_bf16",
        "Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1/high_noise_model",
        "Wan21_CausVid_14B_T2V_lora_rank32",
        "lightning_low",
        "my 8 steps",
    ]
    others = [
        "orbit_2000steps_high",
        "orbit_1004_steps",
        "orbit_v2_steps_3000",
        "turbo_car_high",
        "lightning_strike_low",
        "wan22_blue_lightning_high",
        "Lightning/orbit_high",
    ]
    assert [name for name in distilled + others if is_named_distilled(Path(f"{name}.safetensors"))] == distilled
