"""Lists of keys to select: given as values, or as a .txt, .npy or .parquet file."""

import hashlib
import io
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_wds.base.errors import ConfigError, listed
from ray_wds.base.migrations import reduce_by_name, upgrade_key_list
from ray_wds.base.values import as_path
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import redact, split_query
from ray_wds.storage.patterns import absolute
from ray_wds.views import kinds
from ray_wds.views.selection import hash_values

_SUFFIXES = (".txt", ".npy", ".parquet")
_CHUNK_KEYS = 1 << 14  # a whole list as Python objects would take many times its file's size
_UNREAD = np.empty(0, "S16")  # a list that has been read is never empty
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


class KeyList:
    """A set of keys, as 128-bit hashes. One in a file is read when needed, and pickles as that."""

    def __init__(self, keys: Any, column: str) -> None:
        self._column = column
        self._location: str | None = None
        self._sorted = _UNREAD
        if isinstance(keys, str | os.PathLike):
            self._location = absolute(as_path("keys", keys))
            if not split_query(self._location)[0].lower().endswith(_SUFFIXES):
                raise ConfigError(
                    f"keys must be a list, or a .txt, .npy or .parquet file, not {self}."
                )
        elif isinstance(keys, Iterable) and not isinstance(keys, bytes):
            self._sorted = _unique_hashes(_chunks(keys))
        else:
            raise ConfigError(f"keys must be a list or a file, not {keys!r}.")

    def __str__(self) -> str:
        return redact(self._location) if self._location else f"{len(self):,} values"

    def __len__(self) -> int:
        return len(self._sorted)

    def load(self, fetcher: Fetcher) -> str:
        """Make the keys ready, and return a digest of them."""
        if self._location and not len(self):
            try:
                self._sorted = _unique_hashes(self._read(self._location, fetcher))
            except ConfigError:
                raise
            except (ValueError, OSError, EOFError, pa.ArrowException) as error:
                raise ConfigError(f"Cannot read keys from {self}: {error}.") from None
        return hashlib.blake2b(self._sorted.view(np.uint8).data, digest_size=16).hexdigest()

    def find(self, values: pa.Array) -> np.ndarray:
        """Return each value's place in the list, or -1."""
        hashes = _hashes(values)
        places = np.searchsorted(self._sorted, hashes).clip(max=len(self) - 1)
        is_valid = values.is_valid().to_numpy(zero_copy_only=False)
        return np.where((self._sorted[places] == hashes) & is_valid, places, -1)

    __reduce__ = reduce_by_name

    def __getstate__(self) -> dict[str, Any]:
        state = {"_column": self._column, "_location": self._location}
        return state | {"hashes": None if self._location else self._sorted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_key_list(state)
        self._column, self._location = state["_column"], state["_location"]
        self._sorted = _UNREAD if state["hashes"] is None else state["hashes"]

    def _read(self, location: str, fetcher: Fetcher) -> Iterator[Any]:
        file, path = io.BytesIO(), split_query(location)[0].lower()
        file.writelines(fetcher.chunks(location, fetcher.stat(location)))
        file.seek(0)
        if path.endswith(".txt"):
            is_wide = file.getbuffer()[:2] in (b"\xff\xfe", b"\xfe\xff")
            text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig")
            yield from _chunks(filter(None, map(str.strip, text)))
        elif path.endswith(".npy"):
            keys, file = np.load(file, allow_pickle=False), io.BytesIO()
            yield from _chunks(keys)
        else:
            table = pq.ParquetFile(file)
            names = table.schema_arrow.names
            wanted = "key" if self._column == "__key__" and "key" in names else self._column
            if wanted not in names and len(names) > 1:
                raise ConfigError(f"{self} has no column {wanted}, but only {listed(names, 20)}.")
            columns = [wanted if wanted in names else names[0]]
            for batch in table.iter_batches(_CHUNK_KEYS, columns=columns):
                yield batch.column(0)


def _chunks(keys: Any) -> Iterator[Any]:
    if isinstance(keys, np.ndarray | pa.Array | pa.ChunkedArray):
        return (keys[start : start + _CHUNK_KEYS] for start in range(0, len(keys), _CHUNK_KEYS))
    rest = iter(keys)
    return iter(lambda: list(itertools.islice(rest, _CHUNK_KEYS)), [])


def _unique_hashes(chunks: Iterable[Any]) -> np.ndarray:
    data = bytearray()
    try:
        for chunk in chunks:
            data += _hashes(_as_array(chunk).drop_null()).tobytes()
    except (pa.ArrowNotImplementedError, TypeError) as error:
        raise ConfigError(f"keys must be texts or numbers ({error}).") from None
    if not data:
        raise ConfigError("The list of keys is empty, so it selects nothing.")
    hashes = np.frombuffer(data, "S16")
    hashes.sort()
    is_new = np.append(True, hashes[1:] != hashes[:-1])
    if is_new.all():
        return hashes
    message = f"{(~is_new).sum():,} keys are repeats. A sample is selected only once."
    warnings.warn(message, stacklevel=1)
    return hashes[is_new]


def _hashes(values: pa.Array) -> np.ndarray:
    return np.stack([hash_values(values, seed) for seed in (0, 1)], axis=1).view("S16").ravel()


def _as_array(keys: Any) -> pa.Array:
    if isinstance(keys, np.ndarray) and keys.dtype.names:  # DataComp's uids, as two halves
        halves = np.stack([keys[name] for name in keys.dtype.names], axis=1).astype(">u8")
        octets = halves.view(np.uint8)
        digits = _HEX_DIGITS[np.stack([octets >> 4, octets & 15], axis=2)]
        keys = digits.reshape(len(keys), -1).view(f"S{2 * octets.shape[1]}").reshape(-1)
    if isinstance(keys, np.ndarray | pa.ChunkedArray):
        keys = keys.tolist() if isinstance(keys, np.ndarray) else keys.combine_chunks()
    if isinstance(keys, pa.Array):
        return kinds.plain(keys)
    if set(map(type, keys)) == {bool}:
        return pa.array(keys)
    return pa.array(list(map(_spelled, keys)), pa.large_binary())


def _spelled(key: Any) -> str | bytes | None:
    if isinstance(key, str):
        return key.encode(errors="surrogateescape")
    if isinstance(key, list | tuple | dict):
        raise TypeError(f"one is a {type(key).__name__}")
    key = key.item() if hasattr(key, "item") else key
    return kinds.spelling(key if isinstance(key, bytes | int | float | None) else str(key))
