"""Unpacks gzip, bzip2, xz and zstd, told by content, and refuses decompression bombs.

The standard file readers will not do: those for bzip2 and xz take a damaged later stream for
trailing garbage, and stop quietly.
"""

import bz2
import itertools
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ray_wds.base.limits import FREE_UNPACK_BYTES, MAX_UNPACK_RATIO
from ray_wds.data.shards.tar import TAR_BLOCK, is_tar_header

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_IN_BYTES, _OUT_BYTES = 1 << 17, 1 << 20  # at a time
_CODECS: dict[bytes, tuple[str, Callable[[], Any]]] = {
    b"\x1f\x8b": ("gzip", lambda: zlib.decompressobj(wbits=31)),
    b"BZh": ("bzip2", bz2.BZ2Decompressor),
    b"\xfd7zXZ\0": ("xz", lambda: lzma.LZMADecompressor(memlimit=1 << 29)),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.ZstdDecompressor),
    b"\x50\x2a\x4d\x18": ("zstd", zstd.ZstdDecompressor),  # pzstd opens with a skippable frame
}


class UnpackError(ValueError):
    """Compressed data is damaged or over the limit. The message continues "NAME is ..."."""


def is_compressed(start: bytes) -> bool:
    """Tell by the first block. A plain tar's first member may well be called "BZh"."""
    return start.startswith(tuple(_CODECS)) and not is_tar_header(start)


def unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass plain data through, and unpack compressed data of one or several streams."""
    start = b""
    while len(start) < TAR_BLOCK and (chunk := next(chunks, b"")):
        start += chunk
    chunks = itertools.chain([start], chunks)
    if not is_compressed(start):
        yield from chunks
        return
    name, new_stream = next(codec for magic, codec in _CODECS.items() if start.startswith(magic))
    stream, taken, given = None, 0, 0
    for data in (c[i : i + _IN_BYTES] for c in chunks for i in range(0, len(c), _IN_BYTES)):
        taken += len(data)
        while stream or (data := data.lstrip(b"\0")):  # zeros may pad the streams
            stream = stream or new_stream()
            try:
                output = stream.decompress(data, _OUT_BYTES)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise UnpackError(
                    f"damaged: its {name} checksum or structure is wrong ({error})"
                ) from None
            given += len(output)
            if given > max(FREE_UNPACK_BYTES, MAX_UNPACK_RATIO * taken):
                raise UnpackError(
                    f"{name} data that unpacks to over {MAX_UNPACK_RATIO} times its size, the limit"
                )
            yield output
            if stream.eof:
                data, stream = stream.unused_data, None
            elif not (data := getattr(stream, "unconsumed_tail", b"")) and not output:
                break
    if stream:
        raise UnpackError(f"truncated: its {name} stream ends early")
