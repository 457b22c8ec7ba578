"""Reads an adapter file in any dialect: which modules it updates, with what, and on what scale."""

import math
import re
import struct
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from backends.engine.weights.encodings import is_scale_name
from backends.engine.weights.peft_config import HEADER_KEY, SIDE_FILE, PeftConfig, read_peft_configs, side_file
from backends.engine.weights.reader import WeightFile, open_weights
from backends.engine.weights.stored import Weight
from backends.errors import BadInput

MAX_KEY_CHARACTERS = 300
ROLES = {
    "down": r"(?:lora_A|lora_down|lora\.down)(?:\.\w+)?\.weight|lora_A|A",
    "up": r"(?:lora_B|lora_up|lora\.up)(?:\.\w+)?\.weight|lora_B|B",
    "up_bias": r"(?:lora_B|lora_up)(?:\.\w+)?\.bias",
    "alpha": r"alpha|lora_alpha",
    "magnitude": r"dora_scale|magnitude|lora_magnitude_vector(?:\.\w+){0,2}",
    "weight": r"diff|w_norm",
    "bias": r"diff_b|b_norm",
    "modulation": r"diff_m",
    **{f"lokr_w{number}{half}": rf"lokr_w{number}{half}(?:\.default)?" for number in "12" for half in ("", "_a", "_b")},
    **{f"hada_w{number}_{half}": rf"hada_w{number}_{half}(?:\.default)?" for number in "12" for half in "ab"},
}
"""What a tensor is to its module, and how each trainer ends its key."""

_KEY = re.compile(r"(?P<module>.+?)\.(?:" + "|".join(f"(?P<{role}>{end})" for role, end in ROLES.items()) + ")")
_PREFIX = re.compile(
    r"^(?:(?:base_model|model|diffusion_model|transformer|pipe|dit|unet)\.|(?:lora_unet|lora_transformer|lycoris)_+)+"
)
_PEFT_PREFIX = re.compile(r"^base_model\.model\.")
_SHAPES_AN_UPDATE = re.compile(r"alpha|magnitude|multiplier|lora_mid|lokr_t\d|hada_t\d")
_NUMBER_CODES = {"F64": "d", "F32": "f", "F16": "e", "I64": "q", "I32": "i", "I16": "h", "I8": "b", "U8": "B"}


@dataclass(frozen=True, eq=False)
class LoraFile:
    """An adapter file's header, sorted by the modules that it updates."""

    file: WeightFile
    modules: dict[str, dict[str, str]]
    """Each module's keys by their role. Modules are named as the keys have them."""
    configs: dict[str, PeftConfig]

    @property
    def notices(self) -> list[str]:
        """What a user should know about how the file is read."""
        path = self.file.path
        has_alpha = HEADER_KEY in self.file.metadata or any("alpha" in keys for keys in self.modules.values())
        if has_alpha or path.is_dir() or side_file(path) or not path.with_name(SIDE_FILE).is_file():
            return []
        return [
            f"{SIDE_FILE} is not used for {path.name}, since the folder holds other LoRAs too. "
            "If it gives this one's scale, put the two in a folder of their own."
        ]

    def tensors(self, module: str) -> dict[str, Weight]:
        """A module's tensors by their role."""
        return {role: self.file.weights[key] for role, key in self.modules[module].items()}

    def scale(self, module: str, rank: int | None) -> float:
        """What the module's update is multiplied by. An `alpha` tensor wins over a config; with neither it is 1."""
        if key := self.modules[module].get("alpha"):
            return _number(self.file.path, key, self.file.weights[key]) / rank if rank else 1.0
        name = _PEFT_PREFIX.sub("", module)
        networks = [network for network in self.configs if name.startswith(network)]
        if networks:
            network = max(networks, key=len)
            return self.configs[network].scale(name.removeprefix(network), rank)
        if self.configs:
            raise BadInput(
                f"{self.file.path} gives scales for {', '.join(self.configs)[:200]}, but none for {module[:200]}. "
                "Use the LoRA as its trainer saved it."
            )
        return 1.0

    def refuse_unknown_scales(self, applied: set[str], left: list[str]) -> None:
        """A key that is `left` over must not be one that would change the update of an `applied` module."""
        for key in left:
            owners = {key.rsplit(".", depth)[0] for depth in (1, 2, 3)}
            is_global = not re.search(r"\d", key) and not any(owner in self.modules for owner in owners)
            ending = key.removeprefix(max(owners & applied, key=len, default=""))
            if (owners & applied or is_global) and (is_scale_name(ending) or _SHAPES_AN_UPDATE.search(ending)):
                raise BadInput(
                    f"{self.file.path} has {key[:200]}, which changes its update in a way that Shoehorn does not "
                    "know. Use another export of this LoRA."
                )


def read_lora(path: Path) -> LoraFile:
    """The header of a LoRA, LoKr, LoHa or DoRA file, or of the folder that peft saved one in."""
    file = open_weights(path)
    return _configured(file, tuple(read_peft_configs(file).items()))


@lru_cache(maxsize=128)
def _configured(file: WeightFile, configs: tuple[tuple[str, PeftConfig], ...]) -> LoraFile:
    return LoraFile(file, sort_keys(file).modules, dict(configs))


@lru_cache(maxsize=4)
def sort_keys(file: WeightFile) -> LoraFile:
    """Any weight file's keys, sorted as an adapter's. It has no modules if it is not one."""
    modules: dict[str, dict[str, str]] = {}
    for key in file.weights:
        if len(key) <= MAX_KEY_CHARACTERS and (match := _KEY.fullmatch(key)):
            modules.setdefault(match["module"], {}).setdefault(str(match.lastgroup), key)
    return LoraFile(file, modules, {})


def without_prefix(module: str) -> str:
    """A module's name without what trainers put before it."""
    return _PREFIX.sub("", module)


def _number(path: Path, key: str, weight: Weight) -> float:
    number = math.nan
    if weight.count == 1 and weight.data.type == "BF16":
        [number] = struct.unpack("<f", b"\0\0" + weight.data.read_bytes())
    elif weight.count == 1 and weight.data.type in _NUMBER_CODES:
        [number] = struct.unpack("<" + _NUMBER_CODES[weight.data.type], weight.data.read_bytes())
    if not math.isfinite(number):
        raise BadInput(f"{path} is damaged: {key} is not one number. Download it again.")
    return float(number)
