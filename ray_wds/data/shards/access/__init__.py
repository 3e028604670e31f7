"""The ways to reach a shard's bytes, and the one place that chooses among them."""

import logging
import os
from collections.abc import Sequence

from ray_wds.base.errors import ShardError
from ray_wds.base.system.locks import Handle
from ray_wds.data.shards.access.base import Access
from ray_wds.data.shards.access.in_place import InPlaceAccess
from ray_wds.data.shards.access.whole import WholeAccess
from ray_wds.data.shards.compression import is_compressed
from ray_wds.data.shards.tar_plain import TAR_BLOCK
from ray_wds.data.storage.locations import scheme
from ray_wds.data.storage.patterns import COMPRESSED_SUFFIXES
from ray_wds.data.storage.storage import Storage

log = logging.getLogger(__name__)

_SHARDS_TO_LOOK_INTO = 32


def access_to(url: str, storage: Storage) -> Access:
    """Return the way to a shard. This never uses the network."""
    if scheme(url):
        return WholeAccess(url, storage)
    log.debug("Opening %s", url)
    try:
        tar = Handle(url)
        compressed = is_compressed(os.pread(tar.fd, TAR_BLOCK, 0))
    except OSError as error:
        raise ShardError(f"Cannot read {url}: {error.strerror}.") from None
    return WholeAccess(url, storage) if compressed else InPlaceAccess(url, storage, tar)


def any_is_fetched(urls: Sequence[str]) -> bool:
    """Tell whether a data set has remote or compressed shards, which go through the cache.

    Opening a million files would take minutes. So this looks into the first that are named like
    compressed files, and into a few that are spread over the whole set.
    """
    if not all(url.startswith("/") for url in urls):
        return True
    named = [url for url in urls if url.endswith(COMPRESSED_SUFFIXES)]
    spread = urls[:: 1 + len(urls) // _SHARDS_TO_LOOK_INTO]
    return any(map(_is_compressed_file, [*named[:_SHARDS_TO_LOOK_INTO], *spread]))


def _is_compressed_file(path: str) -> bool:
    try:
        with Handle(path) as file:
            return is_compressed(os.pread(file.fd, TAR_BLOCK, 0))
    except OSError:  # whoever reads the shard will say what is wrong
        return path.endswith(COMPRESSED_SUFFIXES)
