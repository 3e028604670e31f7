"""Reads and writes images with Pillow, and refuses those that it would change in silence.

Every function raises ValueError with the cause.
"""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

# By extension. Formats that Pillow hands to outside programs, such as EPS, are left out.
IMAGE_FORMATS = {
    **dict.fromkeys(("jpg", "jpeg", "jpe", "jfif"), "JPEG"),
    **dict.fromkeys(("png", "apng"), "PNG"),
    **dict.fromkeys(("tif", "tiff"), "TIFF"),
    **dict.fromkeys(("ppm", "pgm", "pbm", "pnm"), "PPM"),
    **dict.fromkeys(("jp2", "j2k"), "JPEG2000"),
    **{name: name.upper() for name in ("webp", "avif", "gif", "bmp", "ico", "tga")},
}
MAX_IMAGE_PIXELS = 150_000_000

_FORMATS = tuple(dict.fromkeys(IMAGE_FORMATS.values()))  # to try on a file's content, in turn
# TIFF tags
_SUBFILE, _WIDTH, _HEIGHT, _BITS = 254, 256, 257, 258
_ORIENTATION, _PLANES, _SAMPLE_FORMAT = 274, 284, 339

_NEARLY_BLACK, _DIM = 16, 64  # of 255. 12 and 14 bits that are stored in 16 end at these.
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_OWN_TRANSFORM = "A transform of your own can read its bytes with imagecodecs or tifffile"

_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 100},
    "WEBP": {"lossless": True, "exact": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
    "GIF": {"optimize": False},  # which would renumber a palette
}
_LOSSY = ("JPEG", "AVIF")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"{width:,} x {height:,} pixels is over the limit of {MAX_IMAGE_PIXELS:,}")


def upright_size(data: bytes) -> tuple[int, int]:
    """Return the height and width that `open_rgb` would give, from the header alone."""
    with _naming_the_cause(data):
        image, is_turned = _open(data), False
    with contextlib.suppress(Exception):  # as in `_upright`
        # PNG's own getexif would decode the pixels.
        is_turned = Image.Image.getexif(image).get(_ORIENTATION, 1) > 4
    # Pillow turns a TIFF's size by itself, but only from version 11 on.
    size = (_tag(image, _WIDTH), _tag(image, _HEIGHT)) if image.format == "TIFF" else image.size
    return size if is_turned else size[::-1]


def open_rgb(data: bytes, white: float | None = None) -> Image.Image:
    """Decode an image as a person would see it: 8-bit RGB, upright and over white."""
    with _naming_the_cause(data):
        image = _open(data)
        is_deep = _is_deep_grey(image) or _bits(image, data) > 8
        image = _upright(image)
        if is_deep:
            image = _to_8_bits(image, data) if white is None else _scaled(image, data, white)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def open_array(data: bytes) -> np.ndarray:
    """Return the values and channels that an image stores, upright."""
    with _naming_the_cause(data):
        image = _open(data)
        bits = _bits(image, data)
        if _netpbm_white(image) not in (None, 65535 if _is_deep_grey(image) else 255):
            raise ValueError(f"Pillow rescales the values of this PGM or PPM. {_OWN_TRANSFORM}")
        if bits > 8 and not _is_deep_grey(image):
            return _deep_colour(image, data, bits)
        values = np.array(_upright(image))
        if image.format == "JPEG2000" and 8 < bits < 16:  # Pillow shifts these up to 16 bits
            return values >> (16 - bits)
        if image.format == "TIFF" and bits == 8 * values.itemsize:  # it takes uint32 for int32
            kind = " uif"[_tag(image, _SAMPLE_FORMAT)]
            return values.astype(f"{kind}{values.itemsize}", copy=False)
        return values.astype(np.uint16) if image.format != "TIFF" and bits == 16 else values


@contextlib.contextmanager
def _naming_the_cause(data: bytes) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        if data.startswith((b"II*\0", b"MM\0*")):
            cause = "a TIFF that is damaged, or of a kind that Pillow cannot read"
            raise ValueError(f"{cause}. {_OWN_TRANSFORM}") from None
        raise ValueError(f"not an image ({len(data):,} bytes, starting {data[:8]!r})") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"too many pixels, over the limit ({error})") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"a damaged or truncated image ({error})") from None


