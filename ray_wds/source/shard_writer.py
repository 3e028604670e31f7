"""Encodes samples and writes them as a tar, for `pack` and `map_shards`."""

import os
import tarfile
from collections.abc import Callable, Mapping
from typing import Any

from ray_wds.base.errors import SampleError
from ray_wds.base.locks import Closing, Handle
from ray_wds.shards.field_values import encode_field
from ray_wds.shards.offsets import key_and_field
from ray_wds.shards.tar import MAX_HEADER_BYTES
from ray_wds.shards.tar_plain import TAR_BLOCK
from ray_wds.source.joins import is_reserved
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import scheme

_BUFFER_BYTES = 1 << 20  # A larger member goes to the file without a copy.


def encoded(key: str, field: str, value: Any) -> bytes:
    try:
        return encode_field(field, value)
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise SampleError(
            f"In sample {key}, the field {field} cannot be encoded: {cause}."
        ) from error


def encoded_fields(
    key: str, sample: Mapping[Any, Any], encode: Callable[[str, str, Any], Any] = encoded
) -> dict[str, Any]:
    """Encode a sample's fields, without such as the `__url__` that it had in other shards."""
    fields: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for field, value in sample.items():
        if isinstance(field, str) and is_reserved(field):
            continue
        if not isinstance(field, str) or field.startswith("_") or not reads_back(key, field):
            raise SampleError(
                f"Sample {key} has a field {field!r} that would not read back. Name it like an "
                "extension, such as 'jpg' or 'mask.png'."
            )
        other = spellings.setdefault(field.lower(), field)
        if other != field:
            raise SampleError(
                f"Sample {key} has the fields {other!r} and {field!r}, which differ only in case "
                "and would be read as one."
            )
        fields[field] = encode(key, field, value)
    if not fields:
        raise SampleError(f"Sample {key} has no fields.")
    return fields


def reads_back(key: str, field: str) -> bool:
    """Tell whether a member of this name would be read as the same key and field."""
    try:
        stored = f"{key}.{field}".encode("utf-8", "surrogateescape")
    except UnicodeError:
        return False
    fits = b"\0" not in stored and len(stored) < MAX_HEADER_BYTES // 2
    return fits and key_and_field(stored.decode("utf-8", "surrogateescape")) == (key, field.lower())


class ShardWriter(Closing):
    """Writes the bytes that webdataset's `TarWriter` does with `mtime=0` in the PAX format.

    Args:
        advice: What to do about a key that comes twice.
    """

    def __init__(self, path: str, advice: str) -> None:
        self._file = open(path, "wb", _BUFFER_BYTES)  # noqa: SIM115
        self._advice, self._keys = advice, set[str]()

    def write(self, key: str, fields: Mapping[str, bytes]) -> None:
        if key in self._keys:
            raise SampleError(f"Two samples have the key {key!r}. {self._advice}")
        self._keys.add(key)
        write = self._file.write
        for field, data in sorted(fields.items()):
            write(_header(f"{key}.{field}", len(data)))
            write(data)
            write(bytes(-len(data) % TAR_BLOCK))

    def close(self) -> None:
        with self._file:
            self._file.write(bytes(2 * TAR_BLOCK))
            self._file.write(bytes(-self._file.tell() % tarfile.RECORDSIZE))


def publish(draft: str, url: str, fetcher: Fetcher) -> None:
    """Move a whole file to its place. A local one's draft must be on the same disk."""
    if scheme(url):
        with Handle(draft) as file:
            fetcher.write(url, file)
        os.remove(draft)
    else:
        os.replace(draft, url)


def _any_header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.uname, member.gname = size, 0o444, "bigdata", "bigdata"
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


# The parts of a header around its name, size and checksum. `tar.py` has the layout.
_BLANK = _any_header("", 0)
_BEFORE_SIZE, _BEFORE_CHECKSUM, _REST = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])


def _header(name: str, size: int) -> bytes:
    """Fill in a short and plain name, which is many times quicker than `tarfile`."""
    if len(name) > tarfile.LENGTH_NAME or not name.isascii():
        return _any_header(name, size)
    stored, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_BLANK_SUM + sum(stored) + sum(digits))
    padded = stored.ljust(tarfile.LENGTH_NAME, b"\0")
    return b"".join((padded, _BEFORE_SIZE, digits, _BEFORE_CHECKSUM, checksum, _REST))
