"""The Wan models and the starter, as data."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import presets
from backends.adapters.components.wan_vae import VAES
from backends.adapters.wan.config import TextConfig, TransformerConfig
from backends.engine.vae.config import VaeConfig


@dataclass(frozen=True)
class Variant:
    name: str
    label: str
    transformer: TransformerConfig
    vae_name: str
    boundary: float | None
    """The share of noise below which the second expert takes over; None for one transformer."""
    trained_sizes: tuple[tuple[int, int], ...]
    trained_frames: int
    text: TextConfig = field(default_factory=TextConfig)
    folder: Path | None = None
    """Its default weights, if they come with Shoehorn."""
    example_prompts: tuple[str, ...] = ()
    hub_id: str | None = None
    """Of its official diffusers folder."""
    holds_first_frame: bool = False
    """Whether it was trained with a timestep for each token, so that given frames can stay clean."""

    @property
    def vae(self) -> VaeConfig:
        return VAES[self.vae_name]

    @property
    def experts(self) -> tuple[str, ...]:
        """The roles of its transformers, the high-noise one first."""
        return ("transformer",) if self.boundary is None else ("transformer", "transformer_2")

    @property
    def needs_image(self) -> bool:
        """The images come in as extra input channels."""
        return self.transformer.in_channels > self.transformer.out_channels

    @property
    def takes_image(self) -> bool:
        return self.needs_image or self.holds_first_frame


_A14B = TransformerConfig(hidden_size=5120, ffn_dim=13824, layers=40, in_channels=16, out_channels=16)
_5B = TransformerConfig(hidden_size=3072, ffn_dim=14336, layers=30, in_channels=48, out_channels=48)
_1_3B = TransformerConfig(hidden_size=1536, ffn_dim=8960, layers=30, in_channels=16, out_channels=16)
_A14B_SIZES = ((1280, 720), (832, 480))
STARTER = Variant(
    "starter",
    "Starter (tiny, moving shapes)",
    TransformerConfig(
        hidden_size=192,
        ffn_dim=512,
        layers=6,
        in_channels=16,
        out_channels=16,
        head_dim=32,
        text_dim=64,
        freq_dim=128,
    ),
    "starter's VAE",
    None,
    ((64, 64),),
    17,
    text=TextConfig(hidden_size=64, ffn_dim=128, layers=2, heads=4, head_dim=16, vocabulary=30),
    folder=presets.FOLDER / "starter",
    holds_first_frame=True,
    example_prompts=(
        "a red circle moving left",
        "a blue square moving up",
        "a yellow triangle moving right",
        "a green circle moving down",
    ),
)

_T2V_A14B = Variant(
    name="wan22-t2v-a14b",
    label="Wan 2.2 A14B (text)",
    transformer=_A14B,
    vae_name="Wan 2.1 VAE",
    boundary=0.875,
    trained_sizes=_A14B_SIZES,
    trained_frames=81,
    hub_id="Wan-AI/Wan2.2-T2V-A14B-Diffusers",
)
_I2V_A14B = replace(
    _T2V_A14B,
    name="wan22-i2v-a14b",
    label="Wan 2.2 A14B (image)",
    transformer=replace(_A14B, in_channels=36),
    boundary=0.9,
    hub_id="Wan-AI/Wan2.2-I2V-A14B-Diffusers",
)
_TI2V_5B = Variant(
    name="wan22-ti2v-5b",
    label="Wan 2.2 5B (text or image)",
    transformer=_5B,
    vae_name="Wan 2.2 VAE",
    boundary=None,
    trained_sizes=((1280, 704),),
    trained_frames=121,
    hub_id="Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    holds_first_frame=True,
)
WAN21_14B = replace(
    _T2V_A14B, name="wan21-t2v-14b", label="Wan 2.1 14B (text)", boundary=None, hub_id="Wan-AI/Wan2.1-T2V-14B-Diffusers"
)
WAN21_1_3B = replace(
    WAN21_14B,
    name="wan21-t2v-1.3b",
    label="Wan 2.1 1.3B (text)",
    transformer=_1_3B,
    trained_sizes=((832, 480),),
    hub_id="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
)

PUBLISHED = (_TI2V_5B, _T2V_A14B, _I2V_A14B, WAN21_14B, WAN21_1_3B)
VARIANTS = {variant.name: variant for variant in (*PUBLISHED, STARTER)}
