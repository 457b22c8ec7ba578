"""Records small files as other libraries write them, with the weights that those libraries read back from them.

pip install --no-deps --target DIR peft lycoris-lora einops toml comfy-kitchen optimum-quanto
PYTHONPATH=DIR python -m tests.support.record_makers
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save, save_file
from torch import nn

from tests.support.files import json_tensor

RECORD = Path(__file__).with_name("makers.npz")
LIBRARIES = ("peft", "lycoris-lora", "comfy-kitchen", "optimum-quanto")


class Layers(nn.Module):
    def __init__(self, inputs=24, outputs=16):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(inputs, outputs)
        self.second = nn.Linear(outputs, inputs)


def as_if_trained(parameters):
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn_like(parameter)


def from_peft(folder, config):
    import peft

    model = peft.get_peft_model(Layers(), config)
    as_if_trained(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    return model.merge_and_unload().state_dict()


def from_lycoris(folder, **settings):
    from lycoris import LycorisNetwork, create_lycoris

    model = Layers()
    LycorisNetwork.apply_preset({"target_name": ["first", "second"]})
    network = create_lycoris(model, 1.0, **{"linear_dim": 2, "linear_alpha": 3} | settings)
    network.apply_to()
    as_if_trained(network.parameters())
    save_file({name: each.contiguous() for name, each in network.state_dict().items()}, folder / "a.safetensors")
    # What training saw: each layer's answer to the identity matrix.
    return {
        f"{name}.weight": (layer(torch.eye(layer.in_features)) - layer.bias).T for name, layer in model.named_children()
    }


def from_comfy_kitchen(folder, group):
    from comfy_kitchen.tensor import TensorWiseINT8Layout as Layout

    weight = Layers(512, 4).first.weight.data
    codes, params = Layout.quantize(weight, is_weight=True, per_channel=True, convrot=True, convrot_groupsize=group)
    record = json_tensor({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group})
    tensors = {"first.weight": codes, "first.weight_scale": params.scale, "first.comfy_quant": record}
    save_file(tensors, folder / "a.safetensors")
    return {"first.weight": Layout.dequantize(codes, params)}


def from_quanto(folder, type_name):
    from optimum import quanto

    model = Layers()
    quanto.quantize(model, weights=getattr(quanto, type_name))
    quanto.freeze(model)
    save_file(model.state_dict(), folder / "a.safetensors")
    return {f"{name}.weight": layer.weight.dequantize() for name, layer in model.named_children()}


def cases():
    from peft import LoHaConfig, LoKrConfig, LoraConfig

    layers = {"target_modules": ["first", "second"], "r": 2}
    patterns = {"rank_pattern": {"second": 4}, "alpha_pattern": {"sec.*": 7}}
    peft_configs = {
        "LoRA": LoraConfig(**layers, lora_alpha=5),
        "rsLoRA with patterns": LoraConfig(**layers, **patterns, lora_alpha=5, use_rslora=True),
        "LoRA with biases": LoraConfig(**layers, lora_alpha=5, lora_bias=True),
        "DoRA": LoraConfig(**layers, lora_alpha=5, use_dora=True),
        "LoKr": LoKrConfig(**layers | {"r": 1}, alpha=5, decompose_both=True),
        "LoKr of whole factors": LoKrConfig(**layers | {"r": 8}, alpha=5),
        "LoHa": LoHaConfig(**layers, alpha=5),
    }
    lycoris_settings = {
        "LoKr": {"algo": "lokr", "factor": 2},
        "LoKr of four parts": {"algo": "lokr", "linear_dim": 1, "decompose_both": True},
        "LoKr of whole factors": {"algo": "lokr", "linear_dim": 10000},
        "LoHa": {"algo": "loha"},
        "DoRA by rows": {"algo": "lora", "dora_wd": True, "wd_on_output": True},
        "DoRA by columns": {"algo": "lora", "dora_wd": True, "wd_on_output": False},
        "LoKr with DoRA": {"algo": "lokr", "factor": 2, "dora_wd": True},
    }
    for name, config in peft_configs.items():
        yield f"adapter/peft {name}", from_peft, {"config": config}
    for name, settings in lycoris_settings.items():
        yield f"adapter/LyCORIS {name}", from_lycoris, settings
    for group in (64, 256):
        yield f"encoding/ConvRot {group}", from_comfy_kitchen, {"group": group}
    for type_name in ("qint8", "qfloat8"):
        yield f"encoding/quanto {type_name}", from_quanto, {"type_name": type_name}


def main():
    contents = {"base": save(Layers().state_dict())}
    contents["versions"] = json.dumps({name: version(name) for name in LIBRARIES}).encode()
    for name, write, settings in cases():
        with tempfile.TemporaryDirectory() as folder:
            expected = write(Path(folder), **settings)
            contents |= {f"{name}/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}
        contents[f"{name}/expected"] = save({key: each.detach().contiguous() for key, each in expected.items()})
    np.savez_compressed(RECORD, **{name: np.frombuffer(raw, np.uint8) for name, raw in contents.items()})


if __name__ == "__main__":
    main()
