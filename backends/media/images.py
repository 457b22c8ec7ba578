"""Pictures as people have them, in; PNG, out."""

import io
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, PngImagePlugin

from backends.errors import BadInput
from backends.files import fingerprint, replacing

MAX_PIXELS = 120_000_000
MAX_PROPORTION = 20
READING_THREADS = 4
"""Few, since each holds a picture of any size."""
PNG_ENDING = b"IEND\xaeB`\x82"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
BAND_ROWS = 64
COMMENT_KEY = "Comment"
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF")
ANIMATED_FORMATS = ("PNG", "WEBP", "GIF", "AVIF")
"""A JPEG's or a TIFF's further frames are previews, gain maps or pages."""
HEIF_MARKS = (b"ftypheic", b"ftypheix")
"""Pillow refuses these pictures, whereas ffmpeg would take one of their tiles for a video."""
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # fmt: skip
UNSTATED_DELAY_MS = 100
"""Browsers show a frame of 10 ms or less for this long."""


def image_size(path: Path, field: str) -> tuple[int, int]:
    """The upright size. The whole file is decoded, so that a damaged one is refused before any model loads."""
    if not path.is_file():
        raise BadInput(f'{path} is not a file. Correct the field "{field}".')
    return _checked_size(path, fingerprint([path]))


@lru_cache(maxsize=32)
def _checked_size(path: Path, _fingerprint: str) -> tuple[int, int]:
    size = open_image(path).size
    check_proportions(path, size)
    return size


def check_proportions(path: Path, size: tuple[int, int]) -> None:
    """Refuses a sliver, which would take gigabytes when scaled to cover a frame."""
    if max(size) > MAX_PROPORTION * min(size):
        raise BadInput(f"{path} is {size[0]}x{size[1]}, over the limit of {MAX_PROPORTION} to 1. Crop it.")


def load_image(path: Path, size: tuple[int, int], crop: bool) -> Image.Image:
    """RGB at `size`: scaled to cover it and cropped in the centre, or stretched."""
    return fitted(open_image(path), size, crop)


def fitted(picture: Image.Image, size: tuple[int, int], crop: bool) -> Image.Image:
    """As `load_image`, for a picture that is open."""
    if crop:
        return ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    return picture.resize(size, Image.Resampling.LANCZOS)


def open_image(path: Path, backdrop: str = "white") -> Image.Image:
    """Upright sRGB. An animation gives its first frame."""
    with _opened(path) as file:
        return _as_shown(file, backdrop)


def animation_frames(path: Path, backdrop: str = "white") -> Iterator[tuple[Image.Image, float]]:
    """Each with the seconds that it is shown for."""
    with _opened(path) as file:
        for frame in ImageSequence.Iterator(file):
            picture = _as_shown(frame, backdrop)
            delay = frame.info.get("duration", 0)
            is_stated = delay > 10 or (delay and file.format != "GIF")
            yield picture, (delay if is_stated else UNSTATED_DELAY_MS) / 1000


def is_picture(path: Path) -> bool:
    """By its first bytes, whatever its name says."""
    Image.init()
    with path.open("rb") as file:
        start = file.read(16)
    if start[4:12] in HEIF_MARKS:
        return True
    return any(accepts(start) for name, (_, accepts) in Image.OPEN.items() if name in FORMATS and accepts)


def picture_facts(path: Path) -> tuple[tuple[int, int], int]:
    """Its size as stored and its number of frames, without decoding any."""
    with _opened(path) as file:
        return file.size, getattr(file, "n_frames", 1) if file.format in ANIMATED_FORMATS else 1


def on_backdrop(picture: Image.Image, backdrop: str) -> Image.Image:
    """The picture laid on a plain colour, since what is stored under a transparent pixel is arbitrary."""
    flat = Image.new("RGB", picture.size, backdrop)
    layer = picture.convert("RGBA")
    flat.paste(layer, mask=layer)
    return flat


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    try:
        with warnings.catch_warnings(action="ignore"):
            file = Image.open(path, formats=FORMATS)
        with file:
            if file.width * file.height > MAX_PIXELS:
                raise BadInput(too_large)
            yield file
    except Image.DecompressionBombError as error:
        raise BadInput(too_large) from error
    except (BadInput, MemoryError):
        raise
    except Exception as error:  # On damaged files, Pillow's decoders raise nearly every built-in kind.
        raise BadInput(f"{path} cannot be read as a picture ({error}). Save it again as PNG or JPEG.") from error


