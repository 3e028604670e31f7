"""A sample's fields: how a name finds one, and the codec that its extension stands for."""

import contextlib
import gzip
import io
import json
import pickle
import sys
import zipfile
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgpack
import numpy as np
from PIL import Image

from ray_wds.base.errors import shortened
from ray_wds.shards.compression import (
    FREE_UNPACK_BYTES,
    MAX_UNPACK_RATIO,
    DecompressionError,
    decompressed,
)
from ray_wds.shards.pillow import IMAGE_FORMATS, write_image
from ray_wds.shards.tar_plain import MAX_MEMBER_BYTES

_NUMPY_FLOATS = ("torch.float16", "torch.float32", "torch.float64")


class Codec(NamedTuple):
    """`decode` gives back what `encode` took. An error's message is the cause."""

    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any] = lambda data: data
    unpickle: Callable[[bytes], Any] | None = None  # replaces `decode` where code may be run


def extension_of(field: str) -> tuple[str, bool]:
    """Return the extension that decides a field's type, and whether ".gz" follows it."""
    field = field.lower()
    return field.removesuffix(".gz").rpartition(".")[2], field.endswith(".gz")


def locate(parts: Sequence[str], fields: Container[str]) -> tuple[str | None, Sequence[str]]:
    """Return the field that a dotted name means, or None, and the path that is left inside it.

    A name is a field ("txt"), a path inside one ("meta.json.width"), or else a path inside the
    sample's json ("width"). The longest field wins. A member's name may be in any case.
    """
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        for field in (name, name.lower()):  # a table's column may have capitals
            if field in fields:
                return field, parts[length:]
    return "json" if "json" in fields else None, parts


def follow(value: Any, path: Sequence[str]) -> Any:
    """Return what lies at a path of keys and indexes in a decoded value, or raise `KeyError`."""
    key = ".".join(path)
    if path and isinstance(value, dict) and key in value:  # a key may have dots of its own
        return value[key]
    try:
        for part in path:
            value = value[int(part) if isinstance(value, list | np.ndarray) else part]
    except (LookupError, TypeError, ValueError):
        raise KeyError(key) from None
    return value


def encode_field(field: str, value: Any) -> bytes:
    """Encode a value, or raise an error whose message is the cause. Bytes count as encoded."""
    extension, is_gzipped = extension_of(field)
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        is_gzipped = is_gzipped and not _is_sound_gzip(data)
    else:
        data = _CODECS.get(extension, _BYTES).encode(value)
    if len(data) > MAX_MEMBER_BYTES:
        raise ValueError(f"its {len(data):,} bytes are over the limit of {MAX_MEMBER_BYTES:,}")
    return _gzip(data) if is_gzipped else data


def decode_value(
    field: str, data: bytes, allow_pickle: bool = False, open_image: Callable[[bytes], Any] = bytes
) -> Any:
    """Decode a field's bytes, or raise an error whose message is the cause."""
    extension, is_gzipped = extension_of(field)
    data = _gunzip(data) if is_gzipped else data
    if extension in IMAGE_FORMATS:
        return open_image(data)
    codec = _CODECS.get(extension, _BYTES)
    return codec.unpickle(data) if allow_pickle and codec.unpickle else codec.decode(data)


def plain_value(field: str, data: Any) -> Any:
    """Decode a field for a view's column, or raise `ValueError`. Images and pickles stay bytes."""
    try:
        return decode_value(field, data) if isinstance(data, bytes) else data
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # each format has errors of its own
        raise ValueError(str(error)) from None


def _gzip(data: bytes) -> bytes:
    packed = gzip.compress(data, mtime=0)
    if len(data) > FREE_UNPACK_BYTES and not _is_sound_gzip(packed):  # it looks like a bomb
        return gzip.compress(data, compresslevel=0, mtime=0)
    return packed


def _gunzip(data: bytes) -> bytes:
    result = bytearray()
    for chunk in decompressed(iter([data])):
        result += chunk
        if len(result) > MAX_MEMBER_BYTES:
            raise ValueError(f"it unpacks to over the limit of {MAX_MEMBER_BYTES:,} bytes")
    return bytes(result)


def _is_sound_gzip(data: bytes) -> bool:
    with contextlib.suppress(DecompressionError):
        is_gzip = data.startswith(b"\x1f\x8b")
        return is_gzip and sum(map(len, decompressed(iter([data])))) <= MAX_MEMBER_BYTES
    return False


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


def _as_array(value: Any) -> np.ndarray:
    if _is_tensor(value):
        if value.is_floating_point() and str(value.dtype) not in _NUMPY_FLOATS:  # as bfloat16
            value = value.float()
        value = value.numpy(force=True)
    array = np.asarray(value)
    if array.dtype.hasobject or np.ma.is_masked(value):
        raise TypeError(f"this {type(value).__name__} is no plain array. Use pkl")
    return array


