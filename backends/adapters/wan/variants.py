"""The three Wan 2.2 models and the starter, as data."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import presets
from backends.adapters.wan.geometry import TextGeometry, TransformerGeometry
from backends.engine.vae.geometry import VaeGeometry

VAE_21 = VaeGeometry(
    latent_channels=16, encoder_width=96, decoder_width=96, multipliers=(1, 2, 4, 4), resnets_per_stage=2,
    time_downsamples=(False, True, True), patch=1, has_shortcuts=False,
    latents_mean=(
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
        0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ),
    latents_std=(
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
        3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916,
    ),
)  # fmt: skip
VAE_22 = replace(
    VAE_21, latent_channels=48, encoder_width=160, decoder_width=256, patch=2, has_shortcuts=True,
    latents_mean=(
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ),
    latents_std=(
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ),
)  # fmt: skip
VAE_STARTER = VaeGeometry(
    latent_channels=16, encoder_width=24, decoder_width=32, multipliers=(1, 2, 2), resnets_per_stage=1,
    time_downsamples=(True, True), patch=2, has_shortcuts=True, latents_mean=(0.0,) * 16, latents_std=(1.0,) * 16,
)  # fmt: skip
VAES = {"Wan 2.1 VAE": VAE_21, "Wan 2.2 VAE": VAE_22, "starter's VAE": VAE_STARTER}


@dataclass(frozen=True)
class Variant:
    name: str
    label: str
    transformer: TransformerGeometry
    vae_name: str
    boundary: float | None
    """The share of noise below which the second expert takes over; None for one transformer."""
    trained_sizes: tuple[tuple[int, int], ...]
    trained_frames: int
    text: TextGeometry = field(default_factory=TextGeometry)
    folder: Path | None = None
    """Its default weights, if they come with Shoehorn."""
    example_prompts: tuple[str, ...] = ()

    @property
    def vae(self) -> VaeGeometry:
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


_A14B = TransformerGeometry(width=5120, ffn_width=13824, layers=40, in_channels=16, out_channels=16)
_5B = TransformerGeometry(width=3072, ffn_width=14336, layers=30, in_channels=48, out_channels=48)
_A14B_SIZES = ((1280, 720), (832, 480))
STARTER = Variant(
    "starter", "Starter (tiny, moving shapes)",
    TransformerGeometry(
        width=192, ffn_width=512, layers=6, in_channels=16, out_channels=16, head_width=32, text_width=64,
        time_width=128,
    ),
    "starter's VAE", None, ((64, 64),), 17,
    text=TextGeometry(width=64, ffn_width=128, layers=2, heads=4, head_width=16, vocabulary=30),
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
