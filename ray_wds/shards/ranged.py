"""The reader that fetches a shard's samples by byte range, and keeps them in the node's cache."""

import bisect
import contextlib
import functools
import io
import itertools
import logging
import tarfile
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np

from ray_wds.base.errors import ShardError, printable, tidy
from ray_wds.base.locks import cached_property
from ray_wds.shards.offsets import Offsets, key_and_field
from ray_wds.shards.offsets_file import (
    ROW,
    Bounds,
    Mismatch,
    Names,
    Place,
    RowReader,
    bounds_in,
    checksum_of,
    read_exactly,
)
from ray_wds.shards.readers import (
    CachedReader,
    Fields,
    Map,
    NotFetched,
    Samples,
    Shard,
    ShardReader,
    TarReader,
    tar_reader,
)
from ray_wds.shards.shard import Sample
from ray_wds.shards.tar import Listing, has_size, list_tar
from ray_wds.shards.tar_plain import TAR_BLOCK, ReadAt
from ray_wds.shards.versions import Version, version_at
from ray_wds.storage.cache import Cache
from ray_wds.storage.locations import redact, scheme
from ray_wds.storage.records import NumberedRecords, RecordCache
from ray_wds.storage.store import NoRanges, Stat

log = logging.getLogger(__name__)

_MOST_UNWANTED = 1 / 16  # of the samples in a request, to bridge the gaps that a view leaves
_SPARE_ROWS = 1 / 32  # of a range's bytes may be spent on the rows of other samples
_NEXT_HEADER_BYTES = 3 * TAR_BLOCK  # enough for one after a PAX header or a long name
_MEMBERS_AT_ONCE = 8  # requests
_REQUEST_BYTES = 8 << 10  # what a request is taken to cost, beyond the member that it brings
_ANY_TEXT = "surrogateescape"


class RangeState:
    """What the ranged readers of one data set share."""

    def __init__(self, cache: Cache) -> None:
        self.rows, self.records = RowReader(), RecordCache(cache)
        self.has_warned = False


