"""Sample counts that somebody wrote down: wids, open_clip, timm and img2dataset files."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ray_wds.data.errors import ShardError
from ray_wds.data.fetch import Fetcher
from ray_wds.data.limits import MAX_COUNTS_FILE_BYTES
from ray_wds.data.locations import file_name, redact, scheme, split_query

WIDS_KIND = "wids-shard-index-v1"
INDEX_NAME = "index.json"
_BESIDE_SHARDS = (INDEX_NAME, "sizes.json", "_info.json")
_NUMBERED = re.compile(r"(.*/\d+)\.tar")
_SAFE_SCHEMES = ("http", "https", "s3", "gs", "gcs")
_MISSES_TO_GIVE_UP = 3


@dataclass
class Declared:
    """Shards' names or locations, with their counts and, where known, their sizes in bytes."""

    origin: str
    names: list[str] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # 0 where not known

    def add(self, name: Any, count: Any, size: Any = 0) -> None:
        if isinstance(count, str) and count.isdigit():
            count = int(count)
        if not isinstance(name, str) or count != int(count) or not 0 <= count < 1 << 40:
            raise ValueError(f"{count!r} is not a count of samples")
        self.names.append(name)
        self.counts.append(int(count))
        self.sizes.append(int(size or 0))

    def by_file_name(self) -> dict[str, tuple[int, int]]:
        """Map file names to (count, size), leaving out names that stand for several shards."""
        found: dict[str, tuple[int, int]] = {}
        ambiguous = set()
        for name, count, size in zip(self.names, self.counts, self.sizes, strict=True):
            if found.setdefault(file_name(name), (count, size)) != (count, size):
                ambiguous.add(file_name(name))
        return {name: facts for name, facts in found.items() if name not in ambiguous}


def from_mapping(counts: Mapping[str, int]) -> Declared:
    return _parse(dict(counts), "counts=")


def load(url: str, fetcher: Fetcher, *, locate: bool = False) -> Declared:
    """Read a counts file that the user named. `locate` turns its names into locations."""
    data = fetcher.read_if_present(url, MAX_COUNTS_FILE_BYTES)
    if data is None:
        fetcher.stat(url)  # raises, with the store's own reason
    content = _json(data or b"", url)
    declared = _parse(content, redact(url))
    if locate:
        base = content.get("base") if "shardlist" in content else None
        declared.names = list(map(_locator(url, base), declared.names))
    return declared


def discover(urls: Iterable[str], fetcher: Fetcher) -> dict[str, tuple[int, int, str]]:
    """Look beside the shards for their counts. Return location -> (count, size, origin)."""
    folders: dict[tuple[str, str], list[str]] = {}
    for url in urls:
        kind = scheme(url)
        path, query = split_query(url) if kind and "?" in url else (url, "")
        # A signature holds for one object, and a command is never altered and run.
        if kind != "pipe" and not (kind.startswith("http") and "?" in url):
            folders.setdefault((path.rpartition("/")[0], query), []).append(url)
    found: dict[str, tuple[int, int, str]] = {}
    misses = 0
    for (folder, query), shards in folders.items():
        here = _in_folder(folder, query, shards, fetcher) or _img2dataset(shards, query, fetcher)
        found |= here
        misses = 0 if here else misses + 1
        if misses == _MISSES_TO_GIVE_UP:
            break
    return found


def write_wids(path: str, shards: Iterable[tuple[str, int, int]], **extra: Any) -> None:
    """Write a wids index of (location, samples, bytes), with locations relative where they can."""
    folder = os.path.dirname(os.path.abspath(path))
    entries = []
    for url, count, size in shards:
        entry = {"url": os.path.relpath(url, folder) if url.startswith("/") else redact(url)}
        entries.append(entry | {"nsamples": count} | ({"filesize": size} if size else {}))
    index = {"__kind__": WIDS_KIND, "wids_version": 1, **extra, "shardlist": entries}
    os.makedirs(folder, exist_ok=True)
    with open(f"{path}.part", "w", encoding="utf-8") as file:
        json.dump(index, file, indent=1)
    os.replace(f"{path}.part", path)


