"""Lists of keys to select: given as values, or as a .txt, .npy or .parquet file."""

import hashlib
import io
import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_wds.base.errors import ConfigError, listed
from ray_wds.base.values import as_path
from ray_wds.data.source.views.hashing import fixed_width
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import redact, split_query
from ray_wds.data.storage.patterns import absolute

_SUFFIXES = (".txt", ".npy", ".parquet")
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


class KeyList:
    """A set of keys. One in a file is read when first needed, and pickles as its location."""

    def __init__(self, keys: Any, column: str) -> None:
        self._column = column
        self._location: str | None = None
        self._sorted: np.ndarray | None = None
        if isinstance(keys, str | os.PathLike):
            self._location = absolute(as_path("keys", keys))
            if not split_query(self._location)[0].lower().endswith(_SUFFIXES):
                raise ConfigError(
                    f"keys must be a list, or a .txt, .npy or .parquet file, not {self}."
                )
        elif isinstance(keys, Iterable) and not isinstance(keys, bytes):
            self._sorted = _sorted_once(keys)
        else:
            raise ConfigError(f"keys must be a list or a file, not {keys!r}.")

    def __str__(self) -> str:
        return redact(self._location) if self._location else f"{len(self._keys):,} values"

    def load(self, fetcher: Fetcher) -> str:
        """Make the keys ready, and return a digest of them."""
        if self._sorted is None:
            assert self._location is not None
            data = b"".join(fetcher.chunks(self._location, fetcher.stat(self._location)))
            try:
                self._sorted = _sorted_once(self._parse(split_query(self._location)[0], data))
            except ConfigError:
                raise
            except (ValueError, OSError, EOFError, pa.ArrowException) as error:
                raise ConfigError(f"Cannot read keys from {self}: {error}.") from None
        width = b"%d" % self._keys.itemsize
        return hashlib.blake2b(
            self._keys.view(np.uint8).data, digest_size=16, salt=width
        ).hexdigest()

    def has(self, values: pa.Array) -> np.ndarray:
        keys, texts = self._keys, fixed_width(values)
        fits = np.char.str_len(texts) <= keys.itemsize
        texts = texts.astype(keys.dtype)  # or NumPy would widen all the keys instead
        nearest = keys[np.searchsorted(keys, texts).clip(max=len(keys) - 1)]
        return (nearest == texts) & fits & values.is_valid().to_numpy(zero_copy_only=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_sorted": None} if self._location else {})

    @property
    def _keys(self) -> np.ndarray:
        assert self._sorted is not None
        return self._sorted

    def _parse(self, path: str, data: bytes) -> Any:
        if path.lower().endswith(".txt"):
            text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            return [line.strip() for line in text.split("\n") if line.strip()]
        if path.lower().endswith(".npy"):
            return np.load(io.BytesIO(data), allow_pickle=False)
        file = pq.ParquetFile(pa.BufferReader(data))
        names = file.schema_arrow.names
        wanted = "key" if self._column == "__key__" and "key" in names else self._column
        if wanted not in names and len(names) > 1:
            raise ConfigError(f"{self} has no column {wanted}, but only {listed(names, 20)}.")
        return file.read([wanted if wanted in names else names[0]]).column(0)


def _sorted_once(keys: Any) -> np.ndarray:
    given = _as_array(keys).drop_null()
    unique = np.unique(fixed_width(given))
    if not len(unique):
        raise ConfigError("The list of keys is empty, so it selects nothing.")
    if len(unique) < len(given):
        repeats = len(given) - len(unique)
        warnings.warn(
            f"{repeats:,} keys are repeats. A sample is selected only once.", stacklevel=1
        )
    return unique


def _as_array(keys: Any) -> pa.Array:
    if isinstance(keys, np.ndarray) and keys.dtype.names:  # DataComp's uids, as two halves
        halves = np.stack([keys[name] for name in keys.dtype.names], axis=1).astype(">u8")
        octets = halves.view(np.uint8)
        digits = _HEX_DIGITS[np.stack([octets >> 4, octets & 15], axis=2)]
        keys = digits.reshape(len(keys), -1).view(f"S{2 * octets.shape[1]}").reshape(-1)
    if not isinstance(keys, np.ndarray | pa.Array | pa.ChunkedArray):
        keys = [
            key.encode(errors="surrogateescape") if isinstance(key, str) else key for key in keys
        ]
    try:
        array = keys if isinstance(keys, pa.Array | pa.ChunkedArray) else pa.array(keys)
        array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
        fixed_width(array[:1])
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"keys must be all texts or all numbers ({error}).") from None
    return array
