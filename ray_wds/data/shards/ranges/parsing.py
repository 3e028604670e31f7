"""Turns a range of a tar into samples, on condition that they are exactly those expected."""

import bisect
import io
import tarfile

from ray_wds.base.errors import ShardError, printable
from ray_wds.data.shards.members import key_and_field
from ray_wds.data.shards.ranges.bounds import Bounds, Mismatch
from ray_wds.data.shards.ranges.offsets_file import checksum_of
from ray_wds.data.shards.shard import Sample
from ray_wds.data.shards.tar import list_tar
from ray_wds.data.shards.tar_plain import TAR_BLOCK

NEXT_HEADER_BYTES = 3 * TAR_BLOCK  # enough for one that has a PAX header or a long name before it


def samples_in(data: bytes, bounds: Bounds) -> list[Sample]:
    """Return the samples in the bytes that `bounds` span, with their keys but no `__url__`.

    If `bounds` has no checks, `data` goes on with the next member's header, where there is one.
    """
    base = bounds.starts[0]
    size = bounds.starts[-1] - base
    where = f"bytes {base:,} to {bounds.starts[-1]:,}"
    try:
        listing = list_tar(lambda length, at: data[at : at + length], size, "", is_part=True)
    except ShardError:
        raise Mismatch(f"{where} are not whole members") from None
    if listing.has_links:
        raise Mismatch(f"{where} hold a link")
    samples: list[Sample] = [{} for _ in bounds.starts[1:]]
    for name, offset, length in listing.files:
        split = key_and_field(name)
        if split is None:
            continue
        key, field = split
        sample = samples[bisect.bisect_left(bounds.starts, base + offset) - 1]
        if sample.setdefault("__key__", key) != key or field in sample:
            raise Mismatch(f"{printable(name)} lies among the members of another sample")
        sample[field] = data[offset : offset + length]
    if not all(samples):
        raise Mismatch(f"{where} hold fewer than {len(samples):,} samples")
    if bounds.checks is None:
        _check_whole(samples, data, bounds.starts)
        return samples
    for sample, check in zip(samples, bounds.checks, strict=True):
        key, fields = sample["__key__"], list(sample)[1:]
        if checksum_of(key, fields) != check:
            raise Mismatch(f"{printable(key)} is not the sample that was expected in {where}")
    return samples


def _check_whole(samples: list[Sample], data: bytes, starts: list[int]) -> None:
    """Where no checksum lists a sample's fields, look at what lies on its borders."""
    base = starts[0]
    for start in starts[:-1]:
        if data.startswith(bytes(TAR_BLOCK), start - base):
            raise Mismatch(f"no member begins at byte {start:,}")
    keys = [sample["__key__"] for sample in samples]
    next_key = _first_key(data[starts[-1] - base :])
    for key, following in zip(keys, [*keys[1:], next_key], strict=True):
        if key == following:
            raise Mismatch(f"they cut the sample {printable(key)} in two")


def _first_key(headers: bytes) -> str | None:
    try:
        with tarfile.TarFile(fileobj=io.BytesIO(headers), encoding="utf-8") as tar:
            member = tar.next()
    except tarfile.TarError:  # if that is a fault, the next range shows it
        return None
    split = key_and_field(member.name) if member else None
    return split[0] if split else None
