"""Parses the files that declare counts: those of wids, timm, open_clip and open_lm."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from ray_wds.base.errors import ConfigError, ShardError, listed, shortened
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import as_location_part, has_neighbours, redact, scheme, split_query
from ray_wds.storage.patterns import COMPRESSED_SUFFIXES, MAX_SHARDS

UNPACKED_SIZE = "unpacked_size"  # our addition to a wids entry, whose `filesize` is as stored
OFFSETS = "offsets"  # another: the index names a file, and an entry its shard's place there

# These bound what a foreign index can make us fetch. All lie far above real use.
MAX_COUNTS_FILE_BYTES = 1 << 30
MAX_NESTED_INDEXES = 10_000  # files that one wids index includes, at any depth
MAX_INDEX_DEPTH = 16
_MAX_SAMPLES = 1 << 40  # in one shard
_MAX_BYTES = 1 << 60

_WITH_SPLIT = re.compile(r"(.*\.json(?:\?[^#]*)?)#([^/?#]*)(\?.*)?")
_SAFE_SCHEMES = ("http", "https", "s3", "gs", "gcs", "az")


@dataclass(frozen=True)
class OffsetsFile:
    """The file of offsets that an index names."""

    url: str
    size: int
    format: int


@dataclass
class CountFile:
    """Shards' names or locations, with their counts and, where known, their unpacked sizes."""

    origin: str
    names: list[str] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # in bytes; 0 where not known
    offsets_files: list[OffsetsFile | None] = field(default_factory=list)
    offsets_at: list[int] = field(default_factory=list)  # in those files; 0 for a shard with none

    def add(
        self, name: Any, count: Any, size: int = 0, offsets: OffsetsFile | None = None, at: int = 0
    ) -> None:
        if not isinstance(name, str) or not name.isprintable():
            _check_name(name)
        if type(count) is not int or not 0 <= count < _MAX_SAMPLES:
            count = as_sample_count(count, name)
        self.counts.append(count)
        self.names.append(name)
        self.sizes.append(size)
        self.offsets_files.append(offsets)
        self.offsets_at.append(at)

    def match(self, shards: list[int], names: list[str], key: Callable[[str], str]) -> "Match":
        """Look shards up by file name. `key` makes a file name of a declared name."""
        if names == self.names:  # the usual case, and seconds quicker for a million shards
            return shards, self
        rows: dict[str, int] = {}
        counts, sizes, ambiguous, shared = self.counts, self.sizes, [], set()
        for row, name in enumerate(map(key, self.names)):
            first = rows.setdefault(name, row)
            if first != row and (counts[first], sizes[first]) != (counts[row], sizes[row]):
                ambiguous.append(name)
            elif first != row:  # the count is the same, but the offsets are another shard's
                shared.add(first)
        for name in ambiguous:  # the file lists several shards of this name
            rows.pop(name, None)
        found = list(map(rows.get, names))
        known = [row for row in found if row is not None]
        matched = [shard for shard, row in zip(shards, found, strict=True) if row is not None]
        return matched, CountFile(
            self.origin,
            counts=[counts[row] for row in known],
            sizes=[sizes[row] for row in known],
            offsets_files=[None if row in shared else self.offsets_files[row] for row in known],
            offsets_at=[self.offsets_at[row] for row in known],
        )


Match = tuple[list[int], CountFile]  # some of a listing's shards, and what a file declares of each


def is_count_file(url: str) -> bool:
    """Tell whether a location names a file that lists shards, or a split in one."""
    return split_query(_without_split(url)[0])[0].endswith((".json", ".jsonl"))


def _without_split(url: str) -> tuple[str, str | None]:
    """Cut `_info.json#validation` into the file's location and the split, if there is one."""
    found = _WITH_SPLIT.fullmatch(url) if "#" in url else None
    if found is None or (not scheme(url) and os.path.exists(url)):
        return url, None
    return found[1] + (found[3] or ""), found[2]


