"""Reads the size of an ordinary JPEG, and decodes it with simplejpeg."""

import re
import struct

import numpy as np
import simplejpeg

_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_START_OF_SCAN, _APP1 = 0xDA, 0xE1
_FRAME = struct.Struct(">BHHB")
_EXIF = b"Exif\0\0"
_ORIENTATION, _SHORT = 0x0112, 3
_XMP_TURNS = re.compile(rb'tiff:Orientation(="|>)[2-8]')  # which Pillow heeds too


def upright_size(data: bytes) -> tuple[int, int] | None:
    """Return an upright grey or colour JPEG's height and width, or None if Pillow should judge."""
    at, frame = 2, None
    try:
        while data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
            marker = data[at + 1]
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker in _FRAMES:
                frame = at + 4
            elif marker == _APP1 and _may_be_turned(data[at + 4 : end]):
                return None
            at = end
        if frame is None or data[at] != 0xFF:
            return None
        bits, height, width, channels = _FRAME.unpack_from(data, frame)
    except (IndexError, KeyError, struct.error):
        return None
    return (height, width) if bits == 8 and channels in (1, 3) and height and width else None


def decode(data: bytes, padded: bool) -> np.ndarray | None:
    """Return RGB pixels, perhaps `padded` with a fourth byte, or None if libjpeg complains."""
    try:
        return simplejpeg.decode_jpeg(data, "RGBX" if padded else "RGB")
    except ValueError:
        return None


def _may_be_turned(segment: bytes) -> bool:
    """Pillow's EXIF reader would take a quarter as long as decoding the image does."""
    if not segment.startswith(_EXIF):
        return bool(_XMP_TURNS.search(segment))
    tiff = segment[len(_EXIF) :]
    order = {b"II": "<", b"MM": ">"}[tiff[:2]]
    (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{order}H", tiff, directory)
    entries = tiff[directory + 2 : directory + 2 + 12 * count]
    return len(entries) < 12 * count or any(
        tag == _ORIENTATION and (kind != _SHORT or value > 1)
        for tag, kind, _, value in struct.iter_unpack(f"{order}HHIH2x", entries)
    )
