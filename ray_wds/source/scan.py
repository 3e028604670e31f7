"""What is known of each shard's count: declared and cheaply checked, or scanned and then kept."""

import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ray_wds.base.errors import tidy
from ray_wds.base.values import format_count, format_size
from ray_wds.shards.compression import FREE_UNPACK_BYTES, MAX_UNPACK_RATIO
from ray_wds.shards.offsets import Summary
from ray_wds.shards.readers import KeptOffsets, Shard, tar_reader
from ray_wds.shards.tar_plain import TAR_BLOCK
from ray_wds.source import over_cluster
from ray_wds.source.count_formats import CountFile
from ray_wds.source.work import AmongRanks, for_each_shard
from ray_wds.storage.locations import digest, redact, scheme
from ray_wds.storage.storage import Storage

log = logging.getLogger(__name__)

_SHARDS_ASKED_ABOUT = 8  # for an estimate
_MOST_SHARED_OFFSETS_BYTES = 64 << 20  # of a shard. They spare other nodes a scan of their own.
_AVOID = (
    "To be spared that from now on, run `ray-wds index` on the shards (with --address on a "
    "cluster), and upload its two files beside them. resampled=True needs no counts."
)
UNKNOWN = -1

_FEW = 8  # so few files are asked for by name, since their folder may hold a million others
_MOST_IF_MISSING = 1 << 32  # samples. A plan may be made for shards that are not there yet.


class Census:
    """The counts. Each attribute has an entry for each shard."""

    def __init__(self, shards: int) -> None:
        self.counts = np.full(shards, UNKNOWN, np.int64)
        self.sizes = np.zeros(shards, np.int64)  # in bytes; 0 where not known
        self.origins = np.full(shards, None, object)  # the file that declared the count, if any
        self.offsets_files = np.full(shards, None, object)  # that the index names, if any
        self.offsets_at = np.zeros(shards, np.int64)  # in that file; 0 if the shard has none
        self.is_contiguous = np.zeros(shards, bool)  # whether a scan found a range for each sample

    def declare(self, shards: slice | list[int], facts: CountFile) -> None:
        self.counts[shards] = facts.counts
        self.sizes[shards] = facts.sizes
        self.origins[shards] = facts.origin
        if any(facts.offsets_files):
            self.offsets_files[shards] = facts.offsets_files
            self.offsets_at[shards] = facts.offsets_at


def missing_files(urls: Iterable[str]) -> list[str]:
    """Return the local paths among `urls` at which there is nothing. Each folder is listed once."""
    folders: defaultdict[str, list[str]] = defaultdict(list)
    for url in urls:
        if url.startswith("/"):
            folders[url[: url.rindex("/") + 1]].append(url)
    missing = []
    for folder, paths in folders.items():
        sure = _entries(folder) if len(paths) > _FEW else set()
        # A link may dangle, and a file system may ignore case. So the rest is asked for by name.
        missing += [path for path in paths if path not in sure and not os.path.exists(path)]
    return missing


def overstated(urls: list[str], counts: np.ndarray) -> list[int]:
    """Return the local shards whose files are too small for their counts, however compressed.

    Only huge counts are looked into: `list(source)` reserves memory for them before it reads.
    """
    shards = []
    for shard in np.flatnonzero(counts > FREE_UNPACK_BYTES // TAR_BLOCK).tolist():
        if not urls[shard].startswith("/"):
            continue
        try:
            most = os.path.getsize(urls[shard]) * MAX_UNPACK_RATIO // TAR_BLOCK
        except OSError:
            most = _MOST_IF_MISSING
        if counts[shard] > most:
            shards.append(shard)
    return shards


def _entries(folder: str) -> set[str]:
    """Return the paths in a folder that are not links."""
    try:
        with os.scandir(folder) as entries:
            return {entry.path for entry in entries if not entry.is_symlink()}
    except OSError:  # a folder that may not be listed may still be read from
        return set()


def warn_of_repeated_keys(url: str) -> None:
    message = (
        f"{redact(url)} uses a key for more than one sample, and other shards may too. Each is "
        "read as a sample of its own, as in webdataset. If the later ones were meant to replace "
        "the earlier, unpack the shard and pack it again."
    )
    warnings.warn(tidy(message), stacklevel=1)


class Download(NamedTuple):
    """An estimate of what a scan has yet to fetch."""

    shards: int
    size: int  # 0 if the store does not tell

    @classmethod
    def of(cls, urls: Sequence[str], storage: Storage) -> "Download":
        remote = [url for url in urls if scheme(url)]
        asked = remote[:: 1 + len(remote) // (_SHARDS_ASKED_ABOUT + 1)]
        pending = [url for url in asked if not _is_known(storage, url)]
        size = sum(storage.stat(url).size or 0 for url in pending)
        scale = len(remote) / max(1, len(asked))
        return cls(round(scale * len(pending)), round(scale * size))

    def __str__(self) -> str:
        shards = format_count(self.shards, "shard")
        size = f", about {format_size(self.size)}" if self.size else " whole"
        return f"Counting means reading {shards}{size}, or only the headers if members are large."


def scan(urls: Sequence[str], storage: Storage, undeclared: Sequence[str]) -> list[Summary]:
    """Scan shards, together with the other ranks of the job if there is one."""

    def offsets_of(shard: int) -> bytes:
        offsets = KeptOffsets(urls[shard], storage).open(storage.stat(urls[shard]))
        fits = offsets is not None and offsets.summary.offsets_bytes <= _MOST_SHARED_OFFSETS_BYTES
        return offsets.table() if offsets and fits else b""

    def adopt(shard: int, summary: Summary, table: bytes) -> None:
        kept = KeptOffsets(urls[shard], storage)
        if table or not kept.holds(summary.version):
            kept.keep(summary, table)

    def work(storage: Storage, shard: int) -> Summary:
        return summarize(storage, urls[shard])

    ranks = AmongRanks(digest("\n".join(urls)), adopt, offsets_of)
    to_fetch = Download.of(undeclared, storage)
    if to_fetch.shards and ranks.rank == 0:
        message = f"{redact(undeclared[0])} has no declared count. {to_fetch} {_AVOID}"
        log.warning("%s", tidy(message))
    return list(for_each_shard("Counting samples", urls, storage, work, ranks, to_fetch.size))


def summarize(storage: Storage, url: str) -> Summary:
    """Count a shard's samples, reading it only if no earlier scan has."""
    summary = KeptOffsets(url, storage).summary()
    if summary is not None:
        return summary

    def read() -> Summary:
        with tar_reader(Shard(url, storage)).offsets() as offsets:
            return offsets.summary

    return over_cluster.once(url, storage, read)


def _is_known(storage: Storage, url: str) -> bool:
    return bool(KeptOffsets(url, storage).summary() or over_cluster.known(url, storage))
