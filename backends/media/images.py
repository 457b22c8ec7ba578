"""Pictures as people have them, in; PNG, out."""

import warnings
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin

from backends.errors import BadInput
from backends.files import fingerprint, replacing

MAX_PIXELS = 120_000_000
COMMENT_KEY = "Comment"
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")


def image_size(path: Path, field: str) -> tuple[int, int]:
    """The upright size. The whole file is decoded, so that a damaged one is refused before any model loads."""
    if not path.is_file():
        raise BadInput(f'{path} is not a file. Correct the field "{field}".')
    return _checked_size(path, fingerprint([path]))


@lru_cache(maxsize=32)
def _checked_size(path: Path, _fingerprint: str) -> tuple[int, int]:
    return open_image(path).size


def load_image(path: Path, size: tuple[int, int], crop: bool) -> Image.Image:
    """RGB at `size`: scaled to cover it and cropped in the centre, or stretched."""
    picture = open_image(path)
    return (
        ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
        if crop
        else picture.resize(size, Image.Resampling.LANCZOS)
    )


def open_image(path: Path) -> Image.Image:
    """Upright RGB."""
    too_large = f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise BadInput(too_large)
            picture = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise BadInput(too_large) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise BadInput(f"{path} cannot be read as a picture ({error}). Save it again as PNG or JPEG.") from error
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.has_transparency_data:  # What lies under a transparent pixel is arbitrary.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def save_image(pixels: NDArray[np.uint8], path: Path, comment: str = "") -> Path:
    with replacing(path) as partial:
        write_png(pixels, partial, comment)
    return path


def write_png(pixels: NDArray[np.uint8], path: Path, comment: str) -> None:
    texts = PngImagePlugin.PngInfo()
    if comment:
        texts.add_text(COMMENT_KEY, comment)
    with path.open("wb") as file:
        Image.fromarray(pixels).save(file, "PNG", compress_level=3, pnginfo=texts)
