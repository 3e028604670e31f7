"""The folder that `map_shards` fills, and how a later run knows what is finished there.

map_shards.unfinished   says what is being made. While it is there, the folder cannot be read
.map_shards/*.record    a finished shard's record, with its part of the index
NAME.tar                appears whole, after its record
index.json              comes last, and then the first two go
"""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack

from ray_wds.base.errors import ConfigError, listed
from ray_wds.base.locks import Handle
from ray_wds.base.scratch import Scratch
from ray_wds.plan.state import Content
from ray_wds.shards.offsets import Summary
from ray_wds.source.count_files import INDEX_NAME, UNFINISHED_NAME
from ray_wds.source.count_formats import MAX_COUNTS_FILE_BYTES
from ray_wds.source.index_writer import IndexEntry, offsets_beside, write_index
from ray_wds.source.listing import Listing
from ray_wds.source.shard_list import ShardList
from ray_wds.source.shard_writer import publish
from ray_wds.source.work import for_each_shard
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import digest, file_name, redact, scheme, split_query
from ray_wds.storage.patterns import is_shard, visible, without_shard_suffix
from ray_wds.storage.storage import Storage

_RECORDS = ".map_shards"
_MADE_BY = {"made_by": "map_shards"}  # in the index


class Tally(NamedTuple):
    """What became of one input shard's samples."""

    seen: int
    skip_reasons: list[str]


class MapOutput:
    """Names the output's files. It pickles, for the workers to `store` shards with."""

    def __init__(self, folder: str, shards: ShardList) -> None:
        path, self._query = split_query(folder)
        self._path, self._run = path.rstrip("/"), uuid.uuid4().hex
        self._patience = shards.storage.fetcher.timeout_s, shards.storage.fetcher.retries
        self.folder, self.index = folder, self._url(INDEX_NAME)
        self.names = _names_for(shards.urls)

    def __str__(self) -> str:
        return redact(self.folder)

    # The side of the process that was called

    def begin(
        self, shards: ShardList, function: str, overwrite: bool, allow_changed_function: bool
    ) -> dict[int, Tally]:
        """Claim the folder for this work, and return the shards that an earlier run has finished.

        `function` is a digest of all that the results depend on, beside the shards.
        """
        earlier, index = self._json(UNFINISHED_NAME), self._json(INDEX_NAME)
        present = set(filter(is_shard, visible(self._list(self.folder))))
        own = self._own_among(present, earlier, index)
        if own:
            self._refuse_as_input(shards)
        job = {
            "source": _source_digest(shards),
            "function": function,
            **shards.content.sample(patient=True).dump(),
        }
        if not overwrite and earlier is None and index is not None:
            raise ConfigError(
                f"{self} holds a finished output. Read it with DataSource, or make it anew with "
                "overwrite=True (--overwrite)."
            )
        if not overwrite and own and earlier is not None:
            self._check_is_same(job, earlier, allow_changed_function)
        else:  # If this is cut short, what is left is known as ours, and as nobody's work.
            self._write_json(UNFINISHED_NAME, {"shards": sorted(own)})
            self._remove_records(set(), shards.storage)
            self._delete([self._url(name) for name in own], shards.storage)
            own = set()
        self._write_json(UNFINISHED_NAME, job | {"run": self._run, "shards": self.names})
        self._delete([self.index, offsets_beside(self.index)], shards.storage)
        return self._finished(own, shards.storage)

    def discard(self, numbers: list[int], storage: Storage) -> None:
        """Remove shards that are to be made again, so that none meets its successor's record."""
        self._delete([self._url(self.names[number]) for number in numbers], storage)

    def finish(self, storage: Storage) -> None:
        urls = list(map(self._url, self.names))
        entries = for_each_shard("Indexing", urls, storage, lambda _, n: self._record(n)[0])
        write_index(self.index, entries, _MADE_BY, self._fetcher)
        self._fetcher.delete(self._url(UNFINISHED_NAME))
        self._remove_records(set(), storage)

    # A worker's side

    def check_is_shared(self, where: str) -> None:
        if (self._json(UNFINISHED_NAME) or {}).get("run") != self._run:
            raise ConfigError(
                f"A worker on {where} does not see the {self} that this program sees, so its "
                "shards would be lost. Write to a bucket, or to a folder that all nodes share."
            )

    @contextlib.contextmanager
    def draft(self) -> Iterator[str]:
        """Yield the path at which to write a shard."""
        if scheme(self.folder):
            with Scratch.new() as scratch:
                yield f"{scratch}/shard"
            return
        os.makedirs(self._url(_RECORDS), exist_ok=True)
        yield self._url(f"{_RECORDS}/{uuid.uuid4().hex}.draft")

    def store(self, number: int, draft: str, tally: Tally) -> None:
        url = self._url(self.names[number])
        entry = IndexEntry.of_plain_file(draft, url)
        record = [entry.summary, entry.section, tally]
        self._write(f"{_RECORDS}/{self._record_name(number)}", msgpack.packb(record))
        publish(draft, url, self._fetcher)

    def _own_among(self, present: set[str], earlier: Any, index: Any) -> set[str]:
        """Return the shards that `map_shards` has put there. Any others would be read with them."""
        is_ours = index is not None and _MADE_BY.items() <= index.items()
        own = {entry["url"] for entry in index["shardlist"]} if is_ours else set()
        others = sorted(present - own - set((earlier or {}).get("shards", ())))
        if others or (index is not None and not is_ours):
            raise ConfigError(
                f"{self} holds {listed(others or [INDEX_NAME], 3)}, which map_shards did not write "
                "and will not remove. Name a new folder for the output."
            )
        return present

    def _refuse_as_input(self, shards: ShardList) -> None:
        def place(url: str) -> str:
            return redact(url) if scheme(url) else os.path.realpath(url)

        folder = place(self.folder).rstrip("/")
        for url in (url for listing in inputs_of(shards) for url in listing.urls):
            if place(url).rpartition("/")[0] == folder:
                raise ConfigError(
                    f"The output {self} holds the input {redact(url)}. Name another folder."
                )

    def _check_is_same(self, job: dict[str, str], earlier: Any, any_function: bool) -> None:
        anew = "start over with overwrite=True (--overwrite)"
        if job["source"] != earlier.get("source") or _differ(job, earlier):
            raise ConfigError(
                f"{self} holds the unfinished output of other shards, or of another selection. "
                f"Name another folder, or {anew}."
            )
        if job["function"] != earlier["function"] and not any_function:
            raise ConfigError(
                f"{self} was begun with another function: its code, a value that it uses, or the "
                "seed has changed. If the finished shards are still right, keep them with "
                f"allow_changed_function=True (--allow-changed-function). Otherwise {anew}."
            )

    def _finished(self, present: set[str], storage: Storage) -> dict[int, Tally]:
        recorded = set(self._list(self._url(_RECORDS)))
        numbers = [n for n, name in enumerate(self.names) if name in present]
        urls = [self._url(self.names[number]) for number in numbers]

        def tally_if_whole(_: Storage, at: int) -> Tally | None:
            """A machine that lost its power may have kept a file's name and not its content."""
            if self._record_name(numbers[at]) in recorded:
                with contextlib.suppress(ValueError):
                    entry, tally = self._record(numbers[at])
                    if entry.stored_size == self._fetcher.stat(urls[at]).size:
                        return tally
            return None

        tallies = for_each_shard("Checking", urls, storage, tally_if_whole)
        finished = {number: tally for number, tally in zip(numbers, tallies, strict=True) if tally}
        self.discard([number for number in numbers if number not in finished], storage)
        self._remove_records(set(map(self._record_name, finished)), storage)
        return finished

    def _record(self, number: int) -> tuple[IndexEntry, Tally]:
        fetcher, url = self._fetcher, self._url(f"{_RECORDS}/{self._record_name(number)}")
        facts, section, tally = msgpack.unpackb(b"".join(fetcher.chunks(url, fetcher.stat(url))))
        summary = Summary(*facts)
        entry = IndexEntry(self._url(self.names[number]), summary, summary.tar_bytes, section)
        return entry, Tally(*tally)

    def _record_name(self, number: int) -> str:
        return f"{self.names[number]}.record"

    def _remove_records(self, but: set[str], storage: Storage) -> None:
        """This also removes the drafts of workers that were killed."""
        names = [name for name in self._list(self._url(_RECORDS)) if name not in but]
        self._delete([self._url(f"{_RECORDS}/{name}") for name in names], storage)
        if not scheme(self.folder):
            with contextlib.suppress(OSError):
                os.rmdir(self._url(_RECORDS))

    def _delete(self, urls: list[str], storage: Storage) -> None:
        list(for_each_shard("Removing", urls, storage, lambda _, n: self._fetcher.delete(urls[n])))

    def _list(self, folder: str) -> list[str]:
        return [entry.name for entry in self._fetcher.list(folder, recursive=False)]

    def _json(self, name: str) -> dict[str, Any] | None:
        """What is there and is not ours counts as empty."""
        data = self._fetcher.read_if_present(self._url(name), MAX_COUNTS_FILE_BYTES)
        try:
            return None if data is None else dict(json.loads(data))
        except (TypeError, ValueError):
            return {}

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, json.dumps(content).encode())

    def _write(self, name: str, data: bytes) -> None:
        with Handle.in_memory([data]) as file:
            self._fetcher.write(self._url(name), file)

    def _url(self, name: str) -> str:
        return f"{self._path}/{name}{self._query}"

    @property
    def _fetcher(self) -> Fetcher:
        return Fetcher(*self._patience)


