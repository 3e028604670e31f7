"""An encoded image whose size is known before its pixels, so a crop can be chosen first."""

import numpy as np

from ray_wds.data.samples.images import check_pixels, open_rgb
from ray_wds.vision.codecs import jpeg, png, turbojpeg

Box = tuple[int, int, int, int]  # top, left, height, width


class EncodedImage:
    """Takes the fast decoders where they apply, and Pillow for everything odd or damaged.

    Making one reads at most a header. A bad image raises ValueError when it is measured or decoded.
    """

    __slots__ = ("_data", "_decoded_for_size", "_header")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._header = jpeg.read_header(data) if data.startswith(b"\xff\xd8") else None
        self._decoded_for_size: np.ndarray | None = None

    def size(self) -> tuple[int, int]:
        """Return the upright height and width. Only an ordinary JPEG's header tells them."""
        if self._header:
            check_pixels(self._header.width, self._header.height)
            return self._header.height, self._header.width
        self._decoded_for_size = self._decode_other()
        return self._decoded_for_size.shape[0], self._decoded_for_size.shape[1]

    def pixels(self, box: Box | None = None) -> np.ndarray:
        """Return the image, or a box of it, as height x width x channels bytes.

        After red, green and blue there may be a byte of padding, with which resizing is faster.
        """
        if box is None:
            return self._decode_rows(self.size()[0]) if self._header else self._decode_other()
        top, left, rows, columns = box
        if self._header is None:
            return self._decode_other()[top : top + rows, left : left + columns]
        region = turbojpeg.decode_box(self._data, self._header, box)
        if region is not None:
            return region
        return self._decode_rows(top + rows)[top : top + rows, left : left + columns]

    def _decode_rows(self, rows: int) -> np.ndarray:
        assert self._header is not None
        pixels = jpeg.decode_rows(self._data, self._header, rows)
        return np.asarray(open_rgb(self._data)) if pixels is None else pixels

    def _decode_other(self) -> np.ndarray:
        """Decode anything but an ordinary JPEG.

        What `size` decoded is handed over and not kept, so that a batch of large images never lies
        decoded all at once.
        """
        pixels, self._decoded_for_size = self._decoded_for_size, None
        if pixels is None and self._data.startswith(png.SIGNATURE):
            pixels = png.decode_plain(self._data)
        return np.asarray(open_rgb(self._data)) if pixels is None else pixels
