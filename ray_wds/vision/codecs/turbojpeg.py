"""Decodes only a box of a JPEG, where libturbojpeg 3 is installed. The pixels are the same."""

import contextlib
import ctypes
import functools
import os
import sys
import warnings

import numpy as np

from ray_wds.vision.codecs.jpeg import Header

_DECOMPRESS, _STOP_ON_WARNING, _RGBX = 1, 0, 2  # from turbojpeg.h
_BLOCK = 32  # a region must start on a block, and this is the widest
_MARGIN = 2  # colour is interpolated from neighbouring pixels


class _Region(ctypes.Structure):
    """The library's `tjregion`."""

    _fields_ = tuple((name, ctypes.c_int) for name in "xywh")


@functools.cache
def library() -> ctypes.CDLL | None:
    """Load the library that RAY_WDS_TURBOJPEG names ("off" for none), or else the system's."""
    named = os.environ.get("RAY_WDS_TURBOJPEG")
    if named == "off":
        return None
    file = "libturbojpeg.0.dylib" if sys.platform == "darwin" else "libturbojpeg.so.0"
    for path in [named] if named else [f"{sys.base_prefix}/lib/{file}", file]:
        with contextlib.suppress(OSError, AttributeError):
            return _with_signatures(ctypes.CDLL(path))
    if named:
        warnings.warn(
            f"RAY_WDS_TURBOJPEG={named} is not libturbojpeg 3, and is not used.", stacklevel=1
        )
    return None


def _with_signatures(turbo: ctypes.CDLL) -> ctypes.CDLL:
    """Declare the functions that we call. An older library lacks them, and raises."""
    pointer, data, size, number = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
    turbo.tj3Init.restype = pointer
    turbo.tj3Destroy.argtypes = [pointer]
    turbo.tj3Set.argtypes = [pointer, number, number]
    turbo.tj3DecompressHeader.argtypes = [pointer, data, size]
    turbo.tj3SetCroppingRegion.argtypes = [pointer, _Region]
    turbo.tj3Decompress8.argtypes = [pointer, data, size, pointer, number, number]
    return turbo


def decode_box(data: bytes, header: Header, box: tuple[int, int, int, int]) -> np.ndarray | None:
    """Return the box's RGBX pixels, or None without the library or if it has any complaint."""
    turbo = library()
    # What lies below the box is never read, so only the end marker shows that the file is whole.
    if turbo is None or not header.height_at or not data.endswith(b"\xff\xd9"):
        return None
    top, left, rows, columns = box
    x = max(0, left - _MARGIN) // _BLOCK * _BLOCK
    width = min(header.width, max(left + columns + _MARGIN, x + _BLOCK)) - x
    pixels = np.empty((rows, width, 4), np.uint8)
    handle = turbo.tj3Init(_DECOMPRESS)
    if not handle:
        return None
    try:
        failed = (
            turbo.tj3Set(handle, _STOP_ON_WARNING, 1)
            or turbo.tj3DecompressHeader(handle, data, len(data))
            or turbo.tj3SetCroppingRegion(handle, _Region(x, top, width, rows))
            or turbo.tj3Decompress8(handle, data, len(data), pixels.ctypes.data, 0, _RGBX)
        )
    finally:
        turbo.tj3Destroy(handle)
    return None if failed else pixels[:, left - x : left - x + columns]