def load(url: str, fetcher: Fetcher, *, locate: bool = False) -> CountFile:
    """Read a file that the user named. `locate` turns its names into locations."""
    url, split = _without_split(url)
    content = parse_json(read_named(url, fetcher), url)
    if split is not None and not splits_in(content):
        raise ShardError(f"{redact(url)} has no splits. Name it without '#{split}'.")
    if _is_wids_index(content):
        return _WidsReader(url, fetcher, locate=locate, same_folder_only=False).read(content)
    declared = _parse_flat(content, url, split, only_one=locate)
    if locate:
        file = Locator(url)
        declared.names = [file.locate(name, file.folder) for name in declared.names]
    return declared


def for_look_up(content: Any, url: str, fetcher: Fetcher) -> CountFile:
    """Read content that the user did not name as a file, so nothing far away is fetched for it."""
    if _is_wids_index(content):
        return _WidsReader(url, fetcher, locate=False, same_folder_only=True).read(content)
    return _parse_flat(content, url, split=None, only_one=False)


def splits_in(content: Any) -> dict[str, Any]:
    """Return the splits of a timm file by name, and none for any other content."""
    splits = content.get("splits") if isinstance(content, dict) else None
    return splits if isinstance(splits, dict) else {}


def _parse_flat(content: Any, url: str, split: str | None, only_one: bool) -> CountFile:
    """Read open_clip's counts by name, or timm's splits: the named one, or else all."""
    declared, splits = CountFile(redact(url)), splits_in(content)
    if split is not None and split not in splits:
        raise ShardError(
            f"{redact(url)} has no split {split!r}. Choose from: {listed(splits, 20)}."
        )
    if split is None and only_one and len(splits) > 1:
        raise ShardError(
            f"{redact(url)} has {len(splits):,} splits: {listed(splits, 20)}. "
            f"Name one, as in '{redact(url)}#{next(iter(splits))}'."
        )
    with _as_format_error(declared.origin):
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        if not splits:
            for name, count in content.items():
                declared.add(name, count)
        for each in splits.values() if split is None else [splits[split]]:
            for name, count in zip(each["filenames"], each["shard_lengths"], strict=True):
                declared.add(name, count)
    return declared


def parse_json(data: bytes, url: str) -> Any:
    """A manifest of open_lm or VLA Foundry, with a line for each shard, gives counts by name."""
    try:
        if not split_query(url)[0].endswith(".jsonl"):
            return json.loads(data)
        with _as_format_error(redact(url)):
            rows = [json.loads(line) for line in data.splitlines() if line.strip()]
            return {
                f"{row['shard'].removesuffix('.tar')}.tar": row["num_sequences"] for row in rows
            }
    except (ValueError, RecursionError) as error:
        raise ShardError(f"{redact(url)} is not valid JSON: {error}.") from None


@contextlib.contextmanager
def _as_format_error(origin: str) -> Iterator[None]:
    """Turn what content of the wrong shape raises into a `ShardError` that names its file."""
    try:
        yield
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ShardError(
            f"{origin} is not a wids index, a sizes.json, an _info.json or a manifest: {cause}."
        ) from None


def _check_name(name: Any) -> str:
    """Refuse what no file system could be asked for."""
    with contextlib.suppress(UnicodeError):
        if isinstance(name, str) and b"\0" not in os.fsencode(name):
            return name
    raise ValueError(f"{shortened(repr(name), 80)} is not a file's name")


def as_sample_count(value: Any, shard: str) -> int:
    try:
        count = int(value)
        is_whole = isinstance(value, str) or (count == value and not isinstance(value, bool))
        if is_whole and 0 <= count < _MAX_SAMPLES:
            return count
    except (OverflowError, TypeError, ValueError):
        pass
    shown = shortened(repr(value), 80)
    raise ValueError(f"{redact(shard)} has {shown}, which is not a count of samples")


def _unpacked_size(entry: dict[str, Any]) -> int:
    """Return the bytes that a shard takes in the cache, or 0 if its entry does not tell."""
    size = entry.get(UNPACKED_SIZE)
    if size is None:
        size = entry.get("filesize")
        if size is None or str(entry["url"]).endswith(COMPRESSED_SUFFIXES):
            return 0
    try:
        size = int(size)
    except (OverflowError, TypeError, ValueError):
        return 0
    return size if 0 < size < _MAX_BYTES else 0


def _is_wids_index(content: Any) -> bool:
    return isinstance(content, dict) and ("shardlist" in content or "datasets" in content)


