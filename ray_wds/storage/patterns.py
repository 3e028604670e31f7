"""Turns what the user wrote (braces, globs, lists, folders) into the locations of shards."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable
from urllib.parse import unquote

from braceexpand import braceexpand

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.values import as_path
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import file_name, has_bare_login, redact, scheme, split_query

Shards = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
ByName = Callable[[str, Fetcher], list[str] | None]  # finds the shards of a data set or its split

MAX_SHARDS = 5_000_000  # in one pattern; more is a typing error that would fill the memory
COMPRESSED_SUFFIXES = (".gz", ".tgz", ".bz2", ".tbz2", ".xz", ".txz", ".zst", ".zstd", ".tzst")
_MAX_NAMES_LISTED = 1000
_SHARD_FILE = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2|txz|tzst)$", re.IGNORECASE)
_TABLE_FILE = re.compile(r"\.(parquet|jsonl?|ndjson|csv|tsv)(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
_SEPARATOR = re.compile(r"::(?![^\[\]]*\])")  # not the one in [::1]
_CHAIN_LINK = re.compile(r"(simple|file|block)cache|cached|(zip|tar|libarchive)://.*")
_FILE_PREFIX = re.compile(r"^file:(//(localhost(?=/))?)?", re.IGNORECASE)
_NAME_END = re.compile(r"/|(?=::)|\Z")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_ONE_RANGE = re.compile(r"([^{}\\]*)\{([0-9]+)\.\.([0-9]+)\}([^{}\\]*)")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


def absolute_patterns(shards: Shards) -> tuple[str, ...]:
    """Split lists, fill in variables and anchor paths, so that any process reads them alike."""
    items = [shards] if isinstance(shards, str | os.PathLike) else shards
    if not isinstance(items, Iterable):
        raise ConfigError(f"Shards must be a pattern, a path or a list of them, not {shards!r}.")
    patterns = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise ConfigError(f"A shard's location must be text or a path, not {item!r}.")
        for literal, rest in _split(os.fspath(item)):
            filled = literal + _VARIABLE.sub(_variable, rest)
            _refuse_bare_login(filled)
            patterns.append(absolute(as_path(f"The shard pattern {redact(rest)}", filled)))
    if not patterns:
        raise ConfigError("No shards were named. Give a pattern such as 'train-{000..099}.tar'.")
    return tuple(patterns)


def absolute(location: str) -> str:
    """Make a path or a file: URL an absolute path, and leave other URLs as they are."""
    kind = scheme(location)
    if kind == "file":
        location = unquote(_FILE_PREFIX.sub("", location))
    elif kind or location.startswith("{/") or (location.startswith("{") and scheme(location[1:])):
        return location
    return os.path.abspath(os.path.expanduser(location))


def expand(pattern: str, fetcher: Fetcher, by_name: ByName) -> list[str]:
    """List the shards of one absolute pattern. Only globs and folders touch the storage."""
    names = expand_braces(pattern)
    # A long range names files, not folders. Checking that for a million would take minutes.
    if len(names) > _MAX_NAMES_LISTED and not has_wildcard(pattern):
        return names
    return [url for name in names for url in _list(name, fetcher, by_name)]


def _split_literal(text: str) -> tuple[str, str]:
    """Split an absolute pattern after its longest beginning that exists, which is no pattern.

    So the name of the working or home folder needs no escaping, in any process that gets the text.
    """
    end = _literal_end(text, 0)
    return text[:end], text[end:]


def _literal_end(text: str, start: int) -> int:
    end = start
    if text.startswith("/", start):
        for name_end in _NAME_END.finditer(text, start):
            if os.path.exists(text[start : name_end.end()]):
                end = name_end.end()
            elif name_end[0] == "/":
                break
    return end


def _split(text: str) -> list[tuple[str, str]]:
    """Split a list at "::", but keep together what fsspec chains that way.

    Each part comes as its literal beginning and the rest.
    """
    if "::" not in text and "${" not in text and text == text.strip():
        return [("", text)] if text else []  # spares a long list of paths a look at each
    parts = []
    chain = ""
    start = 0
    while start <= len(text):
        literal_end = _literal_end(text, start)
        separator = _SEPARATOR.search(text, literal_end)
        end = separator.start() if separator else len(text)
        literal, rest = text[start:literal_end], text[literal_end:end]
        if literal:
            parts.append((chain + literal, rest.rstrip()))
            chain = ""
        elif _CHAIN_LINK.fullmatch(rest):
            chain += rest + "::"
        elif rest.strip():
            parts.append(("", (chain + rest).strip()))
            chain = ""
        start = end + len("::")
    return [*parts, ("", chain[:-2])] if chain else parts


def _refuse_bare_login(pattern: str) -> None:
    """As a path, it would show its password in every message."""
    if has_bare_login(pattern) and not os.path.exists(pattern.partition("/")[0]):
        raise ConfigError(
            f"{redact(pattern)} has a login but no scheme. Begin it with one, such as https://, "
            "or with ./ if it is a path."
        )


def _variable(match: re.Match[str]) -> str:
    name = f"WDS_{match[1]}"
    if name not in os.environ:
        raise ConfigError(f"The shard pattern uses {match[0]}, but {name} is not set.")
    return os.environ[name]


def expand_braces(pattern: str) -> list[str]:
    literal, rest = _split_literal(pattern)
    if "{" not in rest:
        return [pattern]
    too_many = ConfigError(
        f"{redact(pattern)} names over {MAX_SHARDS:,} shards. Check the ends of its ranges."
    )
    if any(abs(int(last) - int(first)) >= MAX_SHARDS for first, last in _RANGE.findall(rest)):
        raise too_many  # braceexpand would make the whole range before its first name
    plain = _ONE_RANGE.fullmatch(rest)
    if plain:  # for a million shards, this is seconds quicker than braceexpand
        head, first, last, tail = plain.groups()
        if len(first) == len(last) and first <= last:
            numbers = map(str, range(int(first), int(last) + 1))
            return [f"{literal}{head}{number.zfill(len(first))}{tail}" for number in numbers]
    try:
        names = [literal + name for name in itertools.islice(braceexpand(rest), MAX_SHARDS + 1)]
    except ValueError:
        raise ConfigError(f"{redact(pattern)} has a brace that is not closed or opened.") from None
    if len(names) > MAX_SHARDS:
        raise too_many
    return names


def has_wildcard(name: str) -> bool:
    kind = scheme(name)
    if kind in ("pipe", "http", "https"):
        return False
    if kind:
        return glob.has_magic(split_query(name)[0])
    return glob.has_magic(name) and glob.has_magic(_split_literal(name)[1])


def _list(name: str, fetcher: Fetcher, by_name: ByName) -> list[str]:
    """Return the shards of a folder or a glob in sorted order, and any other name as it is."""
    kind = scheme(name)
    path, query = split_query(name) if kind else (name, "")
    if kind in ("pipe", "http", "https") or (not kind and os.path.isfile(name)):
        return [name]
    if (named := by_name(name, fetcher)) is not None:
        return named
    if _is_folder(name, fetcher):
        found = list(filter(is_shard, _glob(path.rstrip("/") + "/*" + query, fetcher)))
        if not found:
            raise ShardError(
                f"The folder {redact(name)} holds no .tar shards. If they are in its subfolders, "
                "name a split, as in 'FOLDER#train', or use a pattern such as 'FOLDER/**/*.tar'."
            )
    elif has_wildcard(name):
        found = _glob(name, fetcher)
        # "data/*" also matches the counts and tables that tools leave beside their shards.
        found = [url for url in found if is_shard(url)] or found
        if not found:
            raise ShardError(f"The pattern {redact(name)} matches nothing.")
    else:
        return [name]
    return [url + query for url in sorted(found)]


def _is_folder(name: str, fetcher: Fetcher) -> bool:
    if not scheme(name):
        return os.path.isdir(name)
    path = split_query(name)[0]
    if glob.has_magic(path) or is_shard(path):
        return False
    return fetcher.is_folder(name)


def visible(names: Iterable[str]) -> list[str]:
    return [name for name in names if not (name.startswith(".") or "/." in name)]


def is_shard(url: str) -> bool:
    return bool(_SHARD_FILE.search(url))


def without_shard_suffix(name: str) -> str:
    return _SHARD_FILE.sub("", name)


def table_format(url: str) -> str | None:
    """Return "parquet", "csv" and so on, or None for a file that is no table."""
    suffix = _TABLE_FILE.search(file_name(url))
    return suffix[1].lower() if suffix else None


def _glob(pattern: str, fetcher: Fetcher) -> list[str]:
    if not scheme(pattern):
        folder, slash, name = pattern.rpartition("/")
        literal, rest = _split_literal(folder + slash)
        paths = glob.glob(glob.escape(literal) + rest + name, recursive=True)
        return list(filter(os.path.isfile, paths))
    path, query = split_query(pattern)
    parts = path.split("/")
    fixed = next(i for i, part in enumerate(parts) if glob.has_magic(part))
    folder = "/".join(parts[:fixed])
    wanted = "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in parts[fixed:])
    entries = fetcher.list(folder + query, recursive="/" in wanted or wanted == "**")
    names = [entry.name for entry in entries if not entry.name.endswith("/")]
    if visible([wanted]):  # as in a shell, a wildcard skips hidden names
        names = visible(names)
    from fsspec.utils import glob_translate

    return [f"{folder}/{name}" for name in filter(re.compile(glob_translate(wanted)).match, names)]
