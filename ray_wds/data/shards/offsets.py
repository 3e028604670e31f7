"""A shard's offset index: which members make each sample, and where their bytes lie.

An index is a table of rows, then a record per sample, then a footer. It ends a file, which in the
cache may begin with the shard itself. Any sample can be looked up with two small reads.

    row      u64 start of the record, u32 number of members (one more row closes the table)
    record   (u64 offset, u32 size) per member, then key and field names, joined by NUL
"""

import functools
import itertools
import os
import re
import struct
from typing import NamedTuple

from ray_wds.base.errors import ShardError, printable
from ray_wds.data.shards.tar import Listing, list_tar

ROW = struct.Struct("<QI")
ROW_AND_NEXT = struct.Struct("<QIQ")
_FOOTER = struct.Struct("<8s32sQQQ??")
_MAGIC = b"rwdsidx1"
_META = re.compile(r"(\./)?__[^/]*__(/|$)")
_WINDOWS_LITTER = {"Thumbs.db", "desktop.ini"}


class Summary(NamedTuple):
    """What the footer says of a shard."""

    version: bytes  # a digest of what the storage said about the shard when it was read
    samples: int
    tar_bytes: int
    index_bytes: int
    in_place: bool  # a plain local tar, as opposed to one fetched or unpacked into the cache
    closed: bool

    def footer(self) -> bytes:
        return _FOOTER.pack(_MAGIC, *self)


def read_summary(fd: int, version: bytes | None, holds_tar: bool = False) -> Summary | None:
    """Read a file's footer, or return None if it is damaged or describes another version."""
    size = os.fstat(fd).st_size
    if size < _FOOTER.size:
        return None
    magic, *fields = _FOOTER.unpack(os.pread(fd, _FOOTER.size, size - _FOOTER.size))
    summary = Summary(*fields)
    whole = size == summary.tar_bytes * holds_tar + summary.index_bytes + _FOOTER.size
    return summary if magic == _MAGIC and whole and version in (None, summary.version) else None


@functools.lru_cache(maxsize=256)
def extents(members: int) -> struct.Struct:
    """Return the layout of the numbers that open a record."""
    return struct.Struct("<" + "QI" * members)


def build_index(
    fd: int, size: int, shard: str, version: bytes, in_place: bool
) -> tuple[Summary, bytes]:
    """Index the tar in the first `size` bytes of `fd`. The bytes returned include the footer."""
    listing = list_tar(fd, size, shard)
    samples = _group(listing, shard)
    records = [
        b"".join(fields.values()) + "\0".join((key, *fields)).encode("utf-8", "surrogateescape")
        for key, fields in samples.items()
    ]
    starts = list(itertools.accumulate(map(len, records), initial=ROW.size * (len(records) + 1)))
    rows = map(ROW.pack, starts, [*map(len, samples.values()), 0])
    summary = Summary(version, len(samples), size, starts[-1], in_place, listing.closed)
    return summary, b"".join([*rows, *records, summary.footer()])


def _group(listing: Listing, shard: str) -> dict[str, dict[str, bytes]]:
    """Group members by key over the whole shard, since plain `tar` does not keep them together."""
    samples: dict[str, dict[str, bytes]] = {}
    dangling, pack_extent = listing.dangling, extents(1).pack
    for name, offset, size in listing.files:
        folder, slash, base = name.rpartition("/")
        key, _, field = base.partition(".")
        if not key or not field or base in _WINDOWS_LITTER:  # hidden, as macOS's litter is
            continue
        field = field.lower()
        if "__" in name and (_META.match(name) or field in ("__key__", "__url__")):
            continue
        if dangling and name in dangling:
            raise ShardError(
                f"{printable(name)} in {shard} is a link to {printable(dangling[name])}, "
                "and the link target is not in the shard. Pack it again with `tar -h`."
            )
        key, extent = folder + slash + key if slash else key, pack_extent(offset, size)
        if key not in samples:
            samples[key] = {field: extent}
        elif samples[key].setdefault(field, extent) != extent:
            raise ShardError(
                f"{shard} has a duplicate member {printable(name)}, and either could be the right "
                "one. Unpack the shard and pack it again, which keeps the later."
            )
    if not listing.closed and len(samples) > 1:
        *others, (key, last) = samples.items()
        if missing := set.intersection(*(set(fields) for _, fields in others)) - set(last):
            raise ShardError(
                f"{shard} is truncated: it has no end blocks, and its last sample lacks "
                f"{printable(f'{key}.{min(missing)}')}. Fetch the shard again."
            )
    return samples
