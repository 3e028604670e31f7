"""What a worker of `map_shards` does: it makes an output shard of each input shard it is given."""

import contextlib
import functools
import inspect
import itertools
import mmap
import socket
import struct
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_intdigest

from ray_wds.base.errors import ConfigError, SampleError, ShardError, tidy
from ray_wds.base.permutation import derive
from ray_wds.base.seeding import seed_globals
from ray_wds.loader.batching import NOT_BAD_DATA
from ray_wds.shards.readers import ShardReader, TarReader
from ray_wds.shards.shard import Sample, describe
from ray_wds.source.data_source import DataSource
from ray_wds.source.map_output import MapOutput, Tally
from ray_wds.source.shard_writer import ShardWriter, encoded_fields
from ray_wds.source.ways import Readers
from ray_wds.storage.locations import redact

Fields = dict[str, bytes] | None  # a sample's result; None leaves it out
Piece = tuple[int, dict[str, Any]]  # a sample's number in its tar, and such as its `__bucket__`

_FAULTS = (*NOT_BAD_DATA, torch.OutOfMemoryError, torch.AcceleratorError)
_FETCHED_AT_ONCE = 256  # samples
NOTE = struct.Struct("<qq240p")  # a `Place`


class Place(NamedTuple):
    """Where a worker is. It notes that in memory which can be read while it is stuck or dead."""

    shard: int = -1
    done: int = 0  # of the shard's samples
    key: bytes = b""  # of the sample or the batch that the function has, if it has any


@dataclass(frozen=True, kw_only=True)
class Job:
    """The checked arguments of `map_shards`."""

    source: DataSource
    function: Callable[..., Any]
    output: MapOutput
    names_fingerprint: str
    batch_size: int | None
    seed: int
    skips: bool
    max_skip_share: float
    timeout_s: float
    samples: int | None  # None leaves each shard's count to the worker that has to read it


