"""Decodes plain 8-bit PNGs with kornia-rs, several times faster than Pillow on small ones."""

import struct

import kornia_rs
import numpy as np

from ray_wds.data.samples.images import check_pixels

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">4x4sIIBBBBB")
_CHUNK = struct.Struct(">I4s")
_MODES = {0: "mono", 2: "rgb"}
_CHANGES_PIXELS = {b"tRNS", b"eXIf", b"acTL", b"tEXt", b"zTXt", b"iTXt"}  # text may hold EXIF


def decode_plain(data: bytes) -> np.ndarray | None:
    """Return height x width x 3 pixels, or None if the file is unusual or damaged."""
    try:
        kind, width, height, depth, colour, _, _, interlaced = _HEADER.unpack_from(data, 8)
        if kind != b"IHDR" or depth != 8 or colour not in _MODES or interlaced:
            return None
        check_pixels(width, height)
        at = 33  # past the header
        while kind != b"IEND":
            size, kind = _CHUNK.unpack_from(data, at)
            if kind in _CHANGES_PIXELS:
                return None
            at += size + 12
        pixels = np.asarray(kornia_rs.io.decode_image_png_u8(data, (height, width), _MODES[colour]))
    except Exception:  # kornia-rs raises the bare class
        return None
    return pixels if colour else pixels.repeat(3, axis=2)
