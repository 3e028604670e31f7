"""Unpacks gzip, bzip2, xz and zstd, told by content, and refuses decompression bombs."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ray_wds.data.limits import FREE_UNPACK_BYTES, MAX_UNPACK_RATIO
from ray_wds.data.tar import BLOCK, is_tar_header

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 1 << 20
_CODECS: dict[bytes, tuple[str, Callable[[Any], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.open),
    b"\x50\x2a\x4d\x18": ("zstd", zstd.open),  # pzstd opens with a skippable frame
}


class UnpackError(ValueError):
    """Compressed data is damaged or over the limit. The message continues "NAME is ..."."""


def is_compressed(start: bytes) -> bool:
    """Tell by the first block. A plain tar's first member may well be called "BZh"."""
    return start.startswith(tuple(_CODECS)) and not is_tar_header(start)


def unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass plain data through, and unpack compressed data."""
    start = b""
    for chunk in chunks:
        start += chunk
        if len(start) >= BLOCK:
            break
    if not is_compressed(start):
        yield start
        yield from chunks
        return
    name, open_codec = next(codec for magic, codec in _CODECS.items() if start.startswith(magic))
    source, total = _ChunkFile(start, chunks), 0
    try:
        with open_codec(source) as file:
            while chunk := file.read(CHUNK):
                total += len(chunk)
                if total > max(FREE_UNPACK_BYTES, MAX_UNPACK_RATIO * source.position):
                    raise UnpackError(
                        f"{name} data that unpacks to over {MAX_UNPACK_RATIO} times its size, "
                        "which is the limit"
                    )
                yield chunk
    except EOFError:
        raise UnpackError(f"truncated: its {name} stream ends early") from None
    except (OSError, MemoryError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UnpackError(f"damaged: its {name} checksum or structure is wrong ({error})") from None
    # The bzip2 and xz readers take a damaged later stream for trailing garbage and stop quietly.
    if any(rest.strip(b"\0") for rest in iter(lambda: source.read(CHUNK), b"")):
        raise UnpackError(f"damaged: other data follows its {name} stream")


class _ChunkFile(io.RawIOBase):
    def __init__(self, first: bytes, rest: Iterator[bytes]) -> None:
        self._chunk, self._rest = memoryview(first), rest
        self.position = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._chunk:
            self._chunk = memoryview(next(self._rest, b""))
        size = min(len(buffer), len(self._chunk))
        buffer[:size], self._chunk = self._chunk[:size], self._chunk[size:]
        self.position += size
        return size