def _write_unknown(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    raise TypeError(
        f"decode does not know its extension, so it takes bytes or text, and not this "
        f"{type(value).__name__}. End the field in a known one, such as .cls, .json, .npy or .png"
    )


def _write_image(extension: str, value: Any) -> bytes:
    image = value if isinstance(value, Image.Image) else image_as_array(value)
    return write_image(image, extension)


def image_as_array(value: Any) -> np.ndarray:
    """Return an array's or a tensor's pixels with their channels last."""
    if not (_is_tensor(value) or isinstance(value, np.ndarray)):
        raise TypeError(
            f"it takes a PIL image, an array or a file's bytes, and not this {type(value).__name__}"
        )
    array = _as_array(value)
    if _is_tensor(value) and array.ndim == 3:  # its channels come first, unless its shape says not
        first, _, last = array.shape
        has_channels_last = first > 4 or (first not in (1, 3) and last in (1, 3))
        array = array if has_channels_last else array.transpose(1, 2, 0)
    return array


def _write_integer(value: Any) -> bytes:
    with contextlib.suppress(ArithmeticError, RuntimeError, TypeError, ValueError):
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, str):
            number = float(number) if "." in number else int(number)
        if int(number) == number:
            return b"%d" % int(number)
    raise ValueError(f"{shortened(repr(value), 60)} is not a whole number. Use txt or json")


def integer(data: bytes) -> int:
    try:
        return int(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError:
        pass
    with contextlib.suppress(ValueError):
        number = float(_read_text(data))  # as pandas and NumPy write it: 3.0
        if number.is_integer():
            return int(number)
    raise ValueError(f"not an integer ({data[:40]!r})")


def _write_text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"it takes text, and not this {type(value).__name__}. Use json")
    return value.encode("utf-8-sig" if value.startswith("\ufeff") else "utf-8")  # decode drops one


def _read_text(data: bytes) -> str:
    return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")


def _write_json(value: Any) -> bytes:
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


def _write_msgpack(value: Any) -> bytes:
    data: bytes = msgpack.packb(value, default=plain)
    _read_msgpack(data)  # a tuple as a key is written, but cannot be read
    return data


def _read_msgpack(data: bytes) -> Any:
    return msgpack.unpackb(data, strict_map_key=False)


def _write_cbor(value: Any) -> bytes:
    import cbor2

    return cbor2.dumps(value, default=lambda encoder, item: encoder.encode(plain(item)))


def _read_cbor(data: bytes) -> Any:
    import cbor2

    return cbor2.loads(data)


def _write_npy(value: Any) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, _as_array(value), allow_pickle=False)
    return file.getvalue()


def _write_npz(value: Any) -> bytes:
    """`np.savez` will not do: it takes the names as arguments, so none may be "file"."""
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError("it takes a dict of arrays by name. For one array, use npy")
    if any("\0" in name or f"{name}.npy" in value for name in value):
        raise ValueError("NumPy would confuse the names of its arrays. Rename them")
    members = {f"{name}.npy": _write_npy(array) for name, array in value.items()}
    data = _zipped(members, zipfile.ZIP_DEFLATED)
    would_be_refused = _is_bomb(sum(map(len, members.values())), data)
    return _zipped(members, zipfile.ZIP_STORED) if would_be_refused else data


def _zipped(members: dict[str, bytes], method: int) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def _read_arrays(data: bytes, allow_pickle: bool = False) -> Any:
    if not data.startswith(b"PK"):
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=allow_pickle)
    size = sum(info.file_size for info in zipfile.ZipFile(io.BytesIO(data)).infolist())
    if _is_bomb(size, data):
        raise ValueError(f"it unpacks to {size:,} bytes, over the limit")
    return dict(np.load(io.BytesIO(data), allow_pickle=allow_pickle))


def _is_bomb(size: int, packed: bytes) -> bool:
    return size > min(MAX_MEMBER_BYTES, max(FREE_UNPACK_BYTES, MAX_UNPACK_RATIO * len(packed)))


def _write_tenbin(value: Any) -> bytes:
    from webdataset import tenbin

    arrays = []
    for item in value if isinstance(value, list | tuple) else [value]:
        array = _as_array(item)
        if array.dtype.name not in tenbin.long_to_short or not 0 < array.ndim < 10:
            raise ValueError(f"tenbin cannot hold {array.dtype} of shape {array.shape}. Use npy")
        arrays.append(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
    data = bytes(tenbin.encode_buffer(arrays))
    for array, back in zip(arrays, tenbin.decode_buffer(data), strict=True):
        if back.dtype != array.dtype:
            raise ValueError(f"tenbin would read {array.dtype} as {back.dtype}. Use npy")
    return data


def _read_tenbin(data: bytes) -> Any:
    from webdataset import tenbin

    return tenbin.decode_buffer(data)


def _torch_save(value: Any) -> bytes:
    import torch

    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def _torch_load(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


_BYTES = Codec(_write_unknown)  # for any other extension
_CODECS = {
    **{name: Codec(partial(_write_image, name)) for name in IMAGE_FORMATS},
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), Codec(_write_integer, integer)),
    **dict.fromkeys(("txt", "text", "transcript"), Codec(_write_text, _read_text)),
    **dict.fromkeys(("json", "jsn"), Codec(_write_json, json.loads)),
    **dict.fromkeys(("mp", "msg", "msgpack"), Codec(_write_msgpack, _read_msgpack)),
    **dict.fromkeys(("ten", "tb"), Codec(_write_tenbin, _read_tenbin)),
    **dict.fromkeys(("pkl", "pickle", "pyd"), Codec(pickle.dumps, unpickle=pickle.loads)),
    "pth": Codec(_torch_save, unpickle=_torch_load),
    "cbor": Codec(_write_cbor, _read_cbor),
    "npy": Codec(_write_npy, _read_arrays, partial(_read_arrays, allow_pickle=True)),
    "npz": Codec(_write_npz, _read_arrays, partial(_read_arrays, allow_pickle=True)),
}
