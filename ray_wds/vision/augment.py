"""Runs the user's torchvision transforms, the common ones on quicker functions.

They draw the same numbers. Only a transform of exactly a known class is replaced. A policy's copy
gets two of torchvision's private attributes; were those renamed, it would only be slow again.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from ray_wds.base.errors import ConfigError
from ray_wds.vision import pixel_ops as ops

Step = Callable[[Any], Any]
Op = Callable[[np.ndarray, Any], None]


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


def _jitter(image: np.ndarray, jitter: Any) -> None:
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    order, *factors = v1.ColorJitter.get_params(*ranges)
    ops.adjust(image, *((k, factors[k]) for k in order.tolist() if factors[k] is not None))


def _blur(image: np.ndarray, blur: Any) -> None:
    ops.blur(image, blur.kernel_size, v1.GaussianBlur.get_params(*blur.sigma))


def _erase(image: np.ndarray, erasing: Any) -> None:
    drawn = erasing.make_params([torch.from_numpy(image)])
    if drawn["v"] is not None:
        patch = image[:, drawn["i"] :, drawn["j"] :][:, : drawn["h"], : drawn["w"]]
        patch[...] = drawn["v"].to(torch.uint8).numpy()


_OF_BOTH_VERSIONS: dict[str, Op] = {
    "ColorJitter": _jitter,
    "GaussianBlur": _blur,
    "Grayscale": lambda image, _: ops.grey(image),
    "RandomGrayscale": lambda image, _: ops.grey(image),
    "RandomSolarize": lambda image, it: ops.solarize(image, it.threshold),
    "RandomAdjustSharpness": lambda image, it: ops.sharpen(image, it.sharpness_factor),
    "RandomAutocontrast": lambda image, _: ops.autocontrast(image),
    "RandomEqualize": lambda image, _: ops.equalize(image),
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
    "Brightness": lambda image, m: ops.adjust(image, (ops.BRIGHTNESS, 1 + m)),
    "Contrast": lambda image, m: ops.adjust(image, (ops.CONTRAST, 1 + m)),
    "Color": lambda image, m: ops.adjust(image, (ops.SATURATION, 1 + m)),
    "Sharpness": lambda image, m: ops.sharpen(image, 1 + m),
    "Solarize": lambda image, m: ops.solarize(image, 255 * m),
    "AutoContrast": lambda image, _: ops.autocontrast(image),
    "Equalize": lambda image, _: ops.equalize(image),
}
_POLICY_AXES = {"TranslateY": 1, "TranslateX": 2}
_POLICY_WARPS: dict[str, Callable[[np.ndarray, float], Sequence[float]]] = {
    "ShearX": lambda _, m: (1, m, m / 2, 0, 1, 0),
    "ShearY": lambda _, m: (1, 0, 0, m, 1, m / 2),
    "Rotate": ops.turning,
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
    is_known = (
        mode in ops.WARPS and not isinstance(policy.fill, dict) if moves else name in _POLICY_OPS
    )
    if not (is_known and _is_image(value, (1, 3))):
        return policy._apply_image_or_video_transform(value, name, magnitude, **options)  # noqa: SLF001
    value = (value.clone() if value.ndim == 4 else value).contiguous()
    image = value.numpy().reshape(value.shape[-3:])
    if name in _POLICY_AXES:
        ops.translate(image.swapaxes(_POLICY_AXES[name], 2), int(magnitude), policy.fill)
    elif moves:
        ops.warp(image, _POLICY_WARPS[name](image, magnitude), mode, policy.fill)
    else:
        _POLICY_OPS[name](image, magnitude)
    return value


def _is_image(value: Any, other_axes: tuple[int, ...] = (3,)) -> bool:
    is_bytes = type(value) is torch.Tensor and value.dtype == torch.uint8
    return is_bytes and value.shape[:-2] in ((3,), other_axes)