def _in_folder(
    folder: str, query: str, shards: list[str], fetcher: Fetcher
) -> dict[str, tuple[int, int, str]]:
    for name in _BESIDE_SHARDS:
        url = f"{folder}/{name}{query}"
        if (data := fetcher.read_if_present(url, MAX_COUNTS_FILE_BYTES)) is None:
            continue
        try:
            declared = _parse(_json(data, url), redact(url))
        except ShardError as error:
            if name != INDEX_NAME:  # many tools write an index.json of their own
                warnings.warn(f"{error} The shards are scanned instead.", stacklevel=1)
            continue
        # An entry in another folder is another shard, whatever its file name.
        prefix = redact(folder) + "/"
        known = {
            name.removeprefix("./").removeprefix(prefix): (count, size, declared.origin)
            for name, count, size in zip(
                declared.names, declared.counts, declared.sizes, strict=True
            )
        }
        if found := {url: facts for url in shards if (facts := known.get(file_name(url)))}:
            return found
    return {}


def _img2dataset(
    shards: list[str], query: str, fetcher: Fetcher
) -> dict[str, tuple[int, int, str]]:
    """img2dataset writes 00000_stats.json beside 00000.tar."""

    def count(shard: str) -> tuple[int, int, str] | None:
        if not (match := _NUMBERED.fullmatch(shard.removesuffix(query))):
            return None
        url = f"{match[1]}_stats.json{query}"
        try:
            stats = json.loads(fetcher.read_if_present(url, MAX_COUNTS_FILE_BYTES) or b"")
            return max(0, int(stats["successes"])), 0, redact(url)
        except (ValueError, KeyError, TypeError):
            return None

    if count(shards[0]) is None:
        return {}
    with ThreadPoolExecutor(16) as pool:
        counted = zip(shards, pool.map(count, shards), strict=True)
        return {url: facts for url, facts in counted if facts}


def _json(data: bytes, url: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ShardError(f"{redact(url)} is not valid JSON: {error}.") from None


def _parse(content: Any, origin: str) -> Declared:
    declared = Declared(origin)
    try:
        if "datasets" in content and "shardlist" not in content:
            raise ValueError("it refers to other indexes; name those instead")
        if "shardlist" in content:
            for entry in content["shardlist"]:
                declared.add(entry["url"], entry["nsamples"], entry.get("filesize"))
        elif "splits" in content:
            for split in content["splits"].values():
                for name, count in zip(split["filenames"], split["shard_lengths"], strict=True):
                    declared.add(name, count)
        else:
            for name, count in content.items():
                declared.add(name, count)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ShardError(
            f"{origin} is not a wids index, an open_clip sizes.json or a timm _info.json: {cause}."
        ) from None
    return declared


def _locator(index_url: str, base: str | None) -> Callable[[str], str]:
    """Resolve an index's names, which are data: they run no command and reach no local file."""
    home = scheme(index_url)
    path, query = split_query(index_url) if home else (index_url, "")
    query = "" if home.startswith("http") else query

    def resolve(name: str, folder: str) -> str:
        kind = scheme(name)
        if (
            not kind
            and not name.startswith("/")
            and home != "pipe"
            and (not home or "::" not in name)
        ):
            joined = f"{folder}/{name}"
            return (
                os.path.normpath(joined) if "./" in name and not scheme(folder) else joined + query
            )
        if not home and kind in ("", "file"):
            return os.path.join("/", name.removeprefix("file://"))
        if (
            kind != "pipe"
            and "::" not in name.rpartition("]")[2]
            and kind in (*_SAFE_SCHEMES, home)
        ):
            return name
        raise ShardError(
            f"{redact(index_url)} names {redact(name)}, which an index may not do. To read it, "
            "write the location yourself and pass the index as counts=."
        )

    folder = path.rpartition("/")[0]
    if base:
        folder = resolve(base, folder).removesuffix(query).rstrip("/")
    return lambda name: resolve(name, folder)
