"""Decodes plain 8-bit PNGs with Pillow's C decoder alone: for small ones, `open` costs as much."""

import struct
import zlib

import numpy as np
from PIL import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">4x4sIIBBBBB")
_CHUNK = struct.Struct(">I4s")
_MODES = {0: "L", 2: "RGB"}
_CHANGES_PIXELS = (b"tRNS", b"eXIf", b"acTL", b"tEXt", b"zTXt", b"iTXt")  # text may hold EXIF
_MOST_PIXELS = 1 << 18


def decode_plain(data: bytes) -> np.ndarray | None:
    """Return height x width x 3 pixels, or None if the file is unusual or damaged."""
    try:
        kind, width, height, depth, colour, _, _, interlaced = _HEADER.unpack_from(data, 8)
        plain = kind == b"IHDR" and depth == 8 and colour in _MODES and not interlaced
        if not plain or not 0 < width * height <= _MOST_PIXELS:
            return None
        at, parts = 8, []
        while kind != b"IEND":
            size, kind = _CHUNK.unpack_from(data, at)
            end = at + 8 + size
            if kind in _CHANGES_PIXELS:
                return None
            if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
                return None
            if kind == b"IDAT":
                parts.append(data[at + 8 : end])
            at = end + 4
        mode = _MODES[colour]
        image = Image.frombytes(mode, (width, height), b"".join(parts), "zip", mode)
    except (struct.error, ValueError):
        return None
    pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, -1)
    return pixels if mode == "RGB" else pixels.repeat(3, axis=2)
