"""Takes the colour profile and the texts out of a PNG, where they are too large for Pillow.

Pillow's limit is a global setting, which is not ours to change.
"""

import struct
import zlib

from ray_wds.base.limits import MAX_ORIENTATION_TEXT_BYTES

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_START = struct.Struct(">I4s")  # the length of the content, and the kind
_CHUNK_OVERHEAD = 12  # those two and a checksum
_BULKY = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")

_MAY_HOLD_ORIENTATION = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")


def without_bulky_chunks(data: bytes) -> bytes:
    """Return a PNG with the same pixels and orientation. Anything else is returned as it is."""
    if not data.startswith(_SIGNATURE):
        return data
    at, unseen = len(_SIGNATURE), set(_MAY_HOLD_ORIENTATION)
    slim = bytearray(_SIGNATURE)
    while at + _CHUNK_OVERHEAD <= len(data):
        length, kind = _CHUNK_START.unpack_from(data, at)
        chunk = data[at : at + _CHUNK_OVERHEAD + length]
        at += len(chunk)
        if kind not in _BULKY:
            slim += chunk
            continue
        keyword, _, content = chunk[_CHUNK_START.size : -4].partition(b"\0")
        if kind != b"iCCP" and keyword in unseen:
            unseen.remove(keyword)
            slim += _plain_chunk(keyword, _text(kind, content))
    return bytes(slim + data[at:])


def _text(kind: bytes, content: bytes) -> bytes:
    """Return the start of a chunk's text, unpacked."""
    is_compressed = kind == b"zTXt"
    if is_compressed:
        content = content[1:]  # past the method
    elif kind == b"iTXt":  # a flag, a method, and then a language and a translated keyword
        is_compressed = not content.startswith(b"\0")
        content = content[2:].split(b"\0", 2)[-1]
    if not is_compressed:
        return content[:MAX_ORIENTATION_TEXT_BYTES]
    try:
        return zlib.decompressobj().decompress(content, MAX_ORIENTATION_TEXT_BYTES)
    except zlib.error:
        return b""


def _plain_chunk(keyword: bytes, text: bytes) -> bytes:
    body = b"tEXt" + keyword + b"\0" + text
    return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
