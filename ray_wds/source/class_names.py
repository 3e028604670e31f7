"""The names of a data set's classes, from `pack`'s index or from a classnames.txt."""

import itertools
import json
import re
import unicodedata
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.source.count_files import INDEX_NAME
from ray_wds.source.count_formats import MAX_COUNTS_FILE_BYTES, is_count_file
from ray_wds.source.listing import Listing
from ray_wds.source.shard_list import Part, ShardList
from ray_wds.storage.locations import has_neighbours, redact, split_query

_MAX_INDEXES = 16  # that are read of one source; each costs a request
_ABOVE_THE_ROOT = re.compile(r".*:/?|hf://datasets/[^/]+")


def class_lists(shards: ShardList) -> dict[str, list[Any]]:
    """Return the class names of each index that has any, by the index's location.

    Where a join has replaced the labels, the shards' names for them no longer hold.
    """
    listings = [part.listing for part in shards.parts if not _has_new_labels(part)]
    return {url: names for each in listings for url, names in _lists_of(each).items()}


def _has_new_labels(part: Part) -> bool:
    return bool(part.sides and any("cls" in (side.fields or ()) for side in part.sides.all))


def _lists_of(listing: Listing) -> dict[str, list[Any]]:
    indexes = [pattern for pattern in listing.patterns if is_count_file(pattern)]
    folders = dict.fromkeys(map(_index_beside, listing.urls)) if not indexes else {}
    lists = {}
    for url in [*indexes, *filter(None, folders)][:_MAX_INDEXES]:
        data = listing.storage.fetcher.read_if_present(url, MAX_COUNTS_FILE_BYTES)
        if data is None or b'"classes"' not in data.replace(b"\0", b""):  # UTF-16 has those
            continue
        try:
            names = json.loads(data)["classes"]
        except (ValueError, LookupError, TypeError):  # many tools write an index.json
            continue
        if isinstance(names, list):
            lists[redact(url)] = names
    return lists or _in_text_files(listing)


def _in_text_files(listing: Listing) -> dict[str, list[Any]]:
    """clip-benchmark keeps a name on each line, in the folder above the splits."""
    lists = {}
    for index in [*filter(None, dict.fromkeys(map(_index_beside, listing.urls)))][:_MAX_INDEXES]:
        path, query = split_query(index)
        folders = (path.rsplit("/", levels)[0] for levels in (1, 2))
        for folder in itertools.filterfalse(_ABOVE_THE_ROOT.fullmatch, folders):
            url = f"{folder}/classnames.txt{query}"
            data = listing.storage.fetcher.read_if_present(url, MAX_COUNTS_FILE_BYTES)
            if data is not None:
                lists[redact(url)] = data.decode("utf-8-sig", "replace").rstrip().splitlines()
                break
    return lists


def agreed_classes(lists: dict[str, list[Any]]) -> list[Any]:
    """Return the longest list, or raise if any number means two classes."""
    if not lists:
        return []
    longest = max(lists, key=lambda place: len(lists[place]))
    for place, names in lists.items():
        for label, (name, other) in enumerate(zip(names, lists[longest], strict=False)):
            if normalized(name) != normalized(other):
                raise ConfigError(
                    f"The label {label} is the class {other!r} in {longest}, but {name!r} in "
                    f"{place}. Pack one of them again with --classes-from the other."
                )
    return lists[longest]


def normalized(name: Any) -> str:
    """macOS writes an accent as a character of its own, and other systems with its letter."""
    return unicodedata.normalize("NFC", str(name))


def _index_beside(url: str) -> str | None:
    path, query = split_query(url)
    return f"{path.rpartition('/')[0]}/{INDEX_NAME}{query}" if has_neighbours(url) else None