def _as_shown(file: Image.Image, backdrop: str) -> Image.Image:
    file.load()
    picture = _in_srgb(_in_8_bits(file), file.info.get("icc_profile"))
    picture = on_backdrop(picture, backdrop) if picture.has_transparency_data else picture.convert("RGB")
    turn = None
    # Not `exif_transpose`, which writes the tags back and so fails over any damaged one.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        turn = TURNS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return picture if turn is None else picture.transpose(turn)


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip deeper greys, not scale them."""
    if picture.mode[0] not in "IF":
        return picture
    values = np.asarray(picture)
    white = 1 if picture.mode == "F" else 65535
    if not -0.01 * white <= values.min() <= values.max() <= 1.01 * white:
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, where 0 to {white} is understood")
    levels = (values.clip(0, 1) * 255).round() if picture.mode == "F" else values.clip(0, white) >> 8
    return Image.fromarray(levels.astype(np.uint8))


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    """Phones save in Display P3, cameras in Adobe RGB, and print tools in a press's CMYK."""
    if not profile or picture.mode not in ("RGB", "RGBA", "CMYK"):
        return picture
    with suppress(ImageCms.PyCMSError, OSError):  # Viewers ignore a damaged profile too.
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = "RGBA" if picture.mode == "RGBA" else "RGB"
        if not ImageCms.getProfileDescription(own).startswith("sRGB"):
            return ImageCms.profileToProfile(picture, own, ImageCms.createProfile("sRGB"), outputMode=mode) or picture
    return picture


def save_image(pixels: NDArray[np.uint8], path: Path, comment: str = "") -> Path:
    """Writes a PNG, whole or not at all."""
    with replacing(path) as partial:
        write_png(pixels, partial, comment)
    return path


def write_quick_png(pixels: NDArray[np.uint8], path: Path, comment: str = "") -> None:
    """RGB pixels in zlib's run-length mode: a little larger than Pillow's, and several times as fast.

    It goes to the file a band at a time. The libraries hold several copies of a whole frame, on each thread.
    """
    height, width, _ = pixels.shape
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    with path.open("wb") as file:
        file.write(PNG_SIGNATURE + _chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)))
        if comment:
            file.write(_chunk(b"tEXt", f"{COMMENT_KEY}\0{comment}".encode("ascii")))
        for top in range(0, height, BAND_ROWS):
            rows = pixels[top : top + BAND_ROWS].reshape(-1, 3 * width)
            filtered = np.empty((len(rows), 1 + 3 * width), np.uint8)
            filtered[:, 0] = 1  # PNG's "Sub" filter: each pixel less the one to its left.
            filtered[:, 1:4] = rows[:, :3]
            np.subtract(rows[:, 3:], rows[:, :-3], out=filtered[:, 4:])
            file.write(_chunk(b"IDAT", compressor.compress(filtered.data)))
        file.write(_chunk(b"IDAT", compressor.flush()) + _chunk(b"IEND", b""))


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))


def write_png(pixels: NDArray[np.uint8], path: Path, comment: str) -> None:
    """Writes straight to `path`, for a folder that is published whole."""
    texts = PngImagePlugin.PngInfo()
    if comment:
        texts.add_text(COMMENT_KEY, comment)
    with path.open("wb") as file:
        Image.fromarray(pixels).save(file, "PNG", compress_level=3, pnginfo=texts)


def is_whole_png(path: Path) -> bool:
    """By its checksums, without decoding it."""
    try:
        with Image.open(path, formats=["PNG"]) as file:
            file.verify()
        return path.read_bytes().endswith(PNG_ENDING)
    except (OSError, SyntaxError, ValueError):
        return False
