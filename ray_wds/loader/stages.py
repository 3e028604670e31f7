"""`Stages`: the one form in which the loader runs a transform, and what each stage is given."""

import copy
import functools
import struct
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch.utils.data import default_collate
from xxhash import xxh3_128_digest

from ray_wds.base.errors import ConfigError, unknown
from ray_wds.shards.shard import Sample
from ray_wds.storage.records import HashedRecords

Transform = Callable[[Sample], Any]
Collate = Callable[[list[Any]], Any]
Result = TypeVar("Result")

_MOST_AXES = 6
_HEADER = struct.Struct(f"<4sI{_MOST_AXES}I")  # of a cached array: its dtype, ndim and shape


class ArrayCache:
    """Arrays of numbers in the decoded cache, each found by the bytes that it was decoded from.

    Without `records` it keeps nothing, so a transform need not ask whether the cache is on.
    """

    def __init__(self, records: HashedRecords | None = None) -> None:
        self._records, self.is_on = records, records is not None

    def get_or_decode(self, data: bytes, decode: Callable[[bytes], np.ndarray]) -> np.ndarray:
        """Return `decode(data)`, which is called only if the cache does not have the result."""
        found = self.get(data)
        if found is not None:
            return found.copy()
        array = decode(data)
        self.put(data, array)
        return array

    def get(self, data: bytes) -> np.ndarray | None:
        """Return the array that was put for these bytes, as a read-only view, or None."""
        record = None if self._records is None else self._records.get(xxh3_128_digest(data))
        if record is None:
            return None
        dtype, shape = _layout(record[: _HEADER.size].tobytes())
        return np.ndarray(shape, dtype, record, _HEADER.size)

    def get_all(self, data: list[bytes]) -> np.ndarray | None:
        """Return the arrays stacked, if all are alike and this process has had each from `get`.

        For small arrays that is several times quicker than one `get` each.
        """
        if self._records is None:
            return None
        records = self._records.get_all(list(map(xxh3_128_digest, data)))
        if records is None or (records[:, : _HEADER.size] != records[0, : _HEADER.size]).any():
            return None
        dtype, shape = _layout(records[0, : _HEADER.size].tobytes())
        values = np.ascontiguousarray(records[:, _HEADER.size :])
        return values.view(dtype).reshape(len(data), *shape)

    def is_taking(self) -> bool:
        """Tell whether `put` may keep anything now, and so whether extra decoding can pay."""
        return self._records is not None and self._records.is_taking()

    def put(self, data: bytes, array: np.ndarray) -> None:
        """Keep an array, if there is room."""
        if self._records is None or not self._records.is_taking():
            return
        is_array = isinstance(array, np.ndarray)
        if not (is_array and array.dtype.kind in "biufc" and array.ndim <= _MOST_AXES):
            what = f"{array.dtype} of shape {array.shape}" if is_array else type(array).__name__
            raise ConfigError(
                f"The decoded cache keeps NumPy arrays of numbers with up to {_MOST_AXES} axes, "
                f"and not {what}."
            )
        shape = array.shape + (0,) * (_MOST_AXES - array.ndim)
        header = np.frombuffer(_HEADER.pack(array.dtype.str.encode(), array.ndim, *shape), np.uint8)
        record = np.concatenate([header, array.ravel().view(np.uint8)])
        self._records.put(xxh3_128_digest(data), record)


@functools.lru_cache(maxsize=64)
def _layout(header: bytes) -> tuple[np.dtype, tuple[int, ...]]:
    dtype, axes, *shape = _HEADER.unpack(header)
    return np.dtype(dtype.rstrip(b"\0").decode()), tuple(shape[:axes])


def _raise(row: int, error: Exception) -> None:
    raise error


class Items:
    """The samples of one batch, as far as they have come. The three lists run in parallel.

    Attributes:
        values: What the previous stage gave for each sample.
        seeds: 64 bits for each, a function of the loader's seed, the epoch and the sample.
        rows: Each one's place in its step, by which the two callbacks know it.
    """

    def __init__(
        self,
        values: list[Any],
        seeds: list[int],
        rows: list[int] | None = None,
        at_row: Callable[[int], None] = lambda row: None,
        on_error: Callable[[int, Exception], None] = _raise,
    ) -> None:
        self.values, self.seeds = values, seeds
        self.rows = list(range(len(values))) if rows is None else rows
        self._at_row, self._on_error = at_row, on_error

    def __len__(self) -> int:
        return len(self.rows)

    def each(self, work: Callable[[int], Result]) -> list[Result]:
        """Return `work(index)` for each sample. An error, a crash or a hang names the sample.

        Under `on_error="skip"`, one that fails has no result, and then leaves the three lists.
        """
        results, failed = [], set()
        for index, row in enumerate(self.rows):
            self._at_row(row)
            try:
                results.append(work(index))
            except Exception as error:
                self._on_error(row, error)
                failed.add(index)
        if failed:
            good = self.take([index for index in range(len(self)) if index not in failed])
            self.values, self.seeds, self.rows = good.values, good.seeds, good.rows
        return results

    def take(self, indexes: list[int] | slice) -> "Items":
        """Return some of the samples."""
        values, seeds, rows = (
            column[indexes] if isinstance(indexes, slice) else [column[i] for i in indexes]
            for column in (self.values, self.seeds, self.rows)
        )
        return Items(values, seeds, rows, self._at_row, self._on_error)