def _open(data: bytes) -> Any:
    """Read an image's header."""
    Image.init()
    image: Any = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    check_pixels(*image.size)
    # A camera's MPO, and a TIFF's smaller copies of its image, hold no further frames.
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    if image.format == "TIFF" and frames > 1:
        frames = sum(not _tag(page, _SUBFILE, 0) & 1 for page in ImageSequence.Iterator(image))
        image.seek(0)
    if frames > 1:
        raise ValueError(
            f"it has {frames:,} frames, of which an image would keep one. A transform of your own "
            "can read them with PIL.ImageSequence"
        )
    if image.format == "TIFF" and image.tile:
        has_deep_planes = _tag(image, _PLANES) == 2 and _tag(image, _BITS) > 8
        is_swapped_twice = image.tile[0][0] == "libtiff" and re.search(r"B[SF]$", _layout(image))
        if (has_deep_planes and not _is_deep_grey(image)) or is_swapped_twice:
            raise ValueError(f"Pillow misreads the values of this kind of TIFF. {_OWN_TRANSFORM}")
    return image


def _upright(image: Image.Image) -> Image.Image:
    """Read the pixels, and turn them as the file says."""
    image.load()
    # Pillow raises many kinds of error for damaged EXIF data, though the pixels are sound.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _bits(image: Any, data: bytes) -> int:
    """Return the bits of a channel in the file, or any number up to 8. Ask before loading it."""
    if image.format == "PNG":
        return 16 if ";16" in _layout(image) else 8
    if image.format == "TIFF":
        return _tag(image, _BITS)
    if image.format == "PPM":
        return {"F": 32, "I": 16}.get(image.mode) or (_netpbm_white(image) or 255).bit_length()
    if image.format == "JPEG2000":  # the first component's, in the SIZ segment
        at = data.find(b"\xff\x4f\xff\x51")
        return 8 if at < 0 else (int.from_bytes(data[at + 42 : at + 43]) & 0x7F) + 1
    if image.format == "AVIF":  # two flags in the codec's configuration
        at = data.find(b"av1C")
        flags = 0 if at < 0 else int.from_bytes(data[at + 6 : at + 7])
        return {0x40: 10, 0x60: 12}.get(flags & 0x60, 8)
    return 8


def _is_deep_grey(image: Image.Image) -> bool:
    """Pillow holds deep grey as it is, but only the high byte of deep colour."""
    return image.mode.startswith(("I", "F"))


def _tag(image: Any, tag: int, default: int = 1) -> int:
    """Return the largest value of a TIFF tag."""
    return int(np.max(image.tag_v2.get(tag, default)))


def _layout(image: Any) -> str:
    """Return Pillow's name for how the file lays out a pixel, such as "RGB;16B"."""
    arguments = image.tile[0][3] if image.tile else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _netpbm_white(image: Any) -> int | None:
    """Return the largest value that a PGM or PPM declares, if Pillow rescales by it."""
    if image.format != "PPM" or image.mode in ("1", "F") or image.tile[0][0] == "raw":
        return None
    return int(image.tile[0][3][-1])


def _deep_colour(image: Any, data: bytes, bits: int) -> np.ndarray:
    """Read 16-bit colour twice. Told of the other byte order, Pillow keeps the low bytes."""
    layout = _layout(image)
    if not re.fullmatch(r"(RGB[AX]?|CMYK);16[BLN]", layout):
        cause = f"Pillow reads only 8 of the {bits} bits of this {image.format}"
        raise ValueError(f"{cause}. {_OWN_TRANSFORM}")
    low, other = _open(data), layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
    for index, tile in enumerate(low.tile):
        parts = *tile[:3], (other, *tile[3][1:]) if isinstance(tile[3], tuple) else other
        low.tile[index] = getattr(tile, "_make", tuple)(parts)  # a named tuple from Pillow 11 on
    return np.array(_upright(image), np.uint16) << 8 | np.array(_upright(low))


def _scaled(image: Image.Image, data: bytes, white: float) -> Image.Image:
    """Scale a deep image from 0 to `white`. Alpha keeps its own range."""
    values = open_array(data)
    pixels = (np.nan_to_num(values / white).clip(0, 1) * 255).round().astype(np.uint8)
    if image.mode == "RGBA":
        pixels[..., 3] = values[..., 3] >> 8
    return Image.frombytes("L" if values.ndim == 2 else image.mode, image.size, pixels.tobytes())


