"""Runs the user's torchvision transforms, the common ones on quicker functions.

They draw the same numbers. Only a transform of exactly a known class is replaced. A policy's copy
gets two of torchvision's private attributes; were those renamed, it would only be slow again.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ray_wds.base.errors import ConfigError
from ray_wds.vision.native import Status, route

Step = Callable[[Any], Any]
Op = Callable[[np.ndarray, Any], None]

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)
_WARPS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}
_ADJUSTMENTS = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
_FLOOR = -0.499  # OpenCV rounds, where torchvision rounds down
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_SIGMAS = 3.5  # beyond which a Gaussian's tails weigh an eighth of a level


def augmenter(transforms: Sequence[Step]) -> Callable[[np.ndarray], None]:
    """Return a function that changes 3 x height x width bytes in place."""
    steps = [_quickened(transform) for transform in transforms]

    def augment(planes: np.ndarray) -> None:
        result = image = torch.from_numpy(planes)
        # A forked worker would wait for its parent's threads, also to end them if set to 1.
        threads = cv2.getNumThreads()
        cv2.setNumThreads(0)
        try:
            for step in steps:
                result = step(result)
        finally:
            cv2.setNumThreads(threads if threads > 1 else 0)
        if result is image:
            return
        kind = getattr(result, "dtype", type(result).__name__), getattr(result, "shape", ())
        if kind != (torch.uint8, planes.shape):
            raise ConfigError(
                f"augment must return what it gets, a uint8 tensor of {list(planes.shape)}, and "
                f"not {kind[0]} {list(kind[1])}. The preset crops first, and normalises last."
            )
        image.copy_(result)

    return augment


def moving_pixels(transforms: Sequence[Any]) -> Iterator[str]:
    """Name those of torchvision's transforms that may move pixels, also inside others."""
    for transform in transforms:
        is_list = isinstance(transform, torch.nn.Sequential)
        yield from moving_pixels(transform if is_list else getattr(transform, "transforms", []))
        for kind in (transform, *type(transform).__mro__):
            name = getattr(kind, "__name__", "")  # by which v2 has the older version's too
            home = getattr(getattr(v2, name, getattr(v2.functional, name, None)), "__module__", "")
            is_theirs = str(getattr(kind, "__module__", "")).startswith("torchvision.")
            if is_theirs and home.endswith(("._geometry", "._auto_augment")):
                yield name


# torchvision's image functions, on OpenCV and the kernel. Each changes 3 x height x width
# contiguous bytes in place.


def _adjust(image: np.ndarray, *steps: tuple[int, float]) -> None:
    """Apply kinds of colour jitter in turn. OpenCV takes four times as long, with a coarser hue."""
    kernel = route().kernel
    if not (kernel and kernel.adjust_colours(image, steps) == Status.OK):
        for kind, factor in steps:
            image[...] = _ADJUSTMENTS[kind](torch.from_numpy(image), factor).numpy()


def _grey(image: np.ndarray, _: Any) -> None:
    _adjust(image, (_SATURATION, 0))


def _sharpen(image: np.ndarray, factor: float) -> None:
    for plane in image:
        smooth = cv2.filter2D(plane, -1, _SMOOTH)
        plane[1:-1, 1:-1] = cv2.addWeighted(plane, factor, smooth, 1 - factor, _FLOOR)[1:-1, 1:-1]


def _solarize(image: np.ndarray, threshold: float) -> None:
    image ^= -(image >= math.ceil(threshold)).view(np.uint8)


def _autocontrast(image: np.ndarray, _: Any) -> None:
    for plane in image:
        low, high = int(plane.min()), int(plane.max())
        if 0 < high - low < 255:
            gain = 255 / (high - low)
            cv2.convertScaleAbs(plane, plane, gain, _FLOOR - gain * low)


