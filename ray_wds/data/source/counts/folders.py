"""Checks a folder that was named as a whole against what the files in it declare."""

import os
import re

from ray_wds.base.errors import ShardError
from ray_wds.data.source.counts import count_files, splits
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import file_name, redact, scheme, split_query

_STATS = re.compile(r"(\d+)_stats\.json")  # img2dataset's, beside each tar


def check_folder(pattern: str, urls: list[str], fetcher: Fetcher, trust_counts: bool) -> None:
    """Refuse a folder of several splits, or one that was only partly copied."""
    if scheme(pattern) in ("pipe", "http", "https"):  # these have no folders
        return
    path, query = split_query(urls[0]) if scheme(urls[0]) else (urls[0], "")
    folder = path.rpartition("/")[0]
    last_part = pattern.removesuffix(query).rstrip("/").rpartition("/")[2]
    if last_part != folder.rpartition("/")[2] or urls[0] == pattern:
        return
    splits.check_folder(folder, query, urls, fetcher)
    if not trust_counts:
        return
    present = set(map(file_name, urls))
    declared = count_files.declared_with(folder, query, present, fetcher) or _with_stats(folder)
    missing = sorted(set(declared) - present)
    if missing and len(missing) < len(declared):
        raise ShardError(
            f"{redact(folder)}/{missing[0]} does not exist ({len(missing):,} of the "
            f"{len(declared):,} shards that the folder's files declare are missing). Fetch what is "
            f"missing. To read only what is there, name '{redact(folder)}/*.tar'."
        )


def _with_stats(folder: str) -> list[str]:
    matches = () if scheme(folder) else map(_STATS.fullmatch, os.listdir(folder))
    return [f"{match[1]}.tar" for match in matches if match]
