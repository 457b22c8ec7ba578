"""Full-size checkpoint folders of random weights: bfloat16, or NF4 packed by bitsandbytes as the published one is."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from backends.adapters.components.wan_vae import VAE_22
from backends.adapters.cosmos3.config import EDGE, NANO, PUBLISHED, TransformerConfig
from backends.engine.vae.config import VaeConfig
from benchmarks.weights import random_weight, write_safetensors
from tests.support.cosmos import byte_tokenizer, karras_scheduler
from training.folder import vae_config

WEIGHTS = "diffusion_pytorch_model.safetensors"
NF4 = {
    "quant_method": "bitsandbytes",
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": "bfloat16",
}


def write_folders(root: Path, names: Iterable[str]) -> None:
    """Of "nf4" and "bf16", which are Nano, and "edge"."""
    for name in names:
        partial = root / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        write_folder(partial, PUBLISHED[EDGE if name == "edge" else NANO], VAE_22, is_nf4=name == "nf4")
        partial.rename(root / name)


def write_folder(folder: Path, config: TransformerConfig, vae: VaeConfig, is_nf4: bool) -> None:
    """With action heads, and without sound."""
    saved = config.model_dump(exclude_none=True)
    saved |= {"_class_name": "Cosmos3OmniTransformer", "sound_gen": False, "action_gen": True}
    saved |= {"quantization_config": NF4} if is_nf4 else {}
    for name, values in (("transformer", saved), ("vae", vae_config(vae) | {"_class_name": "AutoencoderKLWan"})):
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(values))
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Cosmos3OmniPipeline"}))
    byte_tokenizer().save_pretrained(folder / "text_tokenizer")
    karras_scheduler().save_pretrained(folder / "scheduler")
    write_safetensors(folder / "vae" / WEIGHTS, vae.encoder_shapes() | vae.decoder_shapes(), str)

    # The stock model also wants the weights that never affect its output.
    shapes = config.shapes(with_sound=False) | config.action_shapes()
    last = f"layers.{config.num_hidden_layers - 1}."
    shapes |= {name.replace("layers.0.", last): shape for name, shape in shapes.items() if name.startswith("layers.0.")}
    shapes |= {"lm_head.weight": shapes["embed_tokens.weight"], "norm.weight": shapes["norm_moe_gen.weight"]}
    if not is_nf4:
        write_safetensors(folder / "transformer" / WEIGHTS, shapes, str)
        return
    from bitsandbytes.functional import quantize_4bit

    tensors: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        tensor = random_weight(name, shape)
        if len(shape) == 2 and not name.startswith(("time_embedder", "embed_tokens", "action_")):
            tensor, state = quantize_4bit(tensor, blocksize=64, quant_type="nf4", compress_statistics=True)
            tensors |= {f"{name}.{key}": part.cpu().clone() for key, part in state.as_dict(packed=True).items()}
        tensors[name] = tensor.cpu()
    save_file(tensors, folder / "transformer" / WEIGHTS, {"format": "pt"})