def inputs_of(shards: ShardList) -> list[Listing]:
    """Return the listings of a source's own shards and of its sides."""
    sides = (side for part in shards.parts if part.sides for side in part.sides.all[1:])
    return [*shards.listings, *(side.listing for side in sides)]


def _source_digest(shards: ShardList) -> str:
    """A fingerprint leaves out what does not alter the order, but the function sees that too."""
    fingerprint = shards.names_fingerprint if shards.is_whole else shards.fingerprint
    asked = {(part.label, part.sides and part.sides.identity): None for part in shards.parts}
    return digest(f"{fingerprint} {list(asked)}")


def _names_for(urls: list[str]) -> list[str]:
    """An output is a plain tar, so that it can be read by range: `a.tar.gz` gives `a.tar`."""
    inputs: dict[str, str] = {}
    for url in urls:
        name = f"{without_shard_suffix(file_name(url))}.tar"
        if name in inputs:
            raise ConfigError(
                f"{redact(inputs[name])} and {redact(url)} would both give the output {name}. "
                "Map each set of shards to a folder of its own, and add the results."
            )
        if name.startswith(".") or "/" in name:
            raise ConfigError(f"{redact(url)} has no file name that its output could take.")
        inputs[name] = url
    return list(inputs)


def _differ(job: dict[str, str], earlier: dict[str, Any]) -> bool:
    ours, theirs = Content.parse(job), Content.parse(earlier)
    return bool(
        ours.other_marks(theirs) or ours.has_other_sizes(theirs) or ours.has_other_queries(theirs)
    )
