"""What `Audio` and `Video` share: finding the file, placing its clips, and what goes with them."""

import random
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from ray_wds.base.errors import ConfigError, SampleError, listed
from ray_wds.base.permutation import derive
from ray_wds.base.tensors import Clips
from ray_wds.base.values import as_count, as_switch
from ray_wds.loader.decoding import bad_field, decode_field
from ray_wds.loader.fields import extras_of
from ray_wds.loader.stages import Configured, Items
from ray_wds.shards.media import fields_among
from ray_wds.shards.shard import Sample, describe


class Clipper(Configured, ABC):
    """Takes clips from one file of each sample, and gives them under the name of its `_kind`."""

    _kind: str  # "audio" or "video"
    _extensions: tuple[tuple[str, ...], ...]  # of the file's field, in order of preference

    def _configure(self, options: dict[str, Any]) -> None:
        self._train = as_switch("train", options["train"])
        self._clips = 1 if self._train else as_count("clips", options["clips"])
        self._field = options[f"{self._kind}_field"]
        self._extras = extras_of(options)
        for name in self._extras.functions.keys() & {self._kind, "lengths"}:
            raise ConfigError(f"{name!r} would be in the batch twice. Leave it out of fields.")

    @abstractmethod
    def _take(self, data: bytes, sample: Sample, seed: int) -> list[np.ndarray]:
        """Return a file's clips, or raise `ValueError`."""

    @abstractmethod
    def _join(self, clips: list[np.ndarray]) -> torch.Tensor:
        """Join one clip of each sample."""

    def _finish(self, batch: torch.Tensor) -> torch.Tensor:
        return batch

    def prepare_sample(self, sample: Sample, seed: int) -> tuple[list[np.ndarray], Any]:
        field = self._field_in(sample)
        extra: Any = self._extras.read(sample)
        data = decode_field(sample, field)
        try:
            clips = self._take(data, sample, derive(seed))  # or `random` would repeat its draws
        except ConfigError:
            raise
        except ValueError as error:
            raise bad_field(sample, field, error) from None
        return clips, self._extras.convert(extra)

    def collate_batch(self, items: Items) -> Any:
        clips, extras = zip(*items.values, strict=True)
        joined = [self._join(list(nth)) for nth in zip(*clips, strict=True)]
        return self._extras.batch({self._kind: joined}, list(extras))

    def finish_batch(self, batch: Any) -> Any:
        is_dict = isinstance(batch, dict)
        inputs = self._as_input(list(map(self._finish, batch[self._kind if is_dict else 0])))
        return batch | {self._kind: inputs} if is_dict else (inputs, batch[1])

    def finish_sample(self, value: Any, seed: int) -> Any:
        clips, extra = value
        inputs = self._as_input([self._finish(self._join([clip]))[0] for clip in clips])
        return self._extras.single({self._kind: inputs}, extra)

    def _as_input(self, clips: list[torch.Tensor]) -> Clips | torch.Tensor:
        return Clips(clips) if self._clips > 1 else clips[0]

    def _parts(self, sample: Sample) -> tuple[range, int]:
        """Return which of evaluation's clips a sample takes, and how many its file has."""
        first, parts = sample.get("__part__", 0) * self._clips, sample.get("__parts__", 1)
        return range(first, first + self._clips), parts * self._clips

    def _starts(self, room: int, sample: Sample, seed: int) -> list[int]:
        """Return where the clips begin, from 0 to `room`."""
        room, (own, count) = max(0, room), self._parts(sample)
        if self._train:
            return [random.Random(seed).randint(0, room)]
        return [room * part // (count - 1) for part in own] if count > 1 else [room // 2]

    def _field_in(self, sample: Sample) -> str:
        argument = f"{self._kind}_field"
        if self._field is not None:
            if self._field.lower() not in sample:
                raise SampleError(f"{describe(sample)} has no {self._field}, the {argument}.")
            return str(self._field.lower())
        for extensions in self._extensions:
            found = fields_among(sample, extensions)
            if len(found) > 1:
                raise ConfigError(
                    f"{describe(sample)} has {listed(found)}. Name one as {argument}."
                )
            if found:
                return found[0]
        raise SampleError(
            f"{describe(sample)} has no {self._kind} under {listed(self._extensions[0], 6)}. "
            f"If it is in another field, name that as {argument}."
        )