class RangedReader(ShardReader):
    """Falls back on the whole tar if the cache has that, or if ranges of it cannot be had.

    Args:
        find_place: Says where the shard's offsets are, if it has any. It may use the network.
    """

    def __init__(
        self, shard: Shard, find_place: Callable[[], Place | None], state: RangeState
    ) -> None:
        super().__init__(shard)
        self._find_place, self._state = find_place, state

    @cached_property
    def whole(self) -> TarReader:
        return tar_reader(self.shard)

    def offsets(self) -> Offsets | Names:
        return self._names if self._names is not None else self.whole.offsets()

    def fetch(self, samples: Sequence[int], each: Map = map) -> Samples:
        if not (scheme(self.url) and CachedReader(self.shard).has_copy()):
            with contextlib.suppress(NoRanges):
                return self._fetch_ranges(samples, each)
            if scheme(self.url) and not self._state.has_warned:
                self._state.has_warned = True
                why = "the server ignored a range of it" if self._place else "it has no offsets"
                log.warning("%s", tidy(f"{self.name} is fetched whole, since {why}."))
        with tar_reader(self.shard) as whole:
            return dict(zip(samples, whole.load(samples), strict=True))

    def read(
        self, fetched: Samples | None, samples: Sequence[int], fields: Fields = None
    ) -> list[Sample]:
        if fetched is None:
            raise NotFetched
        return self._from_samples(fetched, samples, fields)

    def load(self, samples: Sequence[int], fields: Fields = None) -> Iterator[Sample]:
        """A few `fields` come member by member, and many from the whole tar."""
        if fields is None:
            yield from self.read(self.fetch(samples), samples)
        elif self._is_cheaper_by_member(samples, fields):
            with ThreadPoolExecutor(_MEMBERS_AT_ONCE, "ray_wds-members") as pool:
                yield from pool.map(functools.partial(self._fetch_members, fields), samples)
        else:
            yield from self.whole.load(samples, fields)

    @property
    def version(self) -> Version | None:
        file = version_at(self.url)  # a store checks the version with each request
        return None if file is None else Version(file, None)

    @property
    def offsets_version(self) -> str:
        """Whatever is kept must be kept under this, since stale offsets can pass some checks."""
        place = self._place
        return f"{place.start} {self.storage.stat(place.url).version}" if place else ""

    def close(self) -> None:
        if "whole" in vars(self):
            self.whole.close()

    @cached_property
    def _place(self) -> Place | None:
        return self._find_place()

    @cached_property
    def _names(self) -> Names | None:
        """The keys and members, which Energon's offsets do not have."""
        place = self._place
        if place is None or place.kind != "ours" or not place.samples:
            return None
        with self._checked() as (place, _), self._kept("names", 1) as kept:
            data = kept.get([0]).get(0)
            if data is None:
                data = self._fetch_names(place)
                kept.put({0: data})
            try:
                names = Names(data)
            except (TypeError, ValueError):
                raise Mismatch("the names in them are damaged") from None
            if len(names) != place.samples:
                raise Mismatch(f"they name {len(names):,} samples instead of {place.samples:,}")
        return names

    def _is_cheaper_by_member(self, samples: Sequence[int], fields: Container[str]) -> bool:
        if self._names is None or "whole" in vars(self):
            return False
        cost = 0
        for number in samples:
            _, names, extents = self._names.look_up(number)
            sizes = zip(names, extents[1::2], strict=True)
            cost += sum(_REQUEST_BYTES + size for name, size in sizes if name in fields)
        return 2 * cost < (self.storage.stat(self.url).size or 0)

    def _fetch_members(self, fields: Container[str], number: int) -> Sample:
        key, names, extents = self.offsets().look_up(number)
        sample = self._about() | {"__key__": key}
        with self._checked() as (_, stat):
            for name, offset, size in zip(names, extents[::2], extents[1::2], strict=True):
                if name in fields:
                    data = self._fetch_bytes(stat, offset - TAR_BLOCK, offset + size)
                    if not has_size(data[:TAR_BLOCK], size):
                        raise Mismatch(f"no member of {size:,} bytes begins at byte {offset:,}")
                    sample[name] = data[TAR_BLOCK:]
        return sample

    def _fetch_ranges(self, numbers: Sequence[int], each: Map) -> Samples:
        with self._checked() as (place, stat):
            with self._kept("samples", place.samples) as kept:
                found = _unpacked(kept.get(numbers))
            runs = _runs_of(sorted(set(numbers) - found.keys()))
            fetch_run = functools.partial(self._fetch_run, place, stat)
            for samples in (each if len(runs) > 1 else map)(fetch_run, runs):
                found |= samples
        return found

    def _fetch_run(self, place: Place, stat: Stat, numbers: list[int]) -> Samples:
        fetcher, pack = self.storage.fetcher, msgpack.Packer(unicode_errors=_ANY_TEXT).pack
        with (
            self._kept("samples", place.samples) as kept,
            kept.fetching(_span(numbers), fetcher.timeout_s, fetcher.cancel),
        ):
            found = _unpacked(kept.get(numbers))  # another process may have been first
            for run in _runs_of([number for number in numbers if number not in found]):
                samples = self._fetch_samples(place, stat, _span(run))
                found |= {number: samples[number - run[0]] for number in run}
                if kept.is_taking():
                    kept.put({number: pack(found[number]) for number in run})
        return found

    def _fetch_samples(self, place: Place, stat: Stat, span: range) -> list[Sample]:
        size = stat.size or 0
        spare_bytes = int(_SPARE_ROWS * size * len(span) / place.samples)
        before = int(place.kind == "idx" and span.start > 0)  # see `_check_whole`
        if place.kind == "scanned":
            with tar_reader(self.shard).offsets() as offsets:
                starts, checks = bounds_in(offsets, span)
        else:
            rows = range(span.start - before, span.stop)
            starts, checks = self._state.rows.bounds(place, rows, spare_bytes, self.storage)
        # The ranges cover the whole tar, so that a sample that was added at either end is noticed.
        if span.start == before:
            starts[0] = 0
        if span.stop == place.samples:
            starts[-1] = size
        if not all(start < end for start, end in itertools.pairwise(starts)):
            raise Mismatch("they are out of order, or lie past its end")
        stop = starts[-1]
        if checks is None and stop < size:
            stop = min(stop + _NEXT_HEADER_BYTES, size)
        data = self._fetch_bytes(stat, starts[before], stop)
        samples = _samples_in(data, Bounds(starts[before:], checks))
        if checks is None:
            last_key = self._last_key(stat, *starts[:2]) if before else None
            _check_whole(samples, data, starts[before:], last_key)
        return samples

    def _last_key(self, stat: Stat, start: int, stop: int) -> str | None:
        """Return the key of the last member in a range, of which only the headers are fetched."""

        def read(length: int, at: int) -> bytes:
            return self._fetch_bytes(stat, start + at, min(start + at + length, stop))

        is_small = stop - start <= _REQUEST_BYTES
        whole = read(stop - start, 0) if is_small else b""
        listing = _listed((lambda n, at: whole[at : at + n]) if is_small else read, start, stop)
        keys = [split[0] for name, _, _ in listing.files if (split := key_and_field(name))]
        return keys[-1] if keys else None

    def _fetch_names(self, place: Place) -> bytes:
        end_row = place.start + ROW.itemsize * place.samples
        data = self._state.rows.read(place, place.samples, 1, 0, self.storage)
        start, length = end_row + ROW.itemsize, int(np.frombuffer(data, ROW)["check"][0])
        return read_exactly(place, start, start + length, self.storage)

    def _fetch_bytes(self, stat: Stat, start: int, stop: int) -> bytes:
        if start < 0 or stop > (stat.size or 0):
            raise Mismatch("they lie past its end")
        return self.storage.fetcher.read(self.url, stat, start, stop)

    def _kept(self, kind: str, count: int) -> NumberedRecords:
        name = self.storage.entry_name(self.url, f"{kind} {self.offsets_version}")
        return NumberedRecords(self._state.records, name, count)

    @contextlib.contextmanager
    def _checked(self) -> Iterator[tuple[Place, Stat]]:
        """Yield the offsets' place and the shard's stat, and blame a `Mismatch` on the offsets."""
        place = self._place
        if place is None:
            raise NoRanges
        stat = self.storage.stat(self.url)
        try:
            if place.tar_size and stat.size != place.tar_size:
                raise Mismatch(f"it has {stat.size or 0:,} bytes, and had {place.tar_size:,}")
            yield place, stat
        except Mismatch as mismatch:
            raise ShardError(
                f"The offsets in {redact(place.url)} do not match {self.name}: {mismatch}. They "
                "are stale, or one of the two is damaged. Make new ones with `ray-wds index`, and "
                "upload both of its files beside the shards. counts=False does without them."
            ) from None


