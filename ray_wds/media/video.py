"""`Video` and `VideoClassification`: the stages from video files to normalised batches of clips."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError
from ray_wds.base.permutation import derive
from ray_wds.base.values import as_count, as_number
from ray_wds.loader.fields import Fields, FieldsArgument
from ray_wds.media.clipper import Clipper
from ray_wds.shards.media import VIDEO, from_extra
from ray_wds.shards.shard import Sample, Shape
from ray_wds.vision import crops
from ray_wds.vision.native import Status, route
from ray_wds.vision.normalising import Memory, Normaliser
from ray_wds.vision.view import Channels, View, shape_of

if TYPE_CHECKING:
    from ray_wds.shards.videos import OpenVideo

_STRIDE = 4
_RULES = 1  # raise it when any decoded byte changes, so that no cache serves the old ones


class Video(Clipper):
    """A `Loader` transform that gives dicts: float32 N x 3 x T x H x W under "video", and `fields`.

        transform = Video(frames=16, stride=4, size=224, train=True, fields=["cls"])

    Training takes a random clip, with one random resized crop for all its frames. Evaluation takes
    the middle clip and the centre crop; after `repeat(n)`, n evenly spaced clips. A video that is
    shorter than the clip repeats its last frame. Called on a single sample, it returns its dict.

    Args:
        frames: T, the frames of a clip.
        stride: They are so many of the video's frames apart, at its usual rate; 4 by default.
        size: The output's side, or (height, width); 224 by default.
        train: Whether to clip and crop at random. Such clips cannot use the decoded cache.
        fields: As for `Images`: fields or paths in them, each with a function or None.
        fps: The clip's frames per second, instead of `stride`.
        clips: Evaluation takes so many evenly spaced clips. "video" is then a list of batches.
        scale, ratio, flip, interpolation, crop_share, mean, std: As for `Images("imagenet")`,
            except that nothing is mirrored unless `flip` is set.
        video_field: Where the video is, if a sample has several or its extension is unusual.
    """

    __module__ = "ray_wds.media"  # which is what pickles name

    _kind, _extensions = "video", (VIDEO,)

    def __init__(
        self,
        frames: int = 16,
        stride: int | None = None,
        size: int | Sequence[int] | None = None,
        train: bool = False,
        fields: FieldsArgument | None = None,
        *,
        fps: float | None = None,
        clips: int = 1,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        flip: bool = False,
        interpolation: str | None = None,
        crop_share: float | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        video_field: str | None = None,
    ) -> None:
        fields = Fields(fields).functions  # since an iterator serves only once
        self._set_options(locals())

    def _configure(self, options: dict[str, Any]) -> None:
        super()._configure(options)
        with from_extra("video"):
            from ray_wds.shards import videos

        stride, fps = options["stride"], options["fps"]
        if stride is not None and fps is not None:
            raise ConfigError("Give stride or fps, not both.")
        self._frames = as_count("frames", options["frames"])
        self._stride = as_count("stride", _STRIDE if stride is None else stride)
        self._fps = None if fps is None else as_number("fps", fps, positive=True)
        self._view = View("imagenet", self._train, options | {"augment": None})
        self._normalise = Normaliser("imagenet", options["mean"], options["std"])
        self._videos, self._bytes, self._floats = videos, Memory(), Memory()
        self.arrays_per_sample = self._clips

    def cache_key(self) -> str | None:
        times, crop = (self._frames, self._fps, self._stride), self._view.fixed_crop_key()
        makers = _RULES, route().kernel is not None, self._videos.VERSIONS, torch.__version__
        return None if self._train else f"video {times} {crop} {makers}"

    def _take(self, data: bytes, sample: Sample, seed: int) -> list[np.ndarray]:
        shape = shape_of(sample, [self._view])
        cache, (own, count) = self.decoded_cache, self._parts(sample)
        digest = xxh3_128_digest(data) if cache.is_on else b""
        names = [digest + f"{part} {count} {shape}".encode() for part in own]
        found = [clip for clip in map(cache.get, names) if clip is not None]
        if len(found) == len(names):
            return found
        with self._videos.open_video(data) as video:
            clips = self._decode(video, sample, seed, shape)
        for name, clip in zip(names, clips, strict=True):
            cache.put(name, clip)
        return clips

    def _decode(
        self, video: "OpenVideo", sample: Sample, seed: int, shape: Shape | None
    ) -> list[np.ndarray]:
        """Return T x 3 x H x W bytes for each clip. No frame is decoded twice."""
        step = 1 / (self._fps * video.period_s) if self._fps else self._stride  # in periods
        room = math.floor(video.periods - (self._frames - 1) * step + 0.5)
        places = np.add.outer(self._starts(room, sample, seed), np.arange(self._frames) * step)
        numbers, uses = np.unique(
            video.frames_at(places.ravel() * video.period_s), return_inverse=True
        )
        crop = self._view.crop(video.size, derive(seed), shape)
        frames = np.empty((len(numbers), 3, *crop.size), np.uint8)
        for frame, planes in zip(frames, video.planes(numbers), strict=True):
            stored, turned = crops.as_stored(crop, video.size, video.turn, frame)
            turned[...] = _cropped(planes, stored)
        frames = frames if len(frames) == len(uses) and self._clips == 1 else frames[uses]
        return np.split(frames, self._clips)

    def _join(self, clips: list[np.ndarray]) -> torch.Tensor:
        frames, channels, *size = clips[0].shape
        batch = self._bytes.empty((len(clips), channels, frames, *size), np.uint8)
        for row, clip in zip(batch.numpy(), clips, strict=True):
            row[...] = clip.swapaxes(0, 1)
        return batch

    def _finish(self, batch: torch.Tensor) -> torch.Tensor:
        return self._normalise(batch.flatten(2, 3), self._floats).view(batch.shape)


class VideoClassification(Video):
    """A `Loader` transform that gives (float32 N x 3 x T x H x W clips, int64 labels).

    It is `Video` with a label in place of `fields`, which it finds as `ImageClassification` does.
    """

    __module__ = "ray_wds.media"

    def __init__(
        self,
        frames: int = 16,
        stride: int | None = None,
        size: int | Sequence[int] | None = None,
        train: bool = False,
        *,
        fps: float | None = None,
        clips: int = 1,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        flip: bool = False,
        interpolation: str | None = None,
        crop_share: float | None = None,
        mean: Channels | None = None,
        std: Channels | None = None,
        video_field: str | None = None,
        label_field: str = "cls",
        num_classes: int | None = None,
        missing_label: int | None = None,
    ) -> None:
        self._set_options(locals())


def _cropped(planes: list[np.ndarray], crop: crops.Crop) -> np.ndarray:
    pixels, kernel = np.empty((3, *crop.size), np.uint8), route().kernel
    if kernel and kernel.crop_planes(planes, crop, pixels) == Status.OK:
        return pixels
    return crops.apply(crop, np.stack(planes, axis=2)).transpose(2, 0, 1)
