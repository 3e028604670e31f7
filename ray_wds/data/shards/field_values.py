"""Decodes the fields that hold numbers, text and other plain values."""

import contextlib
import io
import json
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from ray_wds.base.limits import FREE_UNPACK_BYTES, MAX_MEMBER_BYTES, MAX_UNPACK_RATIO
from ray_wds.data.shards import extensions
from ray_wds.data.shards.compression import decompressed


def plain_value(field: str, data: bytes) -> Any:
    """Decode a field for a view's column, or raise `ValueError`. Other kinds stay bytes."""
    extension, is_gzipped = extensions.extension_of(field)
    try:
        data = gunzip(data) if is_gzipped else data
        if extension in ("npy", "npz"):
            return numpy_arrays(data, allow_pickle=False)
        return DECODERS[extension](data) if extension in DECODERS else data
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each format has errors of its own
        raise ValueError(str(error)) from None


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


def gunzip(data: bytes) -> bytes:
    result = bytearray()
    for chunk in decompressed(iter([data])):
        result += chunk
        if len(result) > MAX_MEMBER_BYTES:
            raise ValueError(f"it unpacks to over the limit of {MAX_MEMBER_BYTES:,} bytes")
    return bytes(result)


def numpy_arrays(data: bytes, allow_pickle: bool) -> Any:
    if not data.startswith(b"PK"):
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)
    size = sum(info.file_size for info in zipfile.ZipFile(io.BytesIO(data)).infolist())
    if size > min(MAX_MEMBER_BYTES, max(FREE_UNPACK_BYTES, MAX_UNPACK_RATIO * len(data))):
        raise ValueError(f"it unpacks to {size:,} bytes, over the limit")
    return dict(np.load(io.BytesIO(data), allow_pickle=allow_pickle))


def _tenbin(data: bytes) -> Any:
    from webdataset import tenbin

    return tenbin.decode_buffer(data)


def _msgpack(data: bytes) -> Any:
    import msgpack

    return msgpack.unpackb(data, strict_map_key=False)


def _cbor(data: bytes) -> Any:
    import cbor2

    return cbor2.loads(data)


DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(extensions.INTEGERS, integer),
    **dict.fromkeys(extensions.TEXTS, _text),
    **dict.fromkeys(extensions.JSON, json.loads),
    **dict.fromkeys(extensions.TENBIN, _tenbin),
    **dict.fromkeys(extensions.MSGPACK, _msgpack),
    "cbor": _cbor,
}