class Mapper:
    """Is first called with None, to get ready, and then with shards' numbers.

    Args:
        note_file: The descriptor of a file in which to note its `Place`, for another process.
    """

    def __init__(self, job: Job, note_file: int = -1) -> None:
        self._job, self._note_file = job, note_file
        self._shard = self._done = 0
        self._skip_reasons: list[str] = []

    def __call__(self, shard: int | None) -> Tally | None:
        if shard is None:
            self._start()
            return None
        try:
            return self._map(shard)
        except OSError as error:  # The function's own and the readers' have other types by now.
            what = f"{self._job.output.names[shard]} for {self._job.output}"
            raise ShardError(f"Cannot write {what}: {error}.") from None

    def _start(self) -> None:
        job, shards = self._job, self._job.source.shard_list
        self.note = mmap.mmap(self._note_file, NOTE.size)
        job.output.check_is_shared(socket.gethostname())
        if shards.names_fingerprint != job.names_fingerprint:
            raise ShardError(
                f"A worker on {socket.gethostname()} finds other shards at {shards} than this "
                "program. Start again once all nodes see the same, and nothing writes there."
            )
        self._readers, self._is_counted = Readers(shards, in_blocks=False), job.samples is not None
        _seed(derive(job.seed))  # so that random weights are the same in each worker
        maker = job.function.func if isinstance(job.function, functools.partial) else job.function
        self._function = job.function() if inspect.isclass(maker) else job.function
        if not callable(self._function):
            raise ConfigError(f"The class {maker.__name__} needs a __call__ that maps a sample.")

    def _map(self, shard: int) -> Tally:
        output = self._job.output
        self._shard, self._done, self._skip_reasons = shard, 0, []
        self._note_place("")
        name = output.names[shard].encode(errors="surrogateescape")
        _seed(derive(self._job.seed, xxh3_64_intdigest(name)))
        url = redact(self._readers.shards.urls[shard])
        advice = f"Both are in {url}, and their results could not be told apart. Pack it again."
        with output.draft() as draft:
            with (
                ShardWriter(draft, advice) as writer,
                contextlib.closing(self._batches()) as batches,
            ):
                for batch in batches:
                    for sample, fields in zip(batch, self._results(batch), strict=True):
                        if fields is not None:
                            writer.write(sample["__key__"], fields)
                    self._done += len(batch)
                    self._note_place("")
            tally = Tally(self._done, self._skip_reasons)
            output.store(shard, draft, tally)
        return tally

    def _batches(self) -> Generator[list[Sample], None, None]:
        shards = self._readers.shards
        if self._is_counted and not shards.counts[self._shard]:
            return
        with self._readers.get(self._shard) as reader:
            for pieces, size in self._runs(reader):
                numbers, marks = zip(*pieces, strict=True)
                samples = map(dict.__or__, _loaded(reader, numbers), marks)
                while batch := list(itertools.islice(samples, size)):
                    yield batch

    def _runs(self, reader: ShardReader) -> Iterator[tuple[list[Piece], int]]:
        """Yield the samples that may share a batch, which are those of a bucket, and its size."""
        shards, shard, size = self._readers.shards, self._shard, self._job.batch_size
        count = shards.counts[shard] if self._is_counted else len(reader.offsets())
        buckets: dict[Any, list[Piece]] = {}
        for (piece,) in shards.pieces(shard, range(count)):
            buckets.setdefault(piece[1].get("__bucket__") if size else None, []).append(piece)
        rule = shards.locate(shard)[0].rule
        for bucket, pieces in buckets.items():
            if size and rule and rule.kind == "length" and bucket:
                yield pieces, min(size, max(1, int(rule.budget // bucket)))
            else:
                yield pieces, size or 1

    def _results(self, batch: list[Sample]) -> list[Fields]:
        """A batch that fails is tried sample by sample, to find those that are bad."""
        try:
            return self._call(batch)
        except _FAULTS as fault:
            fault.add_note(f"While mapping {_described(batch)}.")
            raise
        except Exception as error:
            failure = error
        if len(batch) == 1:
            self._skip_or_raise(failure, batch[0])
            return [None]
        skipped = len(self._skip_reasons)
        results = [self._results([sample])[0] for sample in batch]
        if len(self._skip_reasons) == skipped:
            raise ConfigError(
                f"The function raised {_cause(failure)} on {_described(batch)}, but on none of its "
                "samples alone. Mend the function, or lower batch_size."
            ) from failure
        return results

    def _call(self, batch: list[Sample]) -> list[Fields]:
        """The function gets copies, which it may change."""
        self._note_place(batch[0]["__key__"])
        if self._job.batch_size is None:
            return [_fields_of(self._function(batch[0].copy()), batch[0])]
        results = self._function([sample.copy() for sample in batch])
        if not isinstance(results, list | tuple) or len(results) != len(batch):
            is_list = isinstance(results, list | tuple)
            found = f"{len(results):,} results" if is_list else f"a {type(results).__name__}"
            raise ConfigError(
                f"The function returned {found} for {_described(batch)}. With batch_size it must "
                f"return a list as long as the one it got, here {len(batch):,}, with None for a "
                "sample to leave out."
            )
        return list(map(_fields_of, results, batch))

    def _skip_or_raise(self, error: Exception, sample: Sample) -> None:
        reason = tidy(f"{describe(sample)} made the function raise {_cause(error)}.")
        if not self._job.skips:
            raise SampleError(f'{reason} Mend or remove it, or pass on_error="skip".') from error
        self._skip_reasons.append(reason)

    def _note_place(self, key: str) -> None:
        NOTE.pack_into(self.note, 0, self._shard, self._done, key.encode(errors="replace"))


def _loaded(reader: ShardReader, numbers: Sequence[int]) -> Iterator[Sample]:
    """A whole tar gives its samples one by one, but ranges are held in memory."""
    at_once = len(numbers) if isinstance(reader, TarReader) else _FETCHED_AT_ONCE
    for start in range(0, len(numbers), at_once):
        yield from reader.load(numbers[start : start + at_once])


def _fields_of(result: Any, sample: Sample) -> Fields:
    """A wrong name or type is the function's fault, but a value that fits no format is bad data."""
    if result is None:
        return None
    key = sample["__key__"]
    if type(result) is not dict and not isinstance(result, Mapping):
        raise ConfigError(
            f"The function returned a {type(result).__name__} for {describe(sample)}. Return a "
            "dict like {'npy': ...}, or None to leave the sample out."
        )
    if result.get("__key__", key) != key:
        raise ConfigError(
            f"The function gave the key {result['__key__']!r} to {describe(sample)}. An output "
            "keeps its input's keys, so leave out __key__. For other keys, use pack."
        )
    try:
        return encoded_fields(key, result)
    except SampleError as error:
        if error.__cause__ is None or isinstance(error.__cause__, _FAULTS):
            raise ConfigError(f"The result for {sample['__url__']} is wrong. {error}") from None
        raise


def _seed(seed: int) -> None:
    torch.cuda.manual_seed_all(seed)  # which waits for CUDA's first use
    seed_globals(seed)


def _described(batch: list[Sample]) -> str:
    return ("the batch that begins with " if len(batch) > 1 else "") + describe(batch[0])


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).rstrip('.')}"