def read_named(url: str, fetcher: Fetcher, limit: int = MAX_COUNTS_FILE_BYTES) -> bytes:
    """Read a file that has to exist."""
    data = fetcher.read_if_present(url, limit)
    if data is None:
        fetcher.stat(url)  # raises, with the store's own reason
    return data or b""


class Locator:
    """Turns the names in one file into locations.

    The names are untrusted: they may run no command, and a fetched file may name no local one.

    Attributes:
        folder: Where the file is.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._scheme = scheme(url)
        path, query = split_query(url)
        self._query = query if has_neighbours(url) else ""
        self.folder = path.rpartition("/")[0]

    def locate(self, name: str, folder: str) -> str:
        is_bare = ":" not in name and "/" not in name and name not in (".", "..")
        if is_bare and not self._scheme:  # the usual case, which may come a million times
            return f"{folder}/{name}"
        kind = scheme(name)
        is_relative = not kind and not name.startswith("/")
        if is_relative and not self._scheme:
            return _join(folder, name)
        if is_relative and self._scheme != "pipe" and "::" not in name:
            return _join(folder, name) + self._query
        if not self._scheme and kind in (None, "file"):
            return os.path.join("/", re.sub(r"(?i)^file:(//)?", "", name))
        is_chain = "::" in name.rpartition("]")[2]  # outside an IPv6 address
        leaks_token = kind in ("gs", "gcs", "az") and "endpoint_override" in unquote(name)
        is_safe = kind != "pipe" and kind in (*_SAFE_SCHEMES, self._scheme)
        if is_safe and not (is_chain or leaks_token):
            return name
        raise ShardError(
            f"{redact(self.url)} names {redact(name)}, which an index may not do. To read it, "
            "write the location yourself and pass the index as counts=."
        )

    def locate_folder(self, name: str, folder: str) -> str:
        return self.locate(name, folder).removesuffix(self._query).rstrip("/")


class _WidsReader:
    """Gathers the shards of one index as wids does: its own, and then its nested `datasets`'.

    Args:
        locate: Whether to turn the names into locations. Otherwise they only serve to look counts
            up: the outermost stay as written, and the nested ones get their folder.
        same_folder_only: Pass over the nested indexes that are not in the outermost one's folder.
    """

    def __init__(self, url: str, fetcher: Fetcher, *, locate: bool, same_folder_only: bool) -> None:
        self._url, self._fetcher = url, fetcher
        self._locate, self._same_folder_only = locate, same_folder_only
        self._declared = CountFile(redact(url))
        self._files_left = MAX_NESTED_INDEXES

    def read(self, content: Any) -> CountFile:
        file = Locator(self._url)
        if not self._locate:  # a copy of a data set keeps the `base` of its original
            content = {key: value for key, value in content.items() if key != "base"}
        self._add(content, file, file.folder if self._locate else "", depth=1)
        return self._declared

    def _add(self, part: Any, file: Locator, folder: str, depth: int) -> None:
        """Add a data set that is written in `file`, and whose relative names start at `folder`."""
        if depth > MAX_INDEX_DEPTH:  # as when an index includes itself
            raise self._over_limit(f"{MAX_INDEX_DEPTH} levels of datasets")
        with _as_format_error(redact(file.url)):
            if not _is_wids_index(part):
                raise ValueError("a data set has no shardlist")
            if part.get("base"):
                base = _check_name(part["base"])
                inside = file.locate_folder if self._locate else _in_folder
                folder = inside(base, folder)
            self._add_shards(part.get("shardlist", []), _offsets_file(part, file), file, folder)
            nested = part.get("datasets", [])
            if not isinstance(nested, list):
                raise ValueError("its datasets are not a list")
            for each in nested:
                if "source_url" in each:
                    url = file.locate(_check_name(each["source_url"]), file.folder)
                    self._add_file(url, depth + 1)
                else:
                    self._add(each, file, folder, depth + 1)
                if len(self._declared.names) > MAX_SHARDS:
                    raise self._over_limit(f"{MAX_SHARDS:,} shards")

    def _add_file(self, url: str, depth: int) -> None:
        file = Locator(url)
        if self._same_folder_only and file.folder != Locator(self._url).folder:
            return
        self._files_left -= 1
        if self._files_left < 0:
            raise self._over_limit(f"{MAX_NESTED_INDEXES:,} nested indexes")
        self._add(parse_json(read_named(url, self._fetcher), url), file, file.folder, depth)

    def _add_shards(
        self, entries: Any, offsets: OffsetsFile | None, file: Locator, folder: str
    ) -> None:
        if not isinstance(entries, list):
            raise ValueError("its shardlist is not a list")
        names, first = self._declared.names, len(self._declared.names)
        for entry in entries:
            at = entry.get(OFFSETS, 0) if offsets else 0
            if type(at) is not int or not 0 <= at < _MAX_BYTES:
                raise ValueError(f"{shortened(repr(at), 80)} is not a place in the offsets")
            self._declared.add(entry["url"], entry["nsamples"], _unpacked_size(entry), offsets, at)
        if self._locate and offsets and scheme(folder):  # ours, whose names are not escaped
            names[first:] = (n if scheme(n) else as_location_part(folder, n) for n in names[first:])
        if self._locate or folder:
            inside = file.locate if self._locate else _in_folder
            names[first:] = (inside(name, folder) for name in names[first:])

    def _over_limit(self, limit: str) -> ShardError:
        return ShardError(
            f"{redact(self._url)} is over the limit of {limit}. List the shards in one shardlist."
        )


def _offsets_file(part: Any, file: Locator) -> OffsetsFile | None:
    """Return the offsets that an index names. They lie beside it, so a bare dict has none."""
    about = part.get(OFFSETS)
    if not isinstance(about, dict) or "/" not in file.url or scheme(file.url) == "pipe":
        return None
    name = _check_name(about["url"])
    if "/" in name or scheme(name):
        raise ValueError("its offsets are not in a file beside it")
    name = as_location_part(file.url, name)
    return OffsetsFile(file.locate(name, file.folder), int(about["filesize"]), int(about["format"]))


def _in_folder(name: str, folder: str) -> str:
    """Put a relative name into a folder, if there is one."""
    is_relative = not scheme(name) and not name.startswith("/")
    return _join(folder.rstrip("/"), name) if folder and is_relative else name


def _join(folder: str, name: str) -> str:
    """Join and resolve "." and "..", which an object store would take for names."""
    joined = f"{folder}/{name}"
    if "./" not in name and not name.endswith("."):
        return joined
    if not scheme(folder):
        inner, name = os.path.split(joined)
        return os.path.normpath(os.path.join(_resolved(inner), name))
    kind, _, rest = joined.partition("://")
    host, _, rest = rest.partition("/")
    path, mark, query = rest.partition("?")
    return f"{kind}://{host}{posixpath.normpath('/' + path)}{mark}{query}"


def _resolved(folder: str) -> str:
    """Behind a link, ".." is read as it is written, or if nothing is there, as the system does."""
    written = os.path.normpath(folder)
    is_elsewhere = not os.path.exists(written) and os.path.exists(folder)
    return os.path.realpath(folder) if is_elsewhere else written


def name_from(url: str, file: str) -> str:
    """Name a shard as a file that lists it should: relative to its own folder where it can be."""
    if not scheme(file):
        return url if scheme(url) else _relative_name(url, os.path.dirname(file))
    if not scheme(url):
        raise ConfigError(f"{redact(file)} is in a store, so it cannot name the local shard {url}.")
    (path, query), (its_path, its_query) = split_query(url), split_query(file)
    folder = its_path.rpartition("/")[0] + "/"
    if query == its_query and path.startswith(folder):
        return path.removeprefix(folder)
    is_same_bucket = query == its_query and path.split("/")[:3] == folder.split("/")[:3]
    if is_same_bucket and redact(url) != url:  # so it gets the file's login and query again
        return posixpath.relpath(f"/{path}", f"/{folder}")
    return url


def _relative_name(path: str, folder: str) -> str:
    """Name a shard so that it can move with a folder, unless ".." would have two meanings."""
    name = os.path.relpath(path, folder)
    if not name.startswith("../"):
        return name
    return name if os.path.realpath(f"{folder}/{name}") == os.path.realpath(path) else path
