"""Loads and calls the compiled kernel, whose interface is `kernel/kernel.h`."""

import ctypes
import enum
import functools
import os
import struct
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ray_wds.base.values import meant_switch
from ray_wds.vision.crops import Crop

PATH = Path(__file__).with_name("libkernel.so")
_VERSION = 3
_PLANE_SLACK, _RGB_PLANES = 64, 1
_SHAPE, _CROP, _ADJUSTMENT = map(struct.Struct, ("3i", "12i", "if"))
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_BUFFER = [_POINTER, _SIZE]
_SIGNATURES = {
    "workspace_free": [_POINTER],
    "crop_jpeg": [_POINTER, *_BUFFER, _POINTER, *_BUFFER],
    "crop_pixels": [_POINTER, *_BUFFER, _POINTER, _POINTER, *_BUFFER],
    "decode_jpeg": [_POINTER, *_BUFFER, _POINTER, *_BUFFER, _POINTER],
    "shift_images": [*_BUFFER, ctypes.c_int32, ctypes.c_int32, *_BUFFER, *_BUFFER],
    "adjust_colours": [*_BUFFER, *_BUFFER],
    "normalise": [*_BUFFER, _SIZE, _POINTER, _POINTER, *_BUFFER],
}


class Status(enum.IntEnum):
    """How a call ended. For all but the first, a library takes over."""

    OK = 0
    UNSUPPORTED = 1
    DAMAGED = 2
    BAD_ARGUMENT = 3
    OUT_OF_MEMORY = 4


class Pixels(NamedTuple):
    """A decoded image as flat bytes, in one of the kernel's layouts."""

    height: int
    width: int
    layout: int
    data: np.ndarray


class _Workspace:
    """One thread's memory in the kernel."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.address = library.workspace_new()
        if not self.address:
            raise MemoryError
        weakref.finalize(self, library.workspace_free, self.address).atexit = False


class Kernel(threading.local):
    """Its calls release the GIL. Arrays that it is given must be contiguous."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._workspace = library, _Workspace(library)

    def crop_jpeg(self, data: bytes, crop: Crop, out: np.ndarray) -> int:
        jpeg = data, len(data)
        return self._library.crop_jpeg(self._workspace.address, *jpeg, _packed(crop), *_span(out))

    def crop_pixels(self, pixels: Pixels, crop: Crop, out: np.ndarray) -> int:
        image = *_span(pixels.data), _SHAPE.pack(*pixels[:3])
        address = self._workspace.address
        return self._library.crop_pixels(address, *image, _packed(crop), *_span(out))

    def crop_planes(self, planes: Sequence[np.ndarray], crop: Crop, out: np.ndarray) -> int:
        """Crop red, green and blue, which may lie anywhere. Only what it reads is copied."""
        rows, columns = crop.rows, crop.columns
        data = np.empty(3 * rows.length * columns.length + _PLANE_SLACK, np.uint8)
        parts = [p[rows.start :, columns.start :][: rows.length, : columns.length] for p in planes]
        np.stack(parts, out=data[:-_PLANE_SLACK].reshape(3, rows.length, columns.length))
        crop = crop._replace(rows=rows._replace(start=0), columns=columns._replace(start=0))
        return self.crop_pixels(Pixels(rows.length, columns.length, _RGB_PLANES, data), crop, out)

    def decode_jpeg(self, data: bytes, height: int, width: int) -> tuple[int, Pixels]:
        out = np.empty(3 * height * width + _PLANE_SLACK, np.uint8)
        shape, written = (ctypes.c_int32 * 3)(), _SIZE()
        status = self._library.decode_jpeg(
            self._workspace.address, data, len(data), shape, *_span(out), ctypes.byref(written)
        )
        return status, Pixels(shape[0], shape[1], shape[2], out[: written.value])

    def shift_images(self, images: np.ndarray, shifts: np.ndarray, out: np.ndarray) -> int:
        """`shifts` has a top, a left and a flip for each image."""
        each = shifts.astype(np.int32).tobytes(), len(shifts)
        return self._library.shift_images(*_span(images), *images.shape[2:], *each, *_span(out))

    def adjust_colours(self, image: np.ndarray, steps: Sequence[tuple[int, float]]) -> int:
        """`steps` are pairs of a kind and a factor."""
        packed = b"".join([_ADJUSTMENT.pack(*step) for step in steps])
        return self._library.adjust_colours(*_span(image), packed, len(steps))

    def normalise(self, images: np.ndarray, factors: tuple[bytes, bytes], out: np.ndarray) -> int:
        """`factors` are three scales and three shifts, as floats."""
        plane = images.shape[2] * images.shape[3]
        return self._library.normalise(*_span(images), plane, *factors, *_span(out))


class Route(NamedTuple):
    """The kernel, or else why the libraries do its work."""

    kernel: Kernel | None
    why_not: str = ""

    def __str__(self) -> str:
        return "the compiled kernel" if self.kernel else f"the libraries, since {self.why_not}"


@functools.cache
def route() -> Route:
    setting = os.environ.get("RAY_WDS_TURBOJPEG")
    if meant_switch(setting) is False:
        return Route(None, f"RAY_WDS_TURBOJPEG is {setting}")
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        why = f"does not load ({error})" if PATH.exists() else "is not built"
        return Route(None, f"the kernel {why}")
    version = library.kernel_version()
    if version != _VERSION:
        stale = "the kernel is from another version; install ray_wds again"
        return Route(None, stale if version else "this processor lacks AVX2 or BMI2")
    library.workspace_new.restype = _POINTER
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return Route(Kernel(library))


def _packed(crop: Crop) -> bytes:
    return _CROP.pack(*crop.rows, *crop.columns, crop.flip, crop.interpolation)


def _span(array: np.ndarray) -> tuple[int, int]:
    assert array.flags.c_contiguous
    return array.ctypes.data, array.size
