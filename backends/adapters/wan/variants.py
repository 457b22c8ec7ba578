"""The three Wan 2.2 models and the starter, as data."""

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

    @property
    def vae(self) -> VaeConfig:
        return VAES[self.vae_name]

    @property
    def experts(self) -> tuple[str, ...]:
        return ("transformer",) if self.boundary is None else ("transformer", "transformer_2")

    @property
    def needs_image(self) -> bool:
        """The images come in as extra input channels."""
        return self.transformer.in_channels > self.transformer.out_channels

    @property
    def takes_image(self) -> bool:
        return self.needs_image or self.boundary is None


_A14B = TransformerConfig(hidden_size=5120, ffn_dim=13824, layers=40, in_channels=16, out_channels=16)
_5B = TransformerConfig(hidden_size=3072, ffn_dim=14336, layers=30, in_channels=48, out_channels=48)
_A14B_SIZES = ((1280, 720), (832, 480))
STARTER = Variant(
    "starter", "Starter (tiny, moving shapes)",
    TransformerConfig(
        hidden_size=192, ffn_dim=512, layers=6, in_channels=16, out_channels=16, head_dim=32, text_dim=64,
        freq_dim=128,
    ),
    "starter's VAE", None, ((64, 64),), 17,
    text=TextConfig(hidden_size=64, ffn_dim=128, layers=2, heads=4, head_dim=16, vocabulary=30),
    folder=presets.FOLDER / "starter",
    example_prompts=(
        "a red circle moving left", "a blue square moving up", "a yellow triangle moving right",
        "a green circle moving down",
    ),
)  # fmt: skip

VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("wan22-ti2v-5b", "Wan 2.2 5B (text or image)", _5B, "Wan 2.2 VAE", None, ((1280, 704),), 121),
        Variant("wan22-t2v-a14b", "Wan 2.2 A14B (text)", _A14B, "Wan 2.1 VAE", 0.875, _A14B_SIZES, 81),
        Variant(
            "wan22-i2v-a14b",
            "Wan 2.2 A14B (image)",
            replace(_A14B, in_channels=36),
            "Wan 2.1 VAE",
            0.9,
            _A14B_SIZES,
            81,
        ),
        STARTER,
    )
}