class Stages:
    """A transform in three stages, for work that is cached, done by batch, or done on the device.

    Pass an instance as the `transform` of a `Loader` or a config, and override what you need:

    1. `prepare_sample(sample, seed)` runs in a loader worker, for each raw sample.
    2. `collate_batch(items)` runs there too, and joins `items.values` to a compact batch.
    3. `finish_batch(batch)` runs in the training process, once the batch is on its device.

    This one decodes each sound once, takes a new crop in each epoch, and ships 16-bit integers:

        class Crops(ray_wds.Stages):
            def cache_key(self):
                return "int16 sound, version 1"

            def prepare_sample(self, sample, seed):
                sound = self.decoded_cache.get_or_decode(sample["flac"], read_flac)
                start = random.randrange(len(sound) - 16_000)
                return sound[start : start + 16_000]

            def finish_batch(self, batch):
                return batch / 32_768

            def finish_sample(self, value, seed):
                return torch.from_numpy(value) / 32_768

        loader = Loader(source, 64, transform=Crops(), decoded_cache="50GB")

    A plain function as a transform is `prepare_sample` alone.

    Attributes:
        uses_global_rng: Whether the global generators of `random`, NumPy and torch are seeded for
            each sample and for each batch. That takes a few microseconds a sample. Set it to False
            if the first two stages draw nothing, or only from the seeds that they are given.
        decoded_cache: The loader's decoded cache, with `get_or_decode(data, decode)`, and the
            finer `get`, `put` and `is_taking`. While it is off, it keeps nothing.
        arrays_per_sample: About how many it keeps of each sample, for which its table is sized.
    """

    __module__ = "ray_wds"  # which is what pickles name

    uses_global_rng = True
    arrays_per_sample = 1
    decoded_cache = ArrayCache()

    def prepare_sample(self, sample: Sample, seed: int) -> Any:
        """Return a sample's value. An error makes it a bad sample, as in any transform."""
        return sample

    def collate_batch(self, items: Items) -> Any:
        """Join `items.values`, by default as torch does.

        Work on single samples may be left until here, such as to write straight into the batch.
        Do it through `items.each`, with randomness from `items.seeds` alone.
        """
        return default_collate(items.values)

    def finish_batch(self, batch: Any) -> Any:
        """Return what the loader yields. It must draw nothing at random."""
        return batch

    def finish_sample(self, value: Any, seed: int) -> Any:
        """Stand in for the last two stages where a sample is wanted by itself.

        That is so for a `collate_fn`, for a source of groups, and when the transform is called.
        """
        if type(self).finish_batch is not Stages.finish_batch:
            raise ConfigError(
                f"{type(self).__name__} finishes whole batches. To call it on one sample, or to "
                "use it with a collate_fn or with groups, give it a finish_sample too."
            )
        return value

    def cache_key(self) -> str | None:
        """Name all that decides a cached array besides its bytes, or None to use no cache.

        Transforms with the same key share their arrays, so change it when the decoding changes.
        """
        return None

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that it was made with, if a config may set them through `with_options`.

        Validation then gets a copy with `train=False`, and `transform_args` gives others.
        """
        return {}

    def with_options(self, **changes: Any) -> Self:
        """Return a copy with other values for some of its `options`."""
        return type(self)(**self.options | changes) if changes else self

    def __call__(self, sample: Sample) -> Any:
        """Transform one sample, with a seed from torch's global generator."""
        seed = int(torch.randint(1 << 62, ()))
        return self.finish_sample(self.prepare_sample(sample, seed), seed)


class Configured(Stages):
    """Stages that are built from their arguments alone, and are copied and pickled as those."""

    __own = frozenset[str]()  # the attributes that follow from them, unlike a subclass's

    def _configure(self, options: dict[str, Any]) -> None:
        """Check the options, and set what follows from them."""
        raise NotImplementedError

    def _set_options(self, arguments: dict[str, Any]) -> None:
        others = vars(self).keys() - self.__own
        self.__own = frozenset()  # set already, so that it is among the attributes found below
        self.__options = {name: value for name, value in arguments.items() if name != "self"}
        self._configure(self.__options)
        self.__own = frozenset(vars(self).keys() - others)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that it was made with."""
        return dict(self.__options)

    def with_options(self, **changes: Any) -> Self:
        """Return a copy with other values for some arguments, such as `train=False`."""
        for name in changes.keys() - self.__options.keys():
            raise unknown("option", name, self.__options)
        changed = copy.copy(self)  # with whatever a subclass has added
        changed.__setstate__({"options": self.__options | changes})
        return changed

    def __getstate__(self) -> dict[str, Any]:
        of_subclass = {name: value for name, value in vars(self).items() if name not in self.__own}
        return of_subclass | {"options": self.__options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_options(state["options"])
        vars(self).update({name: value for name, value in state.items() if name != "options"})


def options_of(transform: Transform | None) -> dict[str, Any]:
    return transform.options if isinstance(transform, Stages) else {}


def cache_key_of(transform: Transform | None) -> str | None:
    """Return None for a transform that cannot use the decoded cache."""
    return transform.cache_key() if isinstance(transform, Stages) else None
