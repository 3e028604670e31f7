"""Decodes ordinary JPEGs with simplejpeg, and no further down than the caller needs."""

import re
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

_BASELINE, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_START_OF_SCAN, _RESTART_INTERVAL, _APP1 = 0xDA, 0xDD, 0xE1
_ORIENTATION = 0x0112
_ONLY_UNREAD_ROWS = re.compile(r"Corrupt JPEG data: \d+ extraneous bytes before marker 0xd9$")


class Header(NamedTuple):
    """What the segments before a JPEG's first scan say."""

    height: int
    width: int
    height_at: int | None  # where the height is stored, if the image can be decoded in part


def read_header(data: bytes) -> Header | None:
    """Return the size of an upright grey or colour JPEG, or None if Pillow should judge it."""
    at, frame, restarts = 2, None, False
    try:
        while data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
            marker = data[at + 1]
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker in _BASELINE or marker == _PROGRESSIVE:
                frame = at
            elif marker == _RESTART_INTERVAL:
                restarts = True
            elif marker == _APP1 and _may_be_turned(data[at + 4 : end]):
                return None
            at = end
        if frame is None or data[at] != 0xFF:
            return None
        bits, channels = data[frame + 4], data[frame + 9]
    except IndexError:
        return None
    height, width = (int.from_bytes(data[i : i + 2]) for i in (frame + 5, frame + 7))
    if bits != 8 or channels not in (1, 3) or not height or not width:
        return None
    whole_only = restarts or data[frame + 1] == _PROGRESSIVE
    return Header(height, width, None if whole_only else frame + 5)


def decode_rows(data: bytes, header: Header, rows: int) -> np.ndarray | None:
    """Decode at least the top `rows` rows as RGBX, or return None if libjpeg has any complaint.

    A JPEG that is told it is shorter decodes to the same pixels, and libjpeg then only skims the
    rest for the end marker. It reports the first thing amiss, so when that is the skimmed bytes,
    the rows were sound and the file is not truncated.
    """
    rows += 2  # colour is interpolated between neighbouring rows
    if header.height_at and rows + 16 < header.height:
        at = header.height_at
        view = memoryview(data)
        shorter = b"".join((view[:at], rows.to_bytes(2), view[at + 2 :]))
        pixels = np.empty((rows, header.width, 4), np.uint8)
        try:
            return simplejpeg.decode_jpeg(shorter, "RGBX", buffer=pixels)
        except ValueError as complaint:
            if _ONLY_UNREAD_ROWS.search(str(complaint)):
                return pixels
    try:
        return simplejpeg.decode_jpeg(data, "RGBX")
    except ValueError:
        return None


def _may_be_turned(segment: bytes) -> bool:
    if not segment.startswith(b"Exif\0\0"):
        return b"tiff:Orientation" in segment  # Pillow heeds XMP too
    exif = Image.Exif()
    try:
        exif.load(segment)
        return exif.get(_ORIENTATION, 1) != 1
    except Exception:  # damaged EXIF data raises many kinds
        return True
