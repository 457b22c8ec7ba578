"""A YuE2 checkpoint in the published layout, and a reference for it made of transformers' and diffusers' modules."""

import json
import math
import re
from dataclasses import dataclass

import torch
from diffusers.models.autoencoders.autoencoder_oobleck import OobleckDecoder
from transformers import Qwen3Config, Qwen3ForCausalLM

from backends.jobs.demo.parts import write_tiktoken
from tests.support import files
from tests.support.checkpoints import scramble

YUE2 = "yue2-3b"
FIRST_CODE, MUSIC_END = 151853, 151852
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 184704, "rope_theta": 1e6}
SHIFT, PLACES = 1.5, 16
MULTIPLIERS, STRIDES = [1, 1, 2, 2, 3, 4], [2, 2, 4, 4, 5, 6]
VAE_NUMBERS = [
    (r"^conv1", "layers.0"), (r"^snake1", "layers.7"), (r"^conv2", "layers.8"),
    (r"^block\.(\d)", lambda match: f"layers.{int(match[1]) + 1}"),
    (r"res_unit(\d)\.(\w+)", lambda match: f"layers.{int(match[1]) + 1}.layers.{UNIT_PARTS.index(match[2])}"),
    (r"snake1", "layers.0"), (r"conv_t1", "layers.1"),
]  # fmt: skip
UNIT_PARTS = ("snake1", "conv1", "snake2", "conv2")


def song_request(folder, **fields):
    config = {
        "abc": {"min_tokens": 4, "max_tokens": 6},
        "semantic": {"min_tokens": 8, "max_tokens": 20},
        "ode_steps": 2,
    }
    request = {"checkpoint": str(folder), "style": "folk", "lyrics": "[Verse]\nla 星", "seed": 3, "config": config}
    return {name: value for name, value in (request | fields).items() if value is not None}


@dataclass
class Reference:
    folder: object
    tokens: Qwen3ForCausalLM
    acoustic: object
    ends: torch.nn.ModuleDict
    places: torch.Tensor
    vae: OobleckDecoder

    def logits(self, ids):
        return self.tokens(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]

    def velocity(self, ids, latents, time):
        cache = self.tokens.model(torch.tensor([ids]), use_cache=True).past_key_values
        angles = SHIFT * time / (1 + (SHIFT - 1) * time) * 10000 ** (-torch.arange(128) / 128)
        x = self.ends.vae2llm(torch.nn.functional.pad(latents, (0, 0, 1, 1)))
        x = x + self.ends.time_embedder.mlp(torch.cat([angles.cos(), angles.sin()]))
        x = x + self.places[torch.arange(len(x)).clamp_max(PLACES - 1)]
        no_mask = {"full_attention": torch.zeros(1, 1, len(x), len(ids) + len(x))}
        hidden = self.acoustic(inputs_embeds=x[None], past_key_values=cache, attention_mask=no_mask).last_hidden_state
        return self.ends.llm2vae(hidden[0, 1:-1])

    def solve(self, prefix, codes, noise, steps):
        ids, latents = [*prefix, *codes, MUSIC_END], noise
        for step in range(steps):
            time = 1 - step / steps
            middle = latents - self.velocity(ids, latents, time) / steps / 2
            latents = latents - self.velocity(ids, middle, time - 0.5 / steps) / steps
        return latents


def build_yue2(root):
    folder, width, linear = root / "YuE2-3B", SIZES["hidden_size"], torch.nn.Linear
    tokens = scramble(Qwen3ForCausalLM(Qwen3Config(**SIZES, tie_word_embeddings=False)), 1)
    tokens.model.embed_tokens.weight *= math.sqrt(width)
    acoustic = scramble(Qwen3ForCausalLM(Qwen3Config(**SIZES | {"vocab_size": 1})), 2).model
    acoustic.norm = tokens.model.norm
    time = torch.nn.ModuleDict({"mlp": torch.nn.Sequential(linear(256, width), torch.nn.SiLU(), linear(width, width))})
    ends = torch.nn.ModuleDict({"vae2llm": linear(64, width), "llm2vae": linear(width, 64), "time_embedder": time})
    places = torch.randn(PLACES, width, generator=torch.Generator().manual_seed(0))
    state = tokens.state_dict() | scramble(ends, 3).state_dict() | {"latent_pos_embed.pe": places}
    for name, tensor in acoustic.layers.state_dict().items():
        state["model.layers." + name.replace(".", ".nar_", 1).replace("post_attention", "pre_mlp")] = tensor
    stored = {name: tensor.copy_(tensor.bfloat16()).bfloat16() for name, tensor in state.items()}
    files.save(folder / "model.safetensors", stored)
    config = SIZES | {"model_type": "yue2", "max_latent_frames": PLACES, "timestep_shift": SHIFT}
    (folder / "config.json").write_text(json.dumps(config))
    write_tiktoken(folder / "qwen.tiktoken")

    vae, stored = scramble(OobleckDecoder(2, 64, 2, STRIDES[::-1], MULTIPLIERS), 4), {}
    for name, tensor in vae.state_dict().items():
        tensor *= 0.6 if name.endswith(("weight_g", "alpha", "beta")) else 1  # Keeps it from clipping.
        for pattern, replacement in VAE_NUMBERS:
            name = re.sub(pattern, replacement, name)
        stored[f"decoder.{name}"] = tensor.flatten() if name.endswith(("alpha", "beta")) else tensor
    files.save(root / "YuE2-Vae/model.safetensors", stored)
    config = {"model_type": "yue2_vae", "decoder_config": {"channels": 2, "c_mults": MULTIPLIERS, "strides": STRIDES}}
    (root / "YuE2-Vae/config.json").write_text(json.dumps(config))
    return Reference(folder, tokens, acoustic, ends, places, vae)
