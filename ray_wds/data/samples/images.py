"""Opens any image with Pillow, as a person would see it: upright, RGB, over white."""

import contextlib
import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ray_wds.base.limits import MAX_IMAGE_PIXELS

# Detected by content. Formats that Pillow hands to outside programs, such as EPS, are left out.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "ICO", "TGA")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{width:,} x {height:,} pixels is over the limit of {MAX_IMAGE_PIXELS:,}")


def open_rgb(data: bytes) -> Image.Image:
    """Decode an image, or raise ValueError with the cause."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        check_pixels(*image.size)
        image.load()
        return _to_rgb(_upright(image))
    except UnidentifiedImageError:
        raise ValueError(f"not an image ({len(data):,} bytes, starting {data[:8]!r})") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"too many pixels, over the limit ({error})") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"a damaged or truncated image ({error})") from None


def _upright(image: Image.Image) -> Image.Image:
    # Pillow raises many kinds of error for damaged EXIF data, though the pixels are sound.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
