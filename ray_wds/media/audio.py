"""`Audio` and `AudioClassification`: the stages from sound files to padded batches."""

import contextlib
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_count, as_number
from ray_wds.loader.fields import Fields, FieldsArgument
from ray_wds.loader.stages import Items
from ray_wds.media.clipper import Clipper
from ray_wds.shards.media import AUDIO, VIDEO, from_extra
from ray_wds.shards.shard import Sample
from ray_wds.vision.normalising import Memory

_LARGE_BLOCK_BYTES = 31 << 20
_BLOCK_S = 30  # the cache keeps a sound in such pieces for random crops
_RULES = 1  # raise it when any decoded value changes, so that no cache serves the old ones


class Audio(Clipper):
    """A `Loader` transform that gives dicts: "audio", its "lengths", and `fields`.

        transform = Audio(16_000, seconds=2, train=True, fields=["txt"])

    "audio" is the mean of the channels as float32 N x T, padded with zeros to `seconds` or else to
    the longest. Called on a single sample, it returns that sample's dict.

    Args:
        sample_rate: To which every sound is resampled.
        seconds: The length of a crop, which is the middle unless `train` is set.
        train: Whether to crop at random.
        fields: As for `Images`: fields or paths in them, each with a function or None.
        clips: Evaluation takes so many evenly spaced crops. "audio" is then a list of batches.
        audio_field: Where the sound is, if a sample has several or its extension is unusual.
    """

    __module__ = "ray_wds.media"  # which is what pickles name

    _kind, _extensions = "audio", (AUDIO, VIDEO)

    def __init__(
        self,
        sample_rate: int = 16_000,
        seconds: float | None = None,
        train: bool = False,
        fields: FieldsArgument | None = None,
        *,
        clips: int = 1,
        audio_field: str | None = None,
    ) -> None:
        fields = Fields(fields).functions  # since an iterator serves only once
        self._set_options(locals())

    def _configure(self, options: dict[str, Any]) -> None:
        super()._configure(options)
        with from_extra("audio"):
            from ray_wds.shards import sounds

        self._rate, self._crop = as_count("sample_rate", options["sample_rate"]), 0
        if options["seconds"] is not None:
            seconds = as_number("seconds", options["seconds"], positive=True, most=sounds.LONGEST_S)
            self._crop = max(1, round(seconds * self._rate))
        elif as_count("clips", options["clips"]) > 1:
            raise ConfigError("clips are crops, so give their length as seconds.")
        # Once glibc has freed so large a block, it keeps the smaller ones that each batch frees.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)
        self._sounds, self._memory = sounds, Memory()
        self.arrays_per_sample = 16 if self._crop else 1

    def cache_key(self) -> str:
        return f"audio {self._rate} {_RULES} {self._sounds.VERSIONS}"

    def collate_batch(self, items: Items) -> Any:
        lengths = [len(clips[0]) for clips, _ in items.values]
        return _with_lengths(super().collate_batch(items), lengths)

    def finish_sample(self, value: Any, seed: int) -> Any:
        return _with_lengths(super().finish_sample(value, seed), len(value[0][0]))

    def _take(self, data: bytes, sample: Sample, seed: int) -> list[np.ndarray]:
        cache, rate, crop = self.decoded_cache, self._rate, self._crop
        digest, sound = xxh3_128_digest(data) if cache.is_on else b"", None

        def kept(method: str, *arguments: int) -> Any:
            """Return what a method of the sound gives. The file is opened only if need be."""
            nonlocal sound
            key = digest + repr((method, arguments)).encode()
            if (array := cache.get(key)) is None:
                sound = sound or self._sounds.open_sound(data, stack)
                cache.put(key, array := np.asarray(getattr(sound, method)(rate, *arguments)))
            return array

        with contextlib.ExitStack() as stack:
            if not crop:
                return [kept("read")]
            length = int(kept("length", not self._train))
            starts = self._starts(length - crop, sample, seed)
            if not (self._train and cache.is_on):
                return [kept("read_part", start, start + crop) for start in starts]
            # It goes through blocks also when the cache is full, so that no value depends on that.
            block, (start,) = _BLOCK_S * rate, starts
            firsts = range(start - start % block, min(start + crop, max(1, length)), block)
            blocks = {first: kept("read_part", first, first + block) for first in firsts}
        pieces = [each[max(0, start - at) : start + crop - at] for at, each in blocks.items()]
        return [np.concatenate(pieces)]

    def _join(self, clips: list[np.ndarray]) -> torch.Tensor:
        batch = self._memory.empty((len(clips), self._crop or max(map(len, clips))), np.float32)
        for row, clip in zip(batch.numpy(), clips, strict=True):
            row[: len(clip)], row[len(clip) :] = clip, 0
        return batch


class AudioClassification(Audio):
    """A `Loader` transform that gives (float32 N x T sounds, int64 labels).

    It is `Audio` with a label in place of `fields`, which it finds as `ImageClassification` does.
    """

    __module__ = "ray_wds.media"

    def __init__(
        self,
        sample_rate: int = 16_000,
        seconds: float | None = None,
        train: bool = False,
        *,
        clips: int = 1,
        audio_field: str | None = None,
        label_field: str = "cls",
        num_classes: int | None = None,
        missing_label: int | None = None,
    ) -> None:
        self._set_options(locals())


def _with_lengths(result: Any, lengths: list[int] | int) -> Any:
    return result | {"lengths": torch.tensor(lengths)} if isinstance(result, dict) else result
