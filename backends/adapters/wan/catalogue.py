"""The published files that serve when a request names none, and stand-ins to plan with before they arrive."""

from dataclasses import dataclass, replace
from functools import lru_cache

from backends.adapters.components.wan_vae import VAE_22
from backends.adapters.contract import HubFile
from backends.adapters.wan.variants import WAN21_1_3B, WAN21_14B, Variant
from backends.engine.weights.stored import LowRank, Shape, Weight, Weights, placeholder

COMFY = "Comfy-Org/Wan-2.2"
COMFY_21 = "Comfy-Org/Wan_2.1_ComfyUI_repackaged"
LIGHTNING_RANK = 64
KIJAI = "Kijai/WanVideo_comfy"
TOKENIZER = HubFile("Wan-AI/Wan2.2-TI2V-5B-Diffusers", "tokenizer/tokenizer.json", 17_000_000)


@dataclass(frozen=True)
class Edition:
    file: HubFile
    type_name: str
    """How its large matrices are stored."""


@dataclass(frozen=True)
class PublishedLora:
    file: HubFile
    rank: int
    type_name: str


def default_edition(variant: Variant, component: str, quantization: str) -> Edition:
    """`auto` takes what is here, else a small download. A named quantization takes its own, or 16 bits to make it."""
    edition = _edition(variant, component, quantization)
    others = [_edition(variant, component, other).file for other in ("fp8", "none") if quantization == "auto"]
    substitutes = tuple(dict.fromkeys(other for other in others if other != edition.file))
    return replace(edition, file=replace(edition.file, substitutes=substitutes))


def _edition(variant: Variant, component: str, quantization: str) -> Edition:
    if component == "vae":
        name, nbytes = ("wan2.2_vae", 1_409_400_960) if variant.vae is VAE_22 else ("wan_2.1_vae", 253_815_318)
        return _comfy(f"vae/{name}", nbytes, "BF16")
    if component == "text_encoder":
        if quantization == "none":
            return _comfy("text_encoders/umt5_xxl_fp16", 11_366_399_385, "F16")
        return _comfy("text_encoders/umt5_xxl_fp8_e4m3fn_scaled", 6_735_906_897, "F8_E4M3")
    if variant is WAN21_1_3B:
        return _comfy("diffusion_models/wan2.1_t2v_1.3B_fp16", 2_838_303_560, "F16", COMFY_21)
    if variant is WAN21_14B and quantization in ("auto", "fp8"):
        return _comfy("diffusion_models/wan2.1_t2v_14B_fp8_scaled", 14_293_896_178, "F8_E4M3", COMFY_21)
    if variant is WAN21_14B:
        return _comfy("diffusion_models/wan2.1_t2v_14B_fp16", 28_580_000_000, "F16", COMFY_21)
    if variant.boundary is None:
        return _comfy("diffusion_models/wan2.2_ti2v_5B_fp16", 9_999_658_848, "F16")
    mode = _mode(variant)
    noise = _noise(component)
    if quantization == "auto":
        stem = f"Wan2.2-{mode.upper()}-A14B"
        level = f"{noise.title()}Noise"
        return Edition(HubFile(f"QuantStack/{stem}-GGUF", f"{level}/{stem}-{level}-Q4_K_M.gguf", 9_650_090_496), "Q4_K")
    if quantization == "fp8":
        return _comfy(f"diffusion_models/wan2.2_{mode}_{noise}_noise_14B_fp8_scaled", 14_293_923_632, "F8_E4M3")
    return _comfy(f"diffusion_models/wan2.2_{mode}_{noise}_noise_14B_fp16", 28_580_000_000, "F16")


def lightning_lora(variant: Variant, expert: str) -> PublishedLora | None:
    """For A14B, one half of the pair that ComfyUI's templates use. For the 5B, FastWan's."""
    if variant.vae is VAE_22:
        name = "FastWan/Wan2_2_5B_FastWanFullAttn_lora_rank_128_bf16.safetensors"
        return PublishedLora(HubFile(KIJAI, name, 660_874_456), 128, "BF16")
    if variant.boundary is None:
        return None
    version = "v1" if variant.needs_image else "v1.1"
    name = f"wan2.2_{_mode(variant)}_lightx2v_4steps_lora_{version}_{_noise(expert)}_noise"
    return PublishedLora(HubFile(COMFY, f"split_files/loras/{name}.safetensors", 1_226_977_424), LIGHTNING_RANK, "F32")


def svi_lora(expert: str) -> PublishedLora:
    """One half of Stable Video Infinity 2.0 Pro."""
    name = f"SVI_v2_PRO_Wan2.2-I2V-A14B_{_noise(expert).upper()}_lora_rank_128_fp16.safetensors"
    return PublishedLora(HubFile(KIJAI, f"LoRAs/Stable-Video-Infinity/v2.0/{name}", 1_230_000_000), 128, "F16")


def stand_ins(shapes: dict[str, Shape], type_name: str) -> dict[str, Weight]:
    """Placeholders of the sizes that an edition's tensors have."""
    return {name: placeholder(shape, _stored_type(name, shape, type_name)) for name, shape in shapes.items()}


def with_lora_stand_ins(weights: Weights, lora: PublishedLora) -> dict[str, Weight]:
    """The weights with placeholders for a LoRA that is not downloaded yet."""
    return {
        name: _with_update(weight, lora) if name.startswith("blocks.") and len(weight.shape) == 2 else weight
        for name, weight in weights.items()
    }


@lru_cache(maxsize=2048)
def _with_update(weight: Weight, lora: PublishedLora) -> Weight:
    rows, columns = weight.shape
    down = placeholder((lora.rank, columns), lora.type_name)
    up = placeholder((rows, lora.rank), lora.type_name)
    return replace(weight, low_ranks=(*weight.low_ranks, LowRank(down, up, 1)))


def _stored_type(name: str, shape: Shape, type_name: str) -> str:
    is_matrix = len(shape) == 2 and min(shape) >= 64
    if type_name == "Q4_K":  # The "_M" mix keeps two matrices of each block finer.
        if not (is_matrix and name.startswith("blocks.")):
            return "F16"
        return "Q6_K" if name.endswith(("to_v.weight", "ffn.net.2.weight")) else "Q4_K"
    return "F16" if type_name == "F8_E4M3" and not is_matrix else type_name


def _comfy(name: str, nbytes: int, type_name: str, repo: str = COMFY) -> Edition:
    return Edition(HubFile(repo, f"split_files/{name}.safetensors", nbytes), type_name)


def _mode(variant: Variant) -> str:
    return "i2v" if variant.needs_image else "t2v"


def _noise(expert: str) -> str:
    return "high" if expert == "transformer" else "low"
