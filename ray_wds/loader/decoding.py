"""`decode`: turns a raw sample's bytes into Python values, by each field's extension."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ray_wds.base.errors import ConfigError, SampleError, printable, unknown
from ray_wds.base.values import as_number, as_switch
from ray_wds.shards.field_values import decode_value
from ray_wds.shards.pillow import open_array, open_rgb
from ray_wds.shards.shard import Sample, describe

OpenImage = Callable[[bytes], Any]


def decode(
    sample: Mapping[str, Any],
    *,
    allow_pickle: bool = False,
    images: str = "rgb",
    white: float | None = None,
) -> Sample:
    """Decode a sample's fields by extension. Fields of unknown type stay bytes.

        decode({"__key__": "a", "jpg": b"...", "cls": b"3"})  # PIL RGB image, and 3

    A field that cannot be decoded raises `SampleError`.

    Args:
        allow_pickle: Unpickling runs code from the shard, so `pkl`, `pickle`, `pyd` and `pth`
            fields stay bytes unless this is set.
        images: "rgb" gives PIL images of 8 bits. "array" gives NumPy arrays of the values and
            channels that the file stores, as masks and depth maps need.
        white: For "rgb", the value that is white in images of more than 8 bits, such as 4095.
    """
    allow_pickle = as_switch("allow_pickle", allow_pickle)
    if not isinstance(images, str) or images not in ("array", "rgb"):
        raise unknown("value of images", images, ("array", "rgb"))
    if white is not None and images == "array":
        raise ConfigError('white scales an image to RGB, so it does not go with images="array".')
    open_image = open_array if images == "array" else rgb_opener(white)
    return {field: decode_field(sample, field, allow_pickle, open_image) for field in sample}


def as_white(value: Any) -> float | None:
    return None if value is None else as_number("white", value, positive=True)


def rgb_opener(white: float | None) -> OpenImage:
    return partial(open_rgb, white=as_white(white))


def decode_field(
    sample: Mapping[str, Any],
    field: str,
    allow_pickle: bool = False,
    open_image: OpenImage = open_rgb,
) -> Any:
    """Return a field's decoded value, or raise a `SampleError` that names it."""
    data = sample[field]
    if field.startswith("__") or not isinstance(data, bytes):
        return data
    try:
        return decode_value(field, data, allow_pickle, open_image)
    except ImportError as error:
        raise ConfigError(f"Decoding {field} needs `pip install {error.name}`.") from None
    except Exception as error:
        raise bad_field(sample, field, error) from error


def bad_field(sample: Mapping[str, Any], field: str, cause: object) -> SampleError:
    return SampleError(f"{describe(sample, field)} is bad: {printable(str(cause)).rstrip('.')}.")


decode.__module__ = "ray_wds"  # which is what pickles and checkpoints name
