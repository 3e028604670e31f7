"""Finds declared counts, in a file that the user names or in those beside the shards.

wids, open_clip and timm write one file for a folder. img2dataset and Energon write one for each
shard. The same files tell when a folder or a glob has found something other than one data set.
"""

import contextlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray_wds.base.errors import ShardError, listed, tidy
from ray_wds.shards.offsets_file import IDX_ROW, idx_beside, is_idx
from ray_wds.shards.readers import Shard, tar_reader
from ray_wds.source.count_formats import (
    MAX_COUNTS_FILE_BYTES,
    CountFile,
    Match,
    as_sample_count,
    for_look_up,
    parse_json,
    splits_in,
)
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import (
    as_file_path,
    file_name,
    has_neighbours,
    redact,
    scheme,
    split_query,
)
from ray_wds.storage.patterns import MAX_SHARDS, has_wildcard
from ray_wds.storage.storage import Storage
from ray_wds.storage.store import NoRanges

INDEX_NAME = "index.json"
UNFINISHED_NAME = "map_shards.unfinished"
_MANIFEST = "manifest.jsonl"
_MOST_MANIFEST_BYTES = 64 << 20  # a larger one lists samples, as NeMo's does
_TIMM_NAMES = ("_info.json", "info.json")
_FOLDER_FILES = (INDEX_NAME, "sizes.json", *_TIMM_NAMES, "wids-meta.json", _MANIFEST)
_COMMON_NAMES = (INDEX_NAME, "info.json", _MANIFEST)  # many tools write these, each in its own way
_NUMBERED = re.compile(r"(.*/\d+)\.tar")
_STATS = re.compile(r"(\d+)_stats\.json")  # img2dataset's, beside each tar
_ONLY_IN_VIDEO_STATS = ("failed_to_subsample", "bytes_downloaded")
_LAST_NUMBER = re.compile(r"(.*?)(\d+)\.t[^/]*")
_MISSES_TO_GIVE_UP = 3  # folders in a row without counts; each costs several requests
_SERIES_COMPARED = 3  # each costs a scan of one shard
_THREADS = 16  # for the files that each shard has of its own


def discover(urls: list[str], shards: list[int], storage: Storage) -> Iterator[Match]:
    """Look beside these shards for their counts."""
    folders: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for shard in shards:
        if has_neighbours(urls[shard]):
            folders[_folder_and_query(urls[shard])].append(shard)
    misses = 0
    for (folder, query), members in folders.items():
        member_urls = [urls[shard] for shard in members]
        found = _in_folder_file(folder, query, members, member_urls, storage.fetcher)
        found = found or _img2dataset(query, members, member_urls, storage.fetcher)
        found = found or _energon(members, member_urls, storage)
        yield from found
        misses = 0 if found else misses + 1
        if misses == _MISSES_TO_GIVE_UP:
            return


def _folder_and_query(url: str) -> tuple[str, str]:
    path, query = split_query(url) if "?" in url else (url, "")
    return path.rpartition("/")[0], query


def _folder_files(
    folder: str, query: str, fetcher: Fetcher, names: tuple[str, ...] = _FOLDER_FILES
) -> Iterator[tuple[str, str, Any]]:
    """Yield the name, location and JSON of each such file that exists. Invalid JSON is None."""
    for name in names:
        url, content = f"{folder}/{name}{query}", None
        if name == _MANIFEST:
            stat = fetcher.stat_if_present(url)
            if stat is None or (stat.size or 0) > _MOST_MANIFEST_BYTES:
                continue
        data = fetcher.read_if_present(url, MAX_COUNTS_FILE_BYTES)
        if data is not None:
            with contextlib.suppress(ShardError):
                content = parse_json(data, url)
            yield name, url, content


