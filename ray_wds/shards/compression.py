"""Decompresses gzip, bzip2, xz and zstd, detected by content, and refuses decompression bombs.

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

from ray_wds.shards.tar import TAR_BLOCK, is_tar_header

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Compressed data may unpack to this many times its size, or to the free allowance if larger.
MAX_UNPACK_RATIO = 500
FREE_UNPACK_BYTES = 128 << 20

_IN_BYTES, _OUT_BYTES = 1 << 17, 1 << 20  # at a time
_CODECS: dict[bytes, tuple[str, Callable[[], Any]]] = {
    b"\x1f\x8b": ("gzip", lambda: zlib.decompressobj(wbits=31)),
    b"BZh": ("bzip2", bz2.BZ2Decompressor),
    b"\xfd7zXZ\0": ("xz", lambda: lzma.LZMADecompressor(memlimit=1 << 29)),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.ZstdDecompressor),
    b"\x50\x2a\x4d\x18": ("zstd", zstd.ZstdDecompressor),  # pzstd opens with a skippable frame
}


class DecompressionError(ValueError):
    """Compressed data is damaged or over the limit. The message continues "NAME is ..."."""


class OverUnpackLimit(DecompressionError):
    """Data unpacks to more than is allowed, and may well be whole."""


def is_compressed(start: bytes) -> bool:
    """Judge by the first block. A plain tar's first member may well be called "BZh"."""
    return start.startswith(tuple(_CODECS)) and not is_tar_header(start)


def compressed(data: bytes) -> bytes:
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: True})


def decompressed(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass plain data through, and decompress data of one or several streams."""
    start = b""
    for chunk in chunks:
        start += chunk
        if len(start) >= TAR_BLOCK:
            break
    chunks = itertools.chain([start], chunks)
    if not is_compressed(start):
        yield from chunks
        return
    codec = next(codec for magic, codec in _CODECS.items() if start.startswith(magic))
    pieces = (each[at : at + _IN_BYTES] for each in chunks for at in range(0, len(each), _IN_BYTES))
    yield from _unpacked(pieces, *codec)


def _unpacked(pieces: Iterator[bytes], name: str, new_stream: Callable[[], Any]) -> Iterator[bytes]:
    """Decompress streams of one codec that follow each other, in bounded memory."""
    stream: Any = None  # None between two streams
    bytes_in = bytes_out = 0
    for data in pieces:
        bytes_in += len(data)
        while stream or (data := data.lstrip(b"\0")):  # zeros may pad the streams
            stream = stream or new_stream()
            try:
                output = stream.decompress(data, _OUT_BYTES)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise DecompressionError(
                    f"damaged: its {name} checksum or structure is wrong ({error})"
                ) from None
            bytes_out += len(output)
            if bytes_out > max(FREE_UNPACK_BYTES, MAX_UNPACK_RATIO * bytes_in):
                raise OverUnpackLimit(
                    f"{name} data that unpacks to over {MAX_UNPACK_RATIO} times its size, the limit"
                )
            yield output
            if stream.eof:
                data, stream = stream.unused_data, None
                continue
            data = getattr(stream, "unconsumed_tail", b"")  # the others keep it themselves
            if not data and not output:
                break
    if stream:
        raise DecompressionError(f"truncated: its {name} stream ends early")