def _unpacked(records: dict[int, bytes]) -> Samples:
    return {n: msgpack.unpackb(data, unicode_errors=_ANY_TEXT) for n, data in records.items()}


def _runs_of(numbers: list[int]) -> list[list[int]]:
    """Cut rising numbers into runs, each of which is worth one request."""
    runs: list[list[int]] = []
    for number in numbers:
        run = runs[-1] if runs else []
        if run and len(run) + 1 >= (1 - _MOST_UNWANTED) * (number + 1 - run[0]):
            run.append(number)
        else:
            runs.append([number])
    return runs


def _span(numbers: list[int]) -> range:
    return range(numbers[0], numbers[-1] + 1)


def _listed(read: ReadAt, start: int, stop: int) -> Listing:
    failures: list[ShardError] = []

    def noting(length: int, at: int) -> bytes:
        try:
            return read(length, at)
        except ShardError as error:  # the store's, and not the parser's
            failures.append(error)
            raise

    try:
        listing = list_tar(noting, stop - start, "", is_part=True)
    except ShardError:
        whole = Mismatch(f"bytes {start:,} to {stop:,} are not whole members")
        raise (failures[0] if failures else whole) from None
    if listing.has_links:
        raise Mismatch(f"bytes {start:,} to {stop:,} hold a link")
    return listing


def _samples_in(data: bytes, bounds: Bounds) -> list[Sample]:
    """Return the samples that `bounds` span, without `__url__`, if they are those expected.

    If `bounds` has no checks, `data` goes on with the next member's header, where there is one.
    """
    base = bounds.starts[0]
    where = f"bytes {base:,} to {bounds.starts[-1]:,}"
    listing = _listed(lambda length, at: data[at : at + length], base, bounds.starts[-1])
    samples: list[Sample] = [{} for _ in bounds.starts[1:]]
    view = memoryview(data)  # The fields are copied once, by whoever reads them.
    for name, offset, length in listing.files:
        split = key_and_field(name)
        if split is None:
            continue
        key, field = split
        sample = samples[bisect.bisect_left(bounds.starts, base + offset) - 1]
        if sample.setdefault("__key__", key) != key or field in sample:
            raise Mismatch(f"{printable(name)} lies among the members of another sample")
        sample[field] = view[offset : offset + length]
    if not all(samples):
        raise Mismatch(f"{where} hold fewer than {len(samples):,} samples")
    for sample, check in zip(samples, bounds.checks or (), strict=False):
        key, fields = sample["__key__"], list(sample)[1:]
        if checksum_of(key, fields) != check:
            raise Mismatch(f"{printable(key)} is not the sample that was expected in {where}")
    return samples


def _check_whole(
    samples: list[Sample], data: bytes, starts: list[int], last_key: str | None
) -> None:
    """Where no checksum lists a sample's fields, look at what lies on its borders."""
    base = starts[0]
    for start in starts[:-1]:
        if data.startswith(bytes(TAR_BLOCK), start - base):
            raise Mismatch(f"no member begins at byte {start:,}")
    keys = [sample["__key__"] for sample in samples]
    next_key = _first_key(data[starts[-1] - base :])
    for key, following in itertools.pairwise([last_key, *keys, next_key]):
        if key == following:
            raise Mismatch(f"they cut the sample {printable(str(key))} in two")


def _first_key(headers: bytes) -> str | None:
    try:
        with tarfile.TarFile(fileobj=io.BytesIO(headers), encoding="utf-8") as tar:
            member = tar.next()
    except tarfile.TarError:  # if that is a fault, the next range shows it
        return None
    split = key_and_field(member.name) if member else None
    return split[0] if split else None
