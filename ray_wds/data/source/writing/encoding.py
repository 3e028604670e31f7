"""Turns a value into the bytes from which `decode` gives it back, by its field's extension."""

import contextlib
import gzip
import io
import json
import pickle
import sys
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from ray_wds.base.errors import shortened
from ray_wds.base.limits import FREE_UNPACK_BYTES, MAX_MEMBER_BYTES, MAX_UNPACK_RATIO
from ray_wds.data.shards import extensions
from ray_wds.data.shards.compression import DecompressionError, decompressed
from ray_wds.data.source.writing.image_encoding import encode_image

_GZIP_MAGIC = b"\x1f\x8b"
_NUMPY_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


def encode_field(field: str, value: Any) -> bytes:
    """Encode a value, or raise an error whose message is the cause. Bytes count as encoded."""
    extension, is_gzipped = extensions.extension_of(field)
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        is_gzipped = is_gzipped and not _is_sound_gzip(data)
    elif extension in extensions.IMAGE_FORMATS:
        data = encode_image(_image(value), extension)
    else:
        data = _ENCODERS.get(extension, _unknown)(value)
    if len(data) > MAX_MEMBER_BYTES:
        raise ValueError(f"its {len(data):,} bytes are over the limit of {MAX_MEMBER_BYTES:,}")
    return _gzipped(data) if is_gzipped else data


def plain(value: Any) -> Any:
    """Return a NumPy or torch value as Python numbers and lists."""
    if _is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        converted = value.tolist()
        if not isinstance(converted, np.generic):  # as a long double stays
            return converted
    raise TypeError(f"it holds a {type(value).__name__}, which this format lacks. Use pkl")


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _is_sound_gzip(data: bytes) -> bool:
    if not data.startswith(_GZIP_MAGIC):
        return False
    try:
        return sum(map(len, decompressed(iter([data])))) <= MAX_MEMBER_BYTES
    except DecompressionError:
        return False


def _gzipped(data: bytes) -> bytes:
    packed = gzip.compress(data, mtime=0)
    if len(data) > FREE_UNPACK_BYTES and not _is_sound_gzip(packed):  # it looks like a bomb
        return gzip.compress(data, compresslevel=0, mtime=0)
    return packed


def _unknown(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    raise TypeError(
        f"decode does not know its extension, so it takes bytes or text, and not this "
        f"{type(value).__name__}. End the field in a known one, such as .cls, .json, .npy or .png"
    )


def _integer(value: Any) -> bytes:
    with contextlib.suppress(ArithmeticError, RuntimeError, TypeError, ValueError):
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, str):
            number = float(number) if "." in number else int(number)
        if int(number) == number:
            return b"%d" % int(number)
    raise ValueError(f"{shortened(repr(value), 60)} is not a whole number. Use txt or json")


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"it takes text, and not this {type(value).__name__}. Use json")
    return value.encode("utf-8-sig" if value.startswith("\ufeff") else "utf-8")  # decode drops one


def _json(value: Any) -> bytes:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):  # it may be JSON already
            json.loads(value.encode())
            return value.encode()
    text = json.dumps(value, default=plain)
    json.loads(text, object_pairs_hook=_check_keys_differ)
    return text.encode()


def _check_keys_differ(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two of its keys are the same as text, which all keys in JSON are. Use mp")


def _msgpack(value: Any) -> bytes:
    import msgpack

    data: bytes = msgpack.packb(value, default=plain)
    msgpack.unpackb(data, strict_map_key=False)  # a tuple as a key is written, but cannot be read
    return data


def _cbor(value: Any) -> bytes:
    import cbor2

    return cbor2.dumps(value, default=lambda encoder, item: encoder.encode(plain(item)))


def _array(value: Any) -> np.ndarray:
    if _is_tensor(value):
        if value.is_floating_point() and str(value.dtype) not in _NUMPY_FLOATS:  # as bfloat16
            value = value.float()
        value = value.numpy(force=True)
    array = np.asarray(value)
    if array.dtype.hasobject or np.ma.is_masked(value):
        raise TypeError(f"this {type(value).__name__} is no plain array. Use pkl")
    return array


def _image(value: Any) -> Image.Image | np.ndarray:
    if isinstance(value, Image.Image):
        return value
    if not _is_tensor(value) and not isinstance(value, np.ndarray):
        raise TypeError(
            f"it takes a PIL image, an array or a file's bytes, and not this {type(value).__name__}"
        )
    array = _array(value)
    if not _is_tensor(value) or array.ndim != 3:
        return array
    first, _, last = array.shape  # a tensor has its channels first, unless its shape says otherwise
    has_channels_last = first > 4 or (first not in (1, 3) and last in (1, 3))
    return array if has_channels_last else array.transpose(1, 2, 0)


def _npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, _array(value), allow_pickle=False)
    return file.getvalue()


def _npz(value: Any) -> bytes:
    """`np.savez` will not do: it takes the names as arguments, so none may be "file"."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError("it takes a dict of arrays by name. For one array, use npy")
    if any("\0" in name or f"{name}.npy" in value for name in value):
        raise ValueError("NumPy would confuse the names of its arrays. Rename them")
    members = {f"{name}.npy": _npy(array) for name, array in value.items()}
    data = _zipped(members, zipfile.ZIP_DEFLATED)
    size = sum(map(len, members.values()))
    if size > min(MAX_MEMBER_BYTES, max(FREE_UNPACK_BYTES, MAX_UNPACK_RATIO * len(data))):
        return _zipped(members, zipfile.ZIP_STORED)  # or decode would take it for a bomb
    return data


def _zipped(members: dict[str, bytes], method: int) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def _tenbin(value: Any) -> bytes:
    from webdataset import tenbin

    arrays = []
    for item in value if isinstance(value, list | tuple) else [value]:
        array = _array(item)
        if array.dtype.name not in tenbin.long_to_short or not 0 < array.ndim < 10:
            raise ValueError(f"tenbin cannot hold {array.dtype} of shape {array.shape}. Use npy")
        arrays.append(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
    data = bytes(tenbin.encode_buffer(arrays))
    for array, back in zip(arrays, tenbin.decode_buffer(data), strict=True):
        if back.dtype != array.dtype:
            raise ValueError(f"tenbin would read {array.dtype} as {back.dtype}. Use npy")
    return data


def _torch_save(value: Any) -> bytes:
    import torch

    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    **dict.fromkeys(extensions.INTEGERS, _integer),
    **dict.fromkeys(extensions.TEXTS, _text),
    **dict.fromkeys(extensions.JSON, _json),
    **dict.fromkeys(extensions.MSGPACK, _msgpack),
    **dict.fromkeys(extensions.TENBIN, _tenbin),
    **dict.fromkeys(extensions.PICKLES, pickle.dumps),
    "pth": _torch_save,
    "cbor": _cbor,
    "npy": _npy,
    "npz": _npz,
}
