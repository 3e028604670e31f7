"""Groups a tar's members into samples, by webdataset's rules for keys and fields."""

import itertools
import re
import struct
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ray_wds.base.errors import ShardError
from ray_wds.data.shards.tar import Listing

EXTENT = struct.Struct("<QI")  # the offset and size of a member's data
Fields = dict[str, bytes]  # field -> packed extent

_METADATA = re.compile(r"(\./)?__[^/]*__(/|$)")
_WINDOWS_FILES = {"Thumbs.db", "desktop.ini"}


class Grouped(NamedTuple):
    """A shard's samples, in the order of their first members."""

    keys: Collection[str]
    fields: Collection[Fields]
    repeats_keys: bool


def key_and_field(name: str) -> tuple[str, str] | None:
    """Split a member's name, or return None if it belongs to no sample."""
    folder, slash, base = name.rpartition("/")
    key, _, field = base.partition(".")
    if not key or not field or base in _WINDOWS_FILES:  # a hidden file has an empty key
        return None
    field = field.lower()
    if "__" in name and (_METADATA.match(name) or field in ("__key__", "__url__")):
        return None
    return folder + slash + key, field


def group_members(listing: Listing, shard: str) -> Grouped:
    """Group members by key over the whole shard, since plain `tar` does not keep them together."""
    for name, target in listing.dangling.items():
        if key_and_field(name):
            raise ShardError(
                f"{name} in {shard} is a link to {target}, and the link target is not in the "
                "shard. Pack it again with `tar -h --hard-dereference`."
            )
    grouped = _group_unique(listing) or _group_repeated(listing, shard)
    if not listing.closed:
        _check_last_sample(grouped, shard)
    return grouped


def _group_unique(listing: Listing) -> Grouped | None:
    """Return None if a key has a field twice. This runs for each member of nearly every shard."""
    samples: dict[str, Fields] = {}
    pack_extent = EXTENT.pack
    for name, offset, size in listing.files:
        # This is `key_and_field`, spared the call for an ordinary name.
        folder, slash, base = name.rpartition("/")
        key, _, field = base.partition(".")
        if not key or not field or base in _WINDOWS_FILES:
            continue
        if "__" in name and key_and_field(name) is None:
            continue
        field = field.lower()
        if slash:
            key = folder + slash + key
        extent = pack_extent(offset, size)
        if key not in samples:
            samples[key] = {field: extent}
        elif samples[key].setdefault(field, extent) != extent:
            return None
    return Grouped(samples.keys(), samples.values(), repeats_keys=False)


def _group_repeated(listing: Listing, shard: str) -> Grouped:
    """Begin another sample wherever neighbouring members repeat a field of their key."""
    members = []
    for name, offset, size in listing.files:
        split = key_and_field(name)
        if split:
            members.append((*split, EXTENT.pack(offset, size)))
    keys: list[str] = []
    samples: list[Fields] = []
    uses: defaultdict[str, list[Fields]] = defaultdict(list)
    for key, neighbours in itertools.groupby(members, lambda member: member[0]):
        run: Fields = {}
        for _, field, extent in neighbours:
            if run.setdefault(field, extent) != extent:
                raise _duplicate(listing, shard, key, field)
        earlier = uses[key]
        if earlier and all(earlier[-1].get(field, at) == at for field, at in run.items()):
            earlier[-1].update(run)
        else:
            earlier.append(run)
            keys.append(key)
            samples.append(run)
    _check_whole(uses, listing, shard)
    return Grouped(keys, samples, repeats_keys=True)


def _check_whole(uses: dict[str, list[Fields]], listing: Listing, shard: str) -> None:
    """Refuse a key of which only a part comes again, as after `tar -r` with a corrected label.

    Where a key's samples differ in their fields, each needs several, and either one of its own or
    the same as a sample under a key that is used once.
    """
    usual = {frozenset(samples[0]) for samples in uses.values() if len(samples) == 1}
    for key, samples in uses.items():
        for first, second in itertools.pairwise(samples):
            if first.keys() == second.keys():
                continue
            fewer, more = sorted((first.keys(), second.keys()), key=len)
            if len(fewer) == 1 or (fewer < more and frozenset(fewer) not in usual):
                raise _duplicate(listing, shard, key, min(fewer & more))


def _duplicate(listing: Listing, shard: str, key: str, field: str) -> ShardError:
    names = sorted({name for name, _, _ in listing.files if key_and_field(name) == (key, field)})
    if len(names) > 1:
        return ShardError(
            f"{shard} has a duplicate member: {names[0]} and {names[1]} are the same field, since "
            "its case is ignored. Rename one, and pack the shard again."
        )
    return ShardError(
        f"{shard} has a duplicate member {names[0]}, and either could be the right "
        "one. Unpack the shard and pack it again, which keeps the later."
    )


def _check_last_sample(grouped: Grouped, shard: str) -> None:
    """In a tar without end blocks, a last sample that lacks a usual field was cut short."""
    if len(grouped.keys) < 2:
        return
    *others, last = grouped.fields
    missing = set.intersection(*map(set, others)) - set(last)
    if missing:
        raise ShardError(
            f"{shard} is truncated: it has no end blocks, and its last sample lacks "
            f"{list(grouped.keys)[-1]}.{min(missing)}. Fetch the shard again."
        )
