"""`decode`: turns a raw sample's bytes into Python values, by each field's extension."""

import contextlib
import io
import json
import pickle
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ray_wds.base.errors import ConfigError, SampleError, listed, printable, shortened, unknown
from ray_wds.base.limits import FREE_UNPACK_BYTES, MAX_MEMBER_BYTES, MAX_UNPACK_RATIO
from ray_wds.base.values import as_truth
from ray_wds.data.samples.images import open_array, open_rgb
from ray_wds.data.shards import extensions
from ray_wds.data.shards.compression import decompressed
from ray_wds.data.shards.shard import Sample

IMAGE_EXTENSIONS = frozenset(extensions.IMAGE_FORMATS)
PICKLE_EXTENSIONS = frozenset({*extensions.PICKLES, "pth"})
_IMAGE_DECODERS: dict[str, Callable[[bytes], Any]] = {"rgb": open_rgb, "array": open_array}


def decode(sample: Mapping[str, Any], *, allow_pickle: bool = False, images: str = "rgb") -> Sample:
    """Decode a sample's fields by extension. Fields of unknown type stay bytes.

        decode({"__key__": "a", "jpg": b"...", "cls": b"3"})  # PIL RGB image, and 3

    A field that cannot be decoded raises `SampleError`.

    Args:
        allow_pickle: Unpickling runs code from the shard, so `pkl`, `pickle`, `pyd` and `pth`
            fields stay bytes unless this is set.
        images: "rgb" gives PIL images of 8 bits. "array" gives NumPy arrays of the values and
            channels that the file stores, as masks and depth maps need.
    """
    allow_pickle = as_truth("allow_pickle", allow_pickle)
    if not isinstance(images, str) or images not in _IMAGE_DECODERS:
        raise unknown("value of images", images, _IMAGE_DECODERS)
    return {field: decode_field(sample, field, allow_pickle, images) for field in sample}


def decode_field(
    sample: Mapping[str, Any], field: str, allow_pickle: bool = False, images: str = "rgb"
) -> Any:
    data = sample[field]
    if field.startswith("__") or not isinstance(data, bytes):
        return data
    extension, is_gzipped = extensions.extension_of(field)
    try:
        if is_gzipped:
            data = _gunzip(data)
        if extension in IMAGE_EXTENSIONS:
            return _IMAGE_DECODERS[images](data)
        if extension in PICKLE_EXTENSIONS and allow_pickle:
            return _torch_load(data) if extension == "pth" else pickle.loads(data)
        if extension in ("npy", "npz"):
            return _numpy(data, allow_pickle)
        return _DECODERS[extension](data) if extension in _DECODERS else data
    except ImportError as error:
        raise ConfigError(
            f"Decoding .{extension} fields needs `pip install {error.name}`."
        ) from None
    except Exception as error:
        raise bad_field(sample, field, error) from error


def describe(sample: Mapping[str, Any], field: str | None = None) -> str:
    """Name a sample, or one of its members, and its shard."""
    key, shard = sample.get("__key__", "?"), sample.get("__url__", "an unknown shard")
    key = shortened(str(key), 200)
    if field:
        return f"{printable(f'{key}.{field}')} in {shard}"
    members = listed(f"{key}.{name}" for name in sample if not str(name).startswith("__"))
    return printable(f"sample {key} ({members})" if members else f"sample {key}") + f" in {shard}"


def bad_field(sample: Mapping[str, Any], field: str, cause: object) -> SampleError:
    return SampleError(f"{describe(sample, field)} is bad: {printable(str(cause)).rstrip('.')}.")


def integer(data: bytes) -> int:
    try:
        return int(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        pass
    with contextlib.suppress(ValueError):
        number = float(_text(data))  # as pandas and NumPy write it: 3.0
        if number.is_integer():
            return int(number)
    raise ValueError(f"not an integer ({data[:40]!r})")


def _text(data: bytes) -> str:
    return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")


def _gunzip(data: bytes) -> bytes:
    result = bytearray()
    for chunk in decompressed(iter([data])):
        result += chunk
        if len(result) > MAX_MEMBER_BYTES:
            raise ValueError(f"it unpacks to over the limit of {MAX_MEMBER_BYTES:,} bytes")
    return bytes(result)


def _numpy(data: bytes, allow_pickle: bool) -> Any:
    if not data.startswith(b"PK"):
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)
    size = sum(info.file_size for info in zipfile.ZipFile(io.BytesIO(data)).infolist())
    if size > min(MAX_MEMBER_BYTES, max(FREE_UNPACK_BYTES, MAX_UNPACK_RATIO * len(data))):
        raise ValueError(f"it unpacks to {size:,} bytes, over the limit")
    return dict(np.load(io.BytesIO(data), allow_pickle=allow_pickle))


def _torch_load(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _tenbin(data: bytes) -> Any:
    from webdataset import tenbin

    return tenbin.decode_buffer(data)


def _msgpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, strict_map_key=False)


def _cbor(data: bytes) -> Any:
    import cbor2

    return cbor2.loads(data)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(extensions.INTEGERS, integer),
    **dict.fromkeys(extensions.TEXTS, _text),
    **dict.fromkeys(extensions.JSON, json.loads),
    **dict.fromkeys(extensions.TENBIN, _tenbin),
    **dict.fromkeys(extensions.MSGPACK, _msgpack),
    "cbor": _cbor,
}
