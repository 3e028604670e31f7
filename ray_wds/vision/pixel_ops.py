"""torchvision's image functions, on OpenCV and the kernel.

Each changes 3 x height x width contiguous bytes in place.
"""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from ray_wds.vision.native import Status, route

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
WARPS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}
_ADJUSTMENTS = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
_FLOOR = -0.499  # OpenCV rounds, where torchvision rounds down
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_SIGMAS = 3.5  # beyond which a Gaussian's tails weigh an eighth of a level


def adjust(image: np.ndarray, *steps: tuple[int, float]) -> None:
    """Apply kinds of colour jitter in turn. OpenCV takes four times as long, with a coarser hue."""
    kernel = route().kernel
    if not (kernel and kernel.adjust_colours(image, steps) == Status.OK):
        for kind, factor in steps:
            image[...] = _ADJUSTMENTS[kind](torch.from_numpy(image), factor).numpy()


def grey(image: np.ndarray) -> None:
    adjust(image, (SATURATION, 0))


def sharpen(image: np.ndarray, factor: float) -> None:
    for plane in image:
        smooth = cv2.filter2D(plane, -1, _SMOOTH)
        plane[1:-1, 1:-1] = cv2.addWeighted(plane, factor, smooth, 1 - factor, _FLOOR)[1:-1, 1:-1]


def solarize(image: np.ndarray, threshold: float) -> None:
    image ^= -(image >= math.ceil(threshold)).view(np.uint8)


def autocontrast(image: np.ndarray) -> None:
    for plane in image:
        low, high = int(plane.min()), int(plane.max())
        if 0 < high - low < 255:
            gain = 255 / (high - low)
            cv2.convertScaleAbs(plane, plane, gain, _FLOOR - gain * low)


def equalize(image: np.ndarray) -> None:
    """OpenCV's own spreads the levels differently."""
    for plane in image:
        counts = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        darker = counts.cumsum() - counts
        if step := darker[plane.max()] // 255:
            cv2.LUT(plane, np.minimum((darker + step // 2) // step, 255).astype(np.uint8), plane)


def blur(image: np.ndarray, sides: Sequence[int], sigma: float) -> None:
    longest = 2 * math.ceil(_SIGMAS * sigma - 0.5) + 1
    across, down = (cv2.getGaussianKernel(min(n, longest), sigma, cv2.CV_32F) for n in sides)
    for plane in image:
        cv2.sepFilter2D(plane, -1, across, down, plane)


def translate(image: np.ndarray, pixels: int, fill: Any) -> None:
    """Move along the last axis, which may be the rows of a transposed view."""
    ahead = image if pixels > 0 else image[..., ::-1]
    if pixels > 0:
        image[..., pixels:] = image[..., :-pixels]
    elif pixels < 0:
        image[..., :pixels] = image[..., -pixels:]
    ahead[..., : abs(pixels)] = np.reshape(fill or 0, (-1, 1, 1))


def warp(image: np.ndarray, back: Sequence[float], mode: str, fill: Any) -> None:
    """`back` is the six numbers of the affine map from the result's pixels to the image's."""
    planes = list(image)
    warped = cv2.warpAffine(
        cv2.merge(planes),
        np.array(back, float).reshape(2, 3),
        image.shape[:0:-1],
        flags=WARPS[mode] | cv2.WARP_INVERSE_MAP,
        borderValue=(list(fill) * 3)[:3] if isinstance(fill, Sequence) else [fill or 0] * 3,
    )
    cv2.split(warped, planes)


def turning(image: np.ndarray, degrees: float) -> list[float]:
    """Return the map for `warp` that rotates about the centre, anticlockwise."""
    centre = (image.shape[2] - 1) / 2, (image.shape[1] - 1) / 2
    return cv2.getRotationMatrix2D(centre, -degrees, 1).ravel().tolist()
