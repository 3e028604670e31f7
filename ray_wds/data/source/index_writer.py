"""Writes `index.json`, the wids index that declares shards' counts."""

import json
import os
from collections.abc import Iterable
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.data.source.catalog import Catalog
from ray_wds.data.storage.locations import file_name, redact, scheme

_WIDS_KIND = "wids-shard-index-v1"


def write_index_of(catalog: Catalog, path: str) -> None:
    """Count a catalog's shards, and write their index."""
    counts = catalog.counts.tolist()
    # An index may hold no command, so a command's shard goes by its file name.
    names = [file_name(url) if scheme(url) == "pipe" else url for url in catalog.urls]
    sizes = [catalog.storage.stat(url).size or 0 for url in catalog.urls]
    try:
        write_index(path, zip(names, counts, sizes, strict=True))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def write_index(path: str, shards: Iterable[tuple[str, int, int]], **extra: Any) -> None:
    """Write an index of (location, samples, bytes), with locations relative where they can be."""
    folder = os.path.dirname(os.path.abspath(path))
    entries = []
    for url, count, size in shards:
        location = os.path.relpath(url, folder) if url.startswith("/") else redact(url)
        entry = {"url": location, "nsamples": count}
        if size:
            entry["filesize"] = size
        entries.append(entry)
    index = {"__kind__": _WIDS_KIND, "wids_version": 1, **extra, "shardlist": entries}
    os.makedirs(folder, exist_ok=True)
    with open(f"{path}.part", "w", encoding="utf-8") as file:
        json.dump(index, file, indent=1)
    os.replace(f"{path}.part", path)
