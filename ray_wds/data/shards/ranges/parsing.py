"""Turns a range of a tar into samples, on condition that they are exactly those expected."""

import bisect

from ray_wds.base.errors import ShardError, printable
from ray_wds.data.shards.members import key_and_field
from ray_wds.data.shards.ranges.bounds import Bounds, Mismatch
from ray_wds.data.shards.ranges.offsets_file import checksum_of
from ray_wds.data.shards.shard import Sample
from ray_wds.data.shards.tar import list_tar


def samples_in(data: bytes, bounds: Bounds) -> list[Sample]:
    """Return the samples in the bytes that `bounds` span, with their keys but no `__url__`."""
    base = bounds.starts[0]
    where = f"bytes {base:,} to {bounds.starts[-1]:,}"
    try:
        listing = list_tar(lambda length, at: data[at : at + length], len(data), "", is_part=True)
    except ShardError:
        raise Mismatch(f"{where} are not whole members") from None
    if listing.has_links:
        raise Mismatch(f"{where} hold a link")
    samples: list[Sample] = [{} for _ in bounds.starts[1:]]
    for name, offset, size in listing.files:
        split = key_and_field(name)
        if split is None:
            continue
        key, field = split
        sample = samples[bisect.bisect_left(bounds.starts, base + offset) - 1]
        if sample.setdefault("__key__", key) != key or field in sample:
            raise Mismatch(f"{printable(name)} lies among the members of another sample")
        sample[field] = data[offset : offset + size]
    if not all(samples):
        raise Mismatch(f"{where} hold fewer than {len(samples):,} samples")
    for sample, check in zip(samples, bounds.checks or (), strict=False):
        key, fields = sample["__key__"], list(sample)[1:]
        if checksum_of(key, fields) != check:
            raise Mismatch(f"{printable(key)} is not the sample that was expected in {where}")
    return samples
