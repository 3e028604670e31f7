"""Groups a tar's members into samples, by webdataset's rules for keys and fields."""

import re
import struct

from ray_wds.base.errors import ShardError, printable
from ray_wds.data.shards.tar import Listing

EXTENT = struct.Struct("<QI")  # the offset and size of a member's data
Grouped = dict[str, dict[str, bytes]]  # key -> field -> packed extent

_METADATA = re.compile(r"(\./)?__[^/]*__(/|$)")
_WINDOWS_FILES = {"Thumbs.db", "desktop.ini"}


def group_members(listing: Listing, shard: str) -> Grouped:
    """Group members by key over the whole shard, since plain `tar` does not keep them together."""
    samples: Grouped = {}
    dangling, pack_extent = listing.dangling, EXTENT.pack
    for name, offset, size in listing.files:
        folder, slash, base = name.rpartition("/")
        key, _, field = base.partition(".")
        if not key or not field or base in _WINDOWS_FILES:  # a hidden file has an empty key
            continue
        field = field.lower()
        if "__" in name and (_METADATA.match(name) or field in ("__key__", "__url__")):
            continue
        if dangling and name in dangling:
            raise ShardError(
                f"{printable(name)} in {shard} is a link to {printable(dangling[name])}, "
                "and the link target is not in the shard. Pack it again with `tar -h`."
            )
        if slash:
            key = folder + slash + key
        extent = pack_extent(offset, size)
        if key not in samples:
            samples[key] = {field: extent}
        elif samples[key].setdefault(field, extent) != extent:
            raise ShardError(
                f"{shard} has a duplicate member {printable(name)}, and either could be the right "
                "one. Unpack the shard and pack it again, which keeps the later."
            )
    if not listing.closed:
        _check_last_sample(samples, shard)
    return samples


def _check_last_sample(samples: Grouped, shard: str) -> None:
    """In a tar without end blocks, a last sample that lacks a usual field was cut short."""
    if len(samples) < 2:
        return
    *others, (key, last) = samples.items()
    missing = set.intersection(*(set(fields) for _, fields in others)) - set(last)
    if missing:
        raise ShardError(
            f"{shard} is truncated: it has no end blocks, and its last sample lacks "
            f"{printable(f'{key}.{min(missing)}')}. Fetch the shard again."
        )
