"""An encoded image whose size is known before its pixels, so a crop can be chosen first."""

import numpy as np

from ray_wds.data.samples.images import check_pixels, open_rgb
from ray_wds.vision.codecs import jpeg, png, turbojpeg

Box = tuple[int, int, int, int]  # top, left, height, width


class EncodedImage:
    """Takes the fast decoders where they apply, and Pillow for everything odd or damaged."""

    __slots__ = ("_data", "_header", "_pixels", "height", "width")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._header = jpeg.read_header(data) if data.startswith(b"\xff\xd8") else None
        if self._header:
            self.height, self.width, _ = self._header
            check_pixels(self.width, self.height)
        else:
            plain = png.decode_plain(data) if data.startswith(png.SIGNATURE) else None
            self._pixels = np.asarray(open_rgb(data)) if plain is None else plain
            self.height, self.width, _ = self._pixels.shape

    def pixels(self, box: Box | None = None) -> np.ndarray:
        """Return the image, or a box of it, as height x width x channels bytes.

        After red, green and blue there may be a byte of padding, with which resizing is faster.
        """
        top, left, rows, columns = box or (0, 0, self.height, self.width)
        if not self._header:
            whole: np.ndarray | None = self._pixels
        elif box and (region := turbojpeg.decode_box(self._data, self._header, box)) is not None:
            return region
        else:
            whole = jpeg.decode_rows(self._data, self._header, top + rows)
        if whole is None:
            whole = np.asarray(open_rgb(self._data))
        return whole[top : top + rows, left : left + columns] if box else whole