def _equalize(image: np.ndarray, _: Any) -> None:
    """OpenCV's own spreads the levels differently."""
    for plane in image:
        counts = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        darker = counts.cumsum() - counts
        if step := darker[plane.max()] // 255:
            cv2.LUT(plane, np.minimum((darker + step // 2) // step, 255).astype(np.uint8), plane)


def _blur(image: np.ndarray, gaussian: Any) -> None:
    sides, sigma = gaussian.kernel_size, v1.GaussianBlur.get_params(*gaussian.sigma)
    longest = 2 * math.ceil(_SIGMAS * sigma - 0.5) + 1
    across, down = (cv2.getGaussianKernel(min(n, longest), sigma, cv2.CV_32F) for n in sides)
    for plane in image:
        cv2.sepFilter2D(plane, -1, across, down, plane)


def _translate(image: np.ndarray, pixels: int, fill: Any) -> None:
    """Move along the last axis, which may be the rows of a transposed view."""
    ahead = image if pixels > 0 else image[..., ::-1]
    if pixels > 0:
        image[..., pixels:] = image[..., :-pixels]
    elif pixels < 0:
        image[..., :pixels] = image[..., -pixels:]
    ahead[..., : abs(pixels)] = np.reshape(fill or 0, (-1, 1, 1))


def _warp(image: np.ndarray, back: Sequence[float], mode: str, fill: Any) -> None:
    """`back` is the six numbers of the affine map from the result's pixels to the image's."""
    planes = list(image)
    warped = cv2.warpAffine(
        cv2.merge(planes),
        np.array(back, float).reshape(2, 3),
        image.shape[:0:-1],
        flags=_WARPS[mode] | cv2.WARP_INVERSE_MAP,
        borderValue=(list(fill) * 3)[:3] if isinstance(fill, Sequence) else [fill or 0] * 3,
    )
    cv2.split(warped, planes)


def _turning(image: np.ndarray, degrees: float) -> list[float]:
    """Return the map for `_warp` that rotates about the centre, anticlockwise."""
    centre = (image.shape[2] - 1) / 2, (image.shape[1] - 1) / 2
    return cv2.getRotationMatrix2D(centre, -degrees, 1).ravel().tolist()


def _jitter(image: np.ndarray, jitter: Any) -> None:
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    order, *factors = v1.ColorJitter.get_params(*ranges)
    _adjust(image, *((k, factors[k]) for k in order.tolist() if factors[k] is not None))


def _erase(image: np.ndarray, erasing: Any) -> None:
    drawn = erasing.make_params([torch.from_numpy(image)])
    if drawn["v"] is not None:
        patch = image[:, drawn["i"] :, drawn["j"] :][:, : drawn["h"], : drawn["w"]]
        patch[...] = drawn["v"].to(torch.uint8).numpy()


_OF_BOTH_VERSIONS: dict[str, Op] = {
    "ColorJitter": _jitter,
    "GaussianBlur": _blur,
    "Grayscale": _grey,
    "RandomGrayscale": _grey,
    "RandomSolarize": lambda image, it: _solarize(image, it.threshold),
    "RandomAdjustSharpness": lambda image, it: _sharpen(image, it.sharpness_factor),
    "RandomAutocontrast": _autocontrast,
    "RandomEqualize": _equalize,
}
_OPS = {getattr(v, name): op for v in (v1, v2) for name, op in _OF_BOTH_VERSIONS.items()}
_OPS[v2.RandomErasing] = _erase
_CONTAINERS = {
    getattr(version, name)
    for version in (v1, v2)
    for name in ("Compose", "RandomChoice", "RandomOrder")
}
_POLICIES = v2.AugMix, v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide
# What a policy chooses from, by its magnitude. Posterizing and inverting are quick already.
_POLICY_OPS: dict[str, Op] = {
    "Brightness": lambda image, m: _adjust(image, (_BRIGHTNESS, 1 + m)),
    "Contrast": lambda image, m: _adjust(image, (_CONTRAST, 1 + m)),
    "Color": lambda image, m: _adjust(image, (_SATURATION, 1 + m)),
    "Sharpness": lambda image, m: _sharpen(image, 1 + m),
    "Solarize": lambda image, m: _solarize(image, 255 * m),
    "AutoContrast": _autocontrast,
    "Equalize": _equalize,
}
_POLICY_AXES = {"TranslateY": 1, "TranslateX": 2}
_POLICY_WARPS: dict[str, Callable[[np.ndarray, float], Sequence[float]]] = {
    "ShearX": lambda _, m: (1, m, m / 2, 0, 1, 0),
    "ShearY": lambda _, m: (1, 0, 0, m, 1, m / 2),
    "Rotate": _turning,
}


def _quickened(transform: Any) -> Step:
    kind = type(transform)
    if kind in (v1.RandomApply, v2.RandomApply):  # whose own call costs as much as a small jitter
        return functools.partial(_sometimes, transform, list(map(_quickened, transform.transforms)))
    if kind in _CONTAINERS:
        return _with(transform, transforms=list(map(_quickened, transform.transforms)))
    if kind in _POLICIES:
        step = functools.partial(_policy_step, transform)
        table = getattr(transform, "_AUGMENTATION_SPACE", {})
        space = {name: (_remembering(each), is_signed) for name, (each, is_signed) in table.items()}
        return _with(transform, _apply_image_or_video_transform=step, _AUGMENTATION_SPACE=space)
    has_colours = getattr(transform, "num_output_channels", 3) == 3
    if kind in _OPS and has_colours and 0 <= getattr(transform, "threshold", 0) <= 255:
        return functools.partial(_quick_step, transform)
    return functools.partial(_other_step, transform)


@functools.lru_cache
def _remembering(magnitudes: Any) -> Any:
    """Wrap a function of a policy's table, which would compute the same tensor for each image."""

    @functools.lru_cache
    def listed(*sizes: int) -> list[float] | None:
        tensor = magnitudes(*sizes)
        return None if tensor is None else tensor.tolist()

    return listed


def _with(transform: Any, **attributes: Any) -> Step:
    changed = copy.copy(transform)
    vars(changed).update(attributes)  # past nn.Module's bookkeeping, which the copy shares
    return changed


def _sometimes(container: Any, steps: list[Step], value: Any) -> Any:
    for step in steps if torch.rand(1).item() < container.p else ():
        value = step(value)
    return value


def _other_step(transform: Step, value: Any) -> Any:
    """A quick step works in place, so it must not get a tensor that the user's code may keep."""
    result = transform(value)
    return result.clone() if result is not value and _is_image(result) else result


def _quick_step(transform: Any, value: Any) -> Any:
    if not _is_image(value):  # such as the floats of an earlier step
        return transform(value)
    if "p" not in vars(transform) or torch.rand(1).item() < transform.p:
        value = value.contiguous()
        _OPS[type(transform)](value.numpy(), transform)
    return value


def _policy_step(policy: Any, value: Any, name: str, magnitude: float, **options: Any) -> Any:
    """Apply what a policy has drawn. AugMix passes a batch of one, which it needs again."""
    mode = getattr(policy.interpolation, "value", policy.interpolation)
    moves = name in _POLICY_WARPS or name in _POLICY_AXES
    can_move = moves and mode in _WARPS and not isinstance(policy.fill, dict)
    if not ((can_move or name in _POLICY_OPS) and _is_image(value, (1, 3))):
        return policy._apply_image_or_video_transform(value, name, magnitude, **options)  # noqa: SLF001
    value = (value.clone() if value.ndim == 4 else value).contiguous()
    image = value.numpy().reshape(value.shape[-3:])
    if name in _POLICY_AXES:
        _translate(image.swapaxes(_POLICY_AXES[name], 2), int(magnitude), policy.fill)
    elif moves:
        _warp(image, _POLICY_WARPS[name](image, magnitude), mode, policy.fill)
    else:
        _POLICY_OPS[name](image, magnitude)
    return value


def _is_image(value: Any, other_axes: tuple[int, ...] = (3,)) -> bool:
    is_bytes = type(value) is torch.Tensor and value.dtype == torch.uint8
    return is_bytes and value.shape[:-2] in ((3,), other_axes)