def _in_folder_file(
    folder: str, query: str, shards: list[int], urls: list[str], fetcher: Fetcher
) -> list[Match]:
    prefix = redact(folder) + "/"

    def name_here(entry: str) -> str:
        """An entry in another folder is another shard, whatever its file name."""
        if entry.startswith(prefix):
            return as_file_path(folder, entry.removeprefix(prefix))
        return entry.removeprefix("./")

    for name, url, content in _folder_files(folder, query, fetcher):
        try:
            declared = for_look_up(content, url, fetcher)
        except ShardError as error:
            if name not in _COMMON_NAMES:
                warnings.warn(tidy(f"{error} The shards are scanned instead."), stacklevel=1)
            continue
        matched, counts = declared.match(shards, list(map(file_name, urls)), name_here)
        if matched:
            return [(matched, counts)]
    return []


def _img2dataset(query: str, shards: list[int], urls: list[str], fetcher: Fetcher) -> list[Match]:
    """img2dataset writes 00000_stats.json beside 00000.tar.

    So does video2dataset, but it counts videos, and may cut each into any number of samples.
    """

    def read(url: str) -> tuple[str, int] | None:
        numbered = _NUMBERED.fullmatch(url.removesuffix(query))
        if not numbered:
            return None
        stats_url = f"{numbered[1]}_stats.json{query}"
        data = fetcher.read_if_present(stats_url, MAX_COUNTS_FILE_BYTES)
        with contextlib.suppress(ShardError, ValueError, KeyError, TypeError):
            stats = parse_json(data or b"", stats_url)
            if not any(key in stats for key in _ONLY_IN_VIDEO_STATS):
                return stats_url, as_sample_count(stats["successes"], url)
        return None

    return _from_own_files(read, shards, urls) if read(urls[0]) else []


