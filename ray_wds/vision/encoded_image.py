"""An encoded image whose size is known before its pixels, so a crop can be chosen first."""

import re
import struct
from typing import Any

import kornia_rs
import numpy as np
import simplejpeg

from ray_wds.loader.decoding import as_white
from ray_wds.shards.pillow import check_pixels, open_array, open_rgb
from ray_wds.shards.shard import Turn
from ray_wds.vision import crops
from ray_wds.vision.native import Pixels, Status, route

INTERLEAVED = -1  # the layout of the libraries' RGB, which the kernel does not take
_RECORD = struct.Struct("<4i")  # a cached image's height, width, layout and orientation

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = struct.Struct(">4x4sIIBBBBB")
_PNG_CHUNK = struct.Struct(">I4s")
_GREY, _RGB, _PALETTE = 0, 2, 3  # a PNG's colour types
_CHANGES_PIXELS = {b"tRNS", b"eXIf", b"acTL", b"tEXt", b"zTXt", b"iTXt"}  # text may hold EXIF

_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_START_OF_SCAN, _APP1 = 0xDA, 0xE1
_FRAME = struct.Struct(">BHHB")
_EXIF = b"Exif\0\0"
_ORIENTATION, _SHORT = 0x0112, 3
_UPRIGHT, _TRANSPOSED = 1, (5, 6, 7, 8)  # orientations, which may then mirror the rows or columns
_UPSIDE_DOWN, _MIRRORED = (3, 4, 7, 8), (2, 3, 6, 7)
_XMP_TURNS = re.compile(rb'tiff:Orientation(="|>)[2-8]')  # which Pillow heeds too


class EncodedImage:
    """Takes the fast decoders where they apply, and Pillow for everything odd or damaged.

    A bad image raises ValueError. One that is no ordinary JPEG is decoded to find its size, so make
    these one at a time.

    Args:
        white: The value that is white, if the image has more than 8 bits.
        record: What `record` gave for the same data before.
    """

    __slots__ = ("_data", "_decoded", "_orientation", "_white", "size")

    def __init__(self, data: bytes, white: Any = None, record: np.ndarray | None = None) -> None:
        self._data, self._white = data, white
        self._decoded: Pixels | None = None
        self._orientation = 0  # unless it is an ordinary JPEG
        if record is not None:
            height, width, layout, self._orientation = _RECORD.unpack_from(record.data)
            self._decoded = Pixels(height, width, layout, record[_RECORD.size :])
            is_transposed = layout != INTERLEAVED and self._orientation in _TRANSPOSED
            self.size: crops.Size = (width, height) if is_transposed else (height, width)
        elif data.startswith(b"\xff\xd8") and (header := jpeg_header(data)):
            self.size, self._orientation = header
            check_pixels(self.size[1], self.size[0])
        else:
            self._decoded = _flat(self._by_library(padded=False))
            self.size = self._decoded[:2]

    def record(self) -> np.ndarray | None:
        """Return the bytes for the decoded cache, if `decode` succeeds."""
        pixels = self.decode()
        if pixels is None:
            return None
        header = _RECORD.pack(*pixels[:3], self._orientation)
        return np.concatenate([np.frombuffer(header, np.uint8), pixels.data])

    def decode(self) -> Pixels | None:
        """Decode the whole image, for `crop_into` to give the same bytes as without.

        For a damaged JPEG that cannot be, since the kernel still takes a crop above the damage.
        """
        kernel = route().kernel
        if self._decoded is None and kernel:
            status, pixels = kernel.decode_jpeg(self._data, *self.size)
            if status != Status.UNSUPPORTED:
                self._decoded = pixels if status == Status.OK else None
                return self._decoded
        self._decoded = self._decoded or _flat(self._by_library(padded=False))
        return self._decoded

    def crop(self, crop: crops.Crop) -> np.ndarray:
        """Return a crop as 3 x height x width bytes."""
        pixels = np.empty((3, *crop.size), np.uint8)
        self.crop_into(pixels, crop)
        return pixels

    def crop_into(self, out: np.ndarray, crop: crops.Crop) -> None:
        if crop.is_padded:
            out[...] = crops.padded(crop, self.crop)
            return
        if self._decoded is not None and self._decoded.layout == INTERLEAVED:
            pixels = self._decoded.data.reshape(*self.size, 3)
        elif self._by_kernel(out, crop):
            return
        else:
            pixels = self._by_library(padded=True)  # with which resizing is faster
        out[...] = crops.apply(crop, pixels).transpose(2, 0, 1)[:3]

    def rgb(self) -> np.ndarray:
        """Return all the pixels as height x width x 3."""
        import cv2

        if self._decoded is not None and self._decoded.layout == INTERLEAVED:
            return np.require(self._decoded.data.reshape(*self.size, 3), requirements="W")
        planes = np.empty((3, *self.size), np.uint8)
        if self._by_kernel(planes, crops.whole(self.size, self.size)):
            return cv2.merge(list(planes))
        return np.require(self._by_library(padded=False), requirements="W")

    def _by_kernel(self, out: np.ndarray, crop: crops.Crop) -> bool:
        """Tell whether the kernel has taken the crop, from the pixels as they are stored."""
        kernel, turn, stored = route().kernel, self._orientation, out
        if kernel is None:
            return False
        if turn != _UPRIGHT:
            how = Turn(turn in _TRANSPOSED, turn in _UPSIDE_DOWN, turn in _MIRRORED)
            crop, out = crops.as_stored(crop, self.size, how, out)
            stored = np.empty(out.shape, np.uint8)
        if not (
            (self._decoded and kernel.crop_pixels(self._decoded, crop, stored) == Status.OK)
            or kernel.crop_jpeg(self._data, crop, stored) == Status.OK
        ):
            return False
        if stored is not out:
            out[...] = stored
        return True

    def _by_library(self, padded: bool) -> np.ndarray:
        pixels = None
        if self._orientation == _UPRIGHT:
            pixels = decode_jpeg(self._data, padded)
        elif self._data.startswith(_PNG_SIGNATURE):
            pixels = _plain_png(self._data, (_GREY, _RGB))
            if pixels is not None and pixels.shape[2] == 1:
                pixels = pixels.repeat(3, axis=2)
        return np.asarray(open_rgb(self._data, self._white)) if pixels is None else pixels