def _to_8_bits(image: Image.Image, data: bytes) -> Image.Image:
    """Scale a deep image by its type's range, if it makes use of that."""
    if _is_deep_grey(image):  # Pillow would clip these, not scale them
        values = np.asarray(image)
        white = 65535 if image.mode != "F" else 255 if (values > 1).any() else 1
        if not (values.min() >= 0 and values.max() <= white):  # a NaN fails both
            raise _needs_white(f"has values outside 0 to {white:,}")
        pixels = (values * (255 / white) if image.mode == "F" else values >> 8).astype(np.uint8)
        image = Image.fromarray(pixels)
    else:
        pixels = np.atleast_3d(np.asarray(image))[..., :3].max(axis=2)
        if not _is_dark(pixels, np.True_):
            return image
        values = open_array(data)[..., :3].max(axis=2)  # to tell black from nearly black
    if _is_dark(pixels, values > 0):
        raise _needs_white(f"would be nearly black, since its values end at {values.max():g}")
    return image


def _is_dark(pixels: np.ndarray, is_lit: Any) -> bool:
    """Leave aside what is truly black, and the white with which masks say "ignore"."""
    judged = pixels[is_lit & (pixels < 255)]
    return len(judged) > 0 and bool(judged.max() <= _DIM or np.median(judged) < _NEARLY_BLACK)


def _needs_white(problem: str) -> ValueError:
    return ValueError(
        f"it has more than 8 bits and {problem}. Give the value that is white, as in white=4095 "
        '(transform_args.white), or take the true values with decode(sample, images="array")'
    )


def write_image(value: Image.Image | np.ndarray, extension: str) -> bytes:
    """Return a file of the extension's format, in the image's own mode or else in a wider one.

    Pillow takes more modes than a format holds, and then drops alpha or clips values. So the file
    is read back.
    """
    kind = IMAGE_FORMATS[extension]
    image = _from_array(value, kind) if isinstance(value, np.ndarray) else value.copy()
    # No orientation in its metadata may turn the pixels when they are read.
    image.info = {k: v for k, v in image.info.items() if k in ("transparency", "icc_profile")}
    check_pixels(*image.size)
    options = _SAVE_OPTIONS.get(kind, {}) | {"sizes": [image.size], "no_jp2": extension == "j2k"}
    cause = "it would not come back the same"
    for candidate in _in_modes_to_try(image, kind):
        file = io.BytesIO()
        try:
            candidate.save(file, kind, **options)
            if _is_sure(candidate, kind) or _is_same(_open(file.getvalue()), image):
                return file.getvalue()
        except Exception as error:  # each of Pillow's writers has errors of its own
            cause = str(error)
    what = f"{image.width} x {image.height} pixels of mode {image.mode}"
    raise ValueError(f"{kind} cannot hold {what} ({cause}). Use png, tiff or npy, or convert it")


def _in_modes_to_try(image: Image.Image, kind: str) -> Iterator[Image.Image]:
    if image.mode.startswith("I") and not (kind == "TIFF" and image.mode in ("I", "I;16")):
        values = np.asarray(image)
        if np.array_equal(values.astype(np.uint16), values):
            yield Image.fromarray(values.astype(np.uint16))
        return
    yield image
    if image.mode == "1":
        yield image.convert("L")
    if not _is_deep_grey(image):
        yield image.convert("RGBA" if image.has_transparency_data else "RGB")


def _is_sure(image: Image.Image, kind: str) -> bool:
    """Tell the usual cases, which are not worth reading back. PNG raises for a mode it lacks."""
    is_plain = image.mode in ("L", "RGB") and not image.has_transparency_data and all(image.size)
    return kind == "PNG" or (is_plain and kind not in ("GIF", "ICO"))


def _is_same(read: Image.Image, given: Image.Image) -> bool:
    if _is_deep_grey(given):
        return _is_deep_grey(read) and np.array_equal(
            np.asarray(read), np.asarray(given), equal_nan=True
        )
    found, meant = (np.asarray(image.convert("RGBA")) for image in (read, given))
    if read.format in _LOSSY:
        return bool((found[..., 3] < 255).any() == (meant[..., 3] < 255).any())
    shows = meant[..., 3:] > 0  # what is fully transparent has no colour to lose
    return np.array_equal(found[..., 3], meant[..., 3]) and not (shows & (found != meant)).any()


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
            if np.array_equal(array.astype(dtype), array):
                return Image.fromarray(array.astype(dtype))
    raise ValueError(f"no image holds this {array.dtype} array of shape {array.shape}. Use npy")
