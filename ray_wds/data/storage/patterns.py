"""Turns what the user wrote (braces, globs, lists, folders) into the locations of shards."""

import glob
import os
import re
from collections.abc import Iterable
from urllib.parse import unquote

from braceexpand import braceexpand

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.limits import MAX_SHARDS
from ray_wds.base.values import as_path
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import redact, scheme, split_query

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz", ".zst", ".zstd", ".tzst")
_MOST_NAMES_CHECKED = 1000
_SHARD_FILE = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2|txz|tzst)$", re.IGNORECASE)
_SEPARATOR = re.compile(r"::(?![^\[\]]*\])")  # not the one in [::1]
_CHAIN_LINK = re.compile(r"(simple|file|block)cache|cached|(zip|tar|libarchive)://.*")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_INNER_BRACES = re.compile(r"\{([^{}]*)\}")
_ONE_RANGE = re.compile(r"([^{}\\]*)\{([0-9]+)\.\.([0-9]+)\}([^{}\\]*)")
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?")


def absolute_patterns(shards: Shards) -> tuple[str, ...]:
    """Split lists, fill in variables and anchor paths, so that any process reads them alike."""
    items = [shards] if isinstance(shards, str | os.PathLike) else shards
    if not isinstance(items, Iterable):
        raise ConfigError(f"Shards must be a pattern, a path or a list of them, not {shards!r}.")
    patterns = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise ConfigError(f"A shard's location must be text or a path, not {item!r}.")
        for part in _split(os.fspath(item)):
            filled = _VARIABLE.sub(_variable, part.strip())
            patterns.append(absolute(as_path(f"The shard pattern {redact(part)}", filled)))
    if not patterns:
        raise ConfigError("No shards were named. Give a pattern such as 'train-{000..099}.tar'.")
    return tuple(patterns)


def absolute(location: str) -> str:
    """Make a path or a file:// URL an absolute path, and leave other URLs as they are."""
    kind = scheme(location)
    if kind == "file":
        location = unquote(location[len("file://") :].removeprefix("localhost"))
    elif kind or location.startswith("{/") or (location.startswith("{") and scheme(location[1:])):
        return location
    return os.path.abspath(os.path.expanduser(location))


def expand(pattern: str, fetcher: Fetcher) -> list[str]:
    """List the shards of one absolute pattern. Only globs and folders touch the storage."""
    literal = not scheme(pattern) and os.path.exists(pattern)
    names = [pattern] if literal else _expand_braces(pattern)
    # A long range names files, not folders. Checking that for a million would take minutes.
    if len(names) > _MOST_NAMES_CHECKED and not _has_wildcard(pattern):
        return names
    return [url for name in names for url in _list(name, fetcher)]


def _split(text: str) -> list[str]:
    """Split a list at "::", but keep together what fsspec chains that way."""
    parts: list[str] = []
    chain = ""
    for part in _SEPARATOR.split(text):
        if _CHAIN_LINK.fullmatch(part):
            chain += part + "::"
        elif part.strip():
            parts.append(chain + part)
            chain = ""
    return [*parts, chain[:-2]] if chain else parts


def _variable(match: re.Match[str]) -> str:
    name = f"WDS_{match[1]}"
    if name not in os.environ:
        raise ConfigError(f"The shard pattern uses {match[0]}, but {name} is not set.")
    return os.environ[name]


def _expand_braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    count = _count_names(pattern)
    if count > MAX_SHARDS:
        raise ConfigError(
            f"{redact(pattern)} names {count:,} shards, over the limit of {MAX_SHARDS:,}. "
            "Check the ends of its ranges."
        )
    plain = _ONE_RANGE.fullmatch(pattern)
    if plain:  # for a million shards, this is seconds quicker than braceexpand
        head, first, last, tail = plain.groups()
        if len(first) == len(last) and first <= last:
            numbers = map(str, range(int(first), int(last) + 1))
            return [f"{head}{number.zfill(len(first))}{tail}" for number in numbers]
    try:
        return list(braceexpand(pattern))
    except ValueError:
        raise ConfigError(f"{redact(pattern)} has a brace that is not closed or opened.") from None


def _count_names(pattern: str) -> int:
    """Count a pattern's names without making them.

    Each group in braces, the innermost first, is replaced by its number of names between two NULs.
    """

    def product(text: str) -> int:
        total = 1
        for number in text.split("\0")[1::2]:
            total *= int(number)
        return total

    def fold(group: re.Match[str]) -> str:
        span = _RANGE.fullmatch(group[1])
        if span:
            first, last = (ord(end) if end.isalpha() else int(end) for end in span.group(1, 2))
            return f"\0{abs(last - first) // max(1, int(span[3] or 1)) + 1}\0"
        return f"\0{sum(map(product, group[1].split(',')))}\0"

    folded = 1
    while folded:
        pattern, folded = _INNER_BRACES.subn(fold, pattern)
    return product(pattern)


def _has_wildcard(name: str) -> bool:
    kind = scheme(name)
    if kind in ("pipe", "http", "https"):
        return False
    return glob.has_magic(split_query(name)[0] if kind else name)


def _list(name: str, fetcher: Fetcher) -> list[str]:
    kind = scheme(name)
    path, query = split_query(name) if kind else (name, "")
    if kind in ("pipe", "http", "https") or (not kind and os.path.isfile(name)):
        return [name]
    if _is_folder(name, fetcher):
        folder = path if kind else glob.escape(path)
        found = list(filter(_is_shard, _glob(folder.rstrip("/") + "/*" + query, fetcher)))
        if not found:
            raise ShardError(
                f"The folder {redact(name)} holds no .tar shards. If they are in its subfolders, "
                "use a pattern such as 'FOLDER/**/*.tar'."
            )
    elif _has_wildcard(name):
        found = _glob(name, fetcher)
        # "data/*" also matches the counts and tables that tools leave beside their shards.
        found = [url for url in found if _is_shard(url)] or found
        if not found:
            raise ShardError(f"The pattern {redact(name)} matches nothing.")
    else:
        return [name]
    return [url + query for url in sorted(found)]


def _is_folder(name: str, fetcher: Fetcher) -> bool:
    if not scheme(name):
        return os.path.isdir(name)
    path = split_query(name)[0]
    if glob.has_magic(path) or _is_shard(path):
        return False
    from ray_wds.data.storage.stores.object_store import ObjectStore

    return fetcher.retry(name, ObjectStore(name, fetcher.timeout_s).is_folder)


def _is_shard(url: str) -> bool:
    return bool(_SHARD_FILE.search(url))


def _glob(pattern: str, fetcher: Fetcher) -> list[str]:
    if not scheme(pattern):
        return [path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path)]
    from ray_wds.data.storage.stores.object_store import ObjectStore

    return fetcher.retry(pattern, ObjectStore(pattern, fetcher.timeout_s).glob)