def decode_rgb(data: bytes, white: float | None = None) -> np.ndarray:
    """Decode an image to height x width x 3 bytes, upright and over white, as the presets do.

    It is for a transform of your own, and twice as fast as Pillow on a JPEG. In `Stages`, pass it
    to `decoded_cache.get_or_decode`. A bad image raises ValueError.

    Args:
        white: The value that is white in images of more than 8 bits, such as 4095.
    """
    return EncodedImage(data, as_white(white)).rgb()


decode_rgb.__module__ = "ray_wds.vision"  # which is what pickles name


def stored_values(data: bytes) -> np.ndarray:
    """Return what `open_array` does, and sooner for the usual PNG of a mask."""
    is_png = data.startswith(_PNG_SIGNATURE)
    values = _plain_png(data, (_GREY, _PALETTE)) if is_png else None
    return open_array(data) if values is None else values[..., 0]


def _flat(pixels: np.ndarray) -> Pixels:
    return Pixels(pixels.shape[0], pixels.shape[1], INTERLEAVED, pixels.reshape(-1))


def _plain_png(data: bytes, colours: tuple[int, ...]) -> np.ndarray | None:
    """Return height x width x channels values, or None if the file is unusual or damaged.

    On small images, kornia-rs is several times faster than Pillow.
    """
    try:
        kind, width, height, depth, colour, _, _, interlaced = _PNG_HEADER.unpack_from(data, 8)
        if kind != b"IHDR" or depth != 8 or colour not in colours or interlaced:
            return None
        check_pixels(width, height)
        at = 33  # past the header
        while kind != b"IEND":
            size, kind = _PNG_CHUNK.unpack_from(data, at)
            if kind in _CHANGES_PIXELS:
                return None
            at += size + 12
        mode = "rgb" if colour == _RGB else "mono"  # which leaves a palette's indexes as they are
        return np.asarray(kornia_rs.io.decode_image_png_u8(data, (height, width), mode))
    except Exception:  # kornia-rs raises the bare class
        return None


def jpeg_header(data: bytes) -> tuple[crops.Size, int] | None:
    """Return a grey or colour JPEG's size as it is seen, and its orientation.

    None leaves it to Pillow, as when several segments speak of the orientation.
    """
    at, frame, turns = 2, None, []
    try:
        while data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
            marker = data[at + 1]
            end = at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker in _FRAMES:
                frame = at + 4
            elif marker == _APP1 and data.startswith(_EXIF, at + 4):
                turns.append(_orientation_in(data[at + 4 + len(_EXIF) : end]))
            elif marker == _APP1 and _XMP_TURNS.search(data, at + 4, end):
                turns += [None] if len(turns) != 1 or turns[0] == _UPRIGHT else []
            at = end
        if frame is None or data[at] != 0xFF or None in turns or len(set(turns)) > 1:
            return None
        bits, height, width, channels = _FRAME.unpack_from(data, frame)
    except (IndexError, KeyError, struct.error):
        return None
    turn = turns[0] if turns and turns[0] else _UPRIGHT
    size = (width, height) if turn in _TRANSPOSED else (height, width)
    return (size, turn) if bits == 8 and channels in (1, 3) and height and width else None


def decode_jpeg(data: bytes, padded: bool) -> np.ndarray | None:
    """Return RGB pixels, perhaps `padded` with a fourth byte, or None if libjpeg complains."""
    try:
        return simplejpeg.decode_jpeg(data, "RGBX" if padded else "RGB")
    except ValueError:
        return None


def _orientation_in(tiff: bytes) -> int | None:
    """Pillow's EXIF reader would take a quarter as long as decoding the image does."""
    order = {b"II*\0": "<", b"MM\0*": ">"}[tiff[:4]]
    (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
    (count,) = struct.unpack_from(f"{order}H", tiff, directory)
    (entries,) = struct.unpack_from(f"{12 * count}s", tiff, directory + 2)
    found = [e[1:] for e in struct.iter_unpack(f"{order}HHIH2x", entries) if e[0] == _ORIENTATION]
    (kind, length, value), *others = found or [(_SHORT, 1, _UPRIGHT)]
    is_plain = (kind, length, others) == (_SHORT, 1, []) and value <= 8
    return max(value, _UPRIGHT) if is_plain else None
