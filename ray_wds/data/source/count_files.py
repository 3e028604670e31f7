"""Sample counts that somebody wrote down: wids, open_clip, timm and img2dataset files."""

import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_wds.base.errors import ShardError, printable
from ray_wds.base.limits import MAX_COUNTS_FILE_BYTES
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import file_name, redact, scheme, split_query

INDEX_NAME = "index.json"
_BESIDE_SHARDS = (INDEX_NAME, "sizes.json", "_info.json")
_NUMBERED = re.compile(r"(.*/\d+)\.tar")
_SAFE_SCHEMES = ("http", "https", "s3", "gs", "gcs")
_MISSES_TO_GIVE_UP = 3


class Match(NamedTuple):
    """What one file declares about some of a catalog's shards."""

    shards: list[int]
    counts: list[int]
    sizes: list[int]
    origin: str


@dataclass
class CountFile:
    """Shards' names or locations, with their counts and, where known, their sizes in bytes."""

    origin: str
    names: list[str] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # 0 where not known

    def add(self, name: Any, count: Any, size: Any = 0) -> None:
        if not isinstance(name, str):
            raise ValueError(f"{name!r} is not a shard's name")
        self.counts.append(_count(count, name))
        self.names.append(name)
        self.sizes.append(int(size or 0))

    def match(self, shards: list[int], names: list[str], key: Callable[[str], str]) -> Match:
        """Look shards up by file name. `key` makes a file name of a declared name."""
        if names == self.names:  # the usual case, and seconds quicker for a million shards
            return Match(shards, self.counts, self.sizes, self.origin)
        rows: dict[str, int] = {}
        counts, sizes, ambiguous = self.counts, self.sizes, []
        for row, name in enumerate(map(key, self.names)):
            first = rows.setdefault(name, row)
            if first != row and (counts[first], sizes[first]) != (counts[row], sizes[row]):
                ambiguous.append(name)
        for name in ambiguous:  # the file lists several shards of this name
            rows.pop(name, None)
        found = list(map(rows.get, names))
        return Match(
            [shard for shard, row in zip(shards, found, strict=True) if row is not None],
            [counts[row] for row in found if row is not None],
            [sizes[row] for row in found if row is not None],
            self.origin,
        )


def from_mapping(counts: Mapping[str, int]) -> CountFile:
    return _parse(dict(counts), "counts=")


def load(url: str, fetcher: Fetcher, *, locate: bool = False) -> CountFile:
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


def discover(urls: list[str], shards: list[int], fetcher: Fetcher) -> Iterator[Match]:
    """Look beside these shards for their counts."""
    folders: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for shard in shards:
        url = urls[shard]
        kind = scheme(url)
        path, query = split_query(url) if kind and "?" in url else (url, "")
        is_signed = kind in ("http", "https") and "?" in url  # a signature is for one object only
        if kind != "pipe" and not is_signed:
            folders[path.rpartition("/")[0], query].append(shard)
    misses = 0
    for (folder, query), members in folders.items():
        member_urls = [urls[shard] for shard in members]
        found = _in_folder(folder, query, members, member_urls, fetcher)
        found = found or _img2dataset(query, members, member_urls, fetcher)
        yield from found
        misses = 0 if found else misses + 1
        if misses == _MISSES_TO_GIVE_UP:
            return


def _in_folder(
    folder: str, query: str, shards: list[int], urls: list[str], fetcher: Fetcher
) -> list[Match]:
    prefix = redact(folder) + "/"

    def name_here(entry: str) -> str:
        """An entry in another folder is another shard, whatever its file name."""
        return entry.removeprefix("./").removeprefix(prefix)

    for name in _BESIDE_SHARDS:
        url = f"{folder}/{name}{query}"
        data = fetcher.read_if_present(url, MAX_COUNTS_FILE_BYTES)
        if data is None:
            continue
        try:
            declared = _parse(_json(data, url), redact(url))
        except ShardError as error:
            if name != INDEX_NAME:  # many tools write an index.json of their own
                warnings.warn(f"{error} The shards are scanned instead.", stacklevel=1)
            continue
        match = declared.match(shards, list(map(file_name, urls)), name_here)
        if match.shards:
            return [match]
    return []


def _img2dataset(query: str, shards: list[int], urls: list[str], fetcher: Fetcher) -> list[Match]:
    """img2dataset writes 00000_stats.json beside 00000.tar."""

    def read(shard: int, url: str) -> Match | None:
        numbered = _NUMBERED.fullmatch(url.removesuffix(query))
        if not numbered:
            return None
        stats_url = f"{numbered[1]}_stats.json{query}"
        try:
            stats = json.loads(fetcher.read_if_present(stats_url, MAX_COUNTS_FILE_BYTES) or b"")
            return Match([shard], [_count(stats["successes"], url)], [0], redact(stats_url))
        except (ValueError, KeyError, TypeError):
            return None

    if read(shards[0], urls[0]) is None:
        return []
    with ThreadPoolExecutor(16) as pool:
        return list(filter(None, pool.map(read, shards, urls)))


def _count(value: Any, shard: str) -> int:
    try:
        count = int(value)
        if (count == value or isinstance(value, str)) and 0 <= count < 1 << 40:
            return count
    except (OverflowError, TypeError, ValueError):
        pass
    raise ValueError(f"{printable(redact(shard))} has {value!r}, which is not a count of samples")


def _json(data: bytes, url: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ShardError(f"{redact(url)} is not valid JSON: {error}.") from None


def _parse(content: Any, origin: str) -> CountFile:
    declared = CountFile(origin)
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
    """Return a function that turns an index's names into locations.

    The names are untrusted: they may run no command, and a fetched index may name no local file.
    """
    index_scheme = scheme(index_url)
    path, query = split_query(index_url) if index_scheme else (index_url, "")
    if index_scheme in ("http", "https"):  # there, a query is a signature for the index alone
        query = ""

    def resolve(name: str, folder: str) -> str:
        kind = scheme(name)
        is_relative = not kind and not name.startswith("/")
        if is_relative and not index_scheme:
            joined = f"{folder}/{name}"
            return os.path.normpath(joined) if "./" in name and not scheme(folder) else joined
        if is_relative and index_scheme != "pipe" and "::" not in name:
            return f"{folder}/{name}{query}"
        if not index_scheme and kind in (None, "file"):
            return os.path.join("/", name.removeprefix("file://"))
        is_chain = "::" in name.rpartition("]")[2]  # outside an IPv6 address
        if kind != "pipe" and not is_chain and kind in (*_SAFE_SCHEMES, index_scheme):
            return name
        raise ShardError(
            f"{redact(index_url)} names {redact(name)}, which an index may not do. To read it, "
            "write the location yourself and pass the index as counts=."
        )

    folder = path.rpartition("/")[0]
    if base:
        folder = resolve(base, folder).removesuffix(query).rstrip("/")
    return lambda name: resolve(name, folder)