def _energon(shards: list[int], urls: list[str], storage: Storage) -> list[Match]:
    """Energon writes 0.tar.idx beside 0.tar, and its length tells the count.

    A local shard is scanned all the same, which is cheap and checks it.
    """

    def read(url: str) -> tuple[str, int] | None:
        stat = storage.stat_if_present(idx_beside(url))
        return (idx_beside(url), stat.size // IDX_ROW.itemsize - 1) if stat and stat.size else None

    try:
        if not scheme(urls[0]) or not is_idx(idx_beside(urls[0]), storage):
            return []
    except NoRanges:
        return []
    return _from_own_files(read, shards, urls)


def _from_own_files(
    read: Callable[[str], tuple[str, int] | None], shards: list[int], urls: list[str]
) -> list[Match]:
    """`read` takes a shard's location, and gives the file that counts it, and the count."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return [
            ([shard], CountFile(redact(found[0]), counts=[found[1]], sizes=[0]))
            for shard, found in zip(shards, pool.map(read, urls), strict=True)
            if found
        ]


def check_listing(pattern: str, urls: list[str], storage: Storage, trust_counts: bool) -> None:
    """Refuse several splits, a tar for each field, and a folder that is only partly there."""
    if scheme(pattern) in ("pipe", "http", "https") or urls == [pattern]:  # nothing was listed
        return
    folder, query = _folder_and_query(urls[0])
    last_part = pattern.removesuffix(query).rstrip("/").rpartition("/")[2]
    is_folder = folder.rpartition("/")[2] in (last_part, last_part.rpartition("#")[2])
    is_folder = is_folder and folder == _folder_and_query(urls[-1])[0]
    if not (is_folder or has_wildcard(pattern)):
        return
    if storage.fetcher.stat_if_present(f"{folder}/{UNFINISHED_NAME}{query}"):
        raise ShardError(
            f"{redact(folder)} is the output of a map_shards that has not finished. Wait for it, "
            "or run it again, which does only the shards that are missing."
        )
    present = set(map(file_name, urls))
    _refuse_several_splits(folder, query, present, storage.fetcher)
    _refuse_a_tar_for_each_field(urls, storage)
    if is_folder and trust_counts:
        _refuse_missing_shards(folder, query, present, storage.fetcher)


def _split_names(content: Any) -> dict[str, set[str]]:
    """Return the shards' file names in each split of a timm file."""
    return {
        split: {str(name).removeprefix("./") for name in facts["filenames"]}
        for split, facts in splits_in(content).items()
        if isinstance(facts, dict) and isinstance(facts.get("filenames"), list)
    }


def _refuse_several_splits(folder: str, query: str, present: set[str], fetcher: Fetcher) -> None:
    for _, url, content in _folder_files(folder, query, fetcher, _TIMM_NAMES):
        shares = {split: names & present for split, names in _split_names(content).items()}
        mixed = [split for split, share in shares.items() if share]
        if mixed and set().union(*shares.values()) not in shares.values():  # no split has them all
            raise ShardError(
                f"The folder {redact(folder)} holds {len(mixed):,} splits: {listed(mixed, 20)}. "
                f"Name one, as in '{redact(url)}#{mixed[0]}'."
            )


def _refuse_missing_shards(folder: str, query: str, present: set[str], fetcher: Fetcher) -> None:
    declared = _declared_with(folder, query, present, fetcher)
    missing = sorted(declared - present)
    if 0 < len(missing) < len(declared):
        raise ShardError(
            f"{redact(folder)}/{missing[0]} does not exist ({len(missing):,} of the "
            f"{len(declared):,} shards that the folder's files declare are missing). Fetch what is "
            f"missing. To read only what is there, name '{redact(folder)}/*.tar'."
        )


def _declared_with(folder: str, query: str, present: set[str], fetcher: Fetcher) -> set[str]:
    """Return the shards that a folder's files declare, in the split of those `present`."""
    for _, url, content in _folder_files(folder, query, fetcher):
        with contextlib.suppress(ShardError):  # the search for counts reports it
            unsplit = {name.removeprefix("./") for name in for_look_up(content, url, fetcher).names}
            for names in _split_names(content).values() or [unsplit]:
                if not present.isdisjoint(names):
                    return {name for name in names if "/" not in name}
    total = (fetcher.read_if_present(f"{folder}/nshards.txt{query}", 1 << 20) or b"").strip()
    if total.isdigit() and int(total) <= MAX_SHARDS:  # clip-benchmark's
        return {f"{number}.tar" for number in range(int(total))}
    stats = () if scheme(folder) else map(_STATS.fullmatch, os.listdir(folder))
    return {f"{match[1]}.tar" for match in stats if match}


def _refuse_a_tar_for_each_field(urls: list[str], storage: Storage) -> None:
    """Such tars come in series that are numbered alike, as in Lhotse's Shar, and share keys."""
    series: dict[str, dict[str, str]] = {}
    for url in urls:
        numbered = _LAST_NUMBER.fullmatch(url)
        stem, number = (numbered[1], numbered[2]) if numbered else (url, "")
        series.setdefault(stem, {})[number] = url
    first, *others = series.values()
    alike = [each for each in others if each.keys() == first.keys()][:_SERIES_COMPARED]
    number, one = next(iter(first.items()))
    for other in (each[number] for each in alike):
        keys, fields = _keys_and_fields(one, storage)
        its_keys, its_fields = _keys_and_fields(other, storage)
        cuts = f"{one.rpartition('/')[0]}/cuts.{number}.jsonl.gz"
        if keys and keys == its_keys and (fields != its_fields or storage.stat_if_present(cuts)):
            raise ShardError(
                f"{redact(one)} and {redact(other)} hold the same keys, so each seems to have some "
                "fields of the same samples. Name the tars of one field. If they are different "
                "samples, give a list with a pattern for each kind."
            )


def _keys_and_fields(url: str, storage: Storage) -> tuple[set[str], set[str]]:
    """Return a shard's keys and fields, or none if it cannot be read."""
    with contextlib.suppress(ShardError), tar_reader(Shard(url, storage)).offsets() as offsets:
        offsets.load()
        samples = range(len(offsets))
        fields = {field for sample in samples for field in offsets.look_up(sample)[1]}
        return {offsets.look_up(sample)[0] for sample in samples}, fields
    return set(), set()
