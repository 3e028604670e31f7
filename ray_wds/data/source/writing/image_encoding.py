"""Encodes an image for `pack`, and refuses where the format would lose a part of it."""

import io
from typing import Any

import numpy as np
from PIL import Image

from ray_wds.base.limits import MAX_IMAGE_PIXELS
from ray_wds.data.shards.extensions import IMAGE_FORMATS

# The modes that each format holds. Pillow takes more, and then drops alpha or clips values.
_MODES = {
    "JPEG": ("L", "RGB", "CMYK"),
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
    "WEBP": ("RGB", "RGBA"),
    "AVIF": ("L", "RGB", "RGBA"),
    "GIF": ("L", "P", "RGB", "RGBA"),
    "BMP": ("1", "L", "RGB"),
    "TIFF": ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F"),
    "PPM": ("1", "L", "RGB", "I;16", "F"),
    "JPEG2000": ("L", "LA", "RGB", "RGBA", "I;16"),
    "ICO": ("L", "LA", "RGB", "RGBA"),
    "TGA": ("L", "LA", "RGB", "RGBA"),
}
_WIDER_MODE = {  # one that shows the same
    "1": "L",
    "L": "RGB",
    "P": "RGB",
    "LA": "RGBA",
    "PA": "RGBA",
    "La": "LA",
    "RGBa": "RGBA",
    "RGBX": "RGB",
    "YCbCr": "RGB",
    "HSV": "RGB",
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100},
    "WEBP": {"lossless": True, "exact": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "GIF": {"optimize": False},  # which would renumber a palette
}
_LONGEST_SIDE = {"ICO": 256, "WEBP": 16_383, "JPEG": 65_500, "GIF": 65_535, "TGA": 65_535}


def encode_image(value: Image.Image | np.ndarray, extension: str) -> bytes:
    """Return a file of the extension's format, or raise ValueError with the cause."""
    kind = IMAGE_FORMATS[extension]
    image = _from_array(value, kind) if isinstance(value, np.ndarray) else _bare_copy(value)
    _check_size(image, kind)
    image = _in_a_mode_of(kind, image)
    options = dict(_OPTIONS.get(kind, {}))
    if kind == "ICO":
        options["sizes"] = [image.size]
    if extension == "j2k":
        options["no_jp2"] = True
    Image.init()
    if kind not in Image.SAVE:
        raise ValueError(f"this Pillow cannot write {kind}. Upgrade it, or use png")
    file = io.BytesIO()
    image.save(file, kind, **options)
    if kind == "GIF" and not np.array_equal(_as_seen(Image.open(file)), _as_seen(image)):
        raise ValueError("GIF cannot hold all its colours. Use png")
    return file.getvalue()


def _bare_copy(image: Image.Image) -> Image.Image:
    """Leave out the metadata, so that no orientation in it turns the pixels when they are read."""
    copy = image.copy()
    copy.info = {
        key: image.info[key] for key in ("transparency", "icc_profile") if key in image.info
    }
    return copy


def _from_array(array: np.ndarray, kind: str) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_grey = array.ndim == 2
    if not array.size or not (is_grey or (array.ndim == 3 and array.shape[2] <= 4)):
        raise ValueError(f"its shape is {array.shape}, not height x width x up to 4 channels")
    if array.dtype.kind == "b":
        return Image.fromarray(array if is_grey else array.astype(np.uint8) * 255)
    if array.dtype.kind == "f":
        if is_grey and kind == "TIFF":
            return Image.fromarray(array.astype(np.float32))
        if not (array.min() > -0.001 and array.max() < 1.001):
            raise ValueError(
                f"its floats run from {array.min():g} to {array.max():g}, not within 0 to 1. "
                "Scale them, or use npy"
            )
        return Image.fromarray((array.clip(0, 1) * 255).round().astype(np.uint8))
    if array.dtype.kind in "iu":
        types = [np.uint8, np.uint16, np.int32] if is_grey else [np.uint8]
        if array.dtype.name == "uint16":  # the type says what white is
            types.remove(np.uint8)
        for dtype in types:
            narrowed = array.astype(dtype)
            if np.array_equal(narrowed, array):
                return Image.fromarray(narrowed)
    raise ValueError(f"no image holds this {array.dtype} array of shape {array.shape}. Use npy")


def _check_size(image: Image.Image, kind: str) -> None:
    longest = _LONGEST_SIDE.get(kind, MAX_IMAGE_PIXELS)
    size = f"{image.width:,} x {image.height:,} pixels"
    if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
        raise ValueError(f"it has {size}, and decode reads from 1 to {MAX_IMAGE_PIXELS:,}")
    if max(image.size) > longest:
        raise ValueError(f"it has {size}, and a side of {kind} has at most {longest:,}. Use png")


def _in_a_mode_of(kind: str, image: Image.Image) -> Image.Image:
    given, modes = image.mode, _MODES[kind]
    if given.startswith("I") and given not in modes:
        values = np.asarray(image)
        if values.min() >= 0 and values.max() <= 65535:
            image = Image.fromarray(values.astype(np.uint16))
    has_see_through_colour = image.has_transparency_data and given in ("1", "L", "P", "RGB")
    if has_see_through_colour and kind != "PNG":
        image = image.convert("RGBA")
    while image.mode not in modes and image.mode in _WIDER_MODE:
        image = image.convert(_WIDER_MODE[image.mode])
    if image.mode not in modes:
        other = "Use tiff" if image.mode in _MODES["TIFF"] else "Use npy"
        other = "Use png" if image.mode in _MODES["PNG"] else other
        what = "transparency" if image.has_transparency_data else "values"
        raise ValueError(
            f"{kind} cannot hold the {what} of an image of mode {given}. {other}, or convert it"
        )
    return image


def _as_seen(image: Image.Image) -> np.ndarray:
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image.convert("RGBA")))
