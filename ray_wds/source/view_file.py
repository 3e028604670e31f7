"""A view in a file, so that a large job computes it once. Released formats must stay readable."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.locks import Handle
from ray_wds.base.values import as_path
from ray_wds.plan.state import Content
from ray_wds.source.content import UNKNOWN, ContentSampler, mark_of
from ray_wds.source.count_formats import Locator, name_from, read_named
from ray_wds.source.joins import Join, Only
from ray_wds.source.listing import Listing
from ray_wds.source.work import for_each_shard
from ray_wds.storage.fetcher import Fetcher
from ray_wds.storage.locations import VIEW_SUFFIX, digest, is_view_file, redact, scheme
from ray_wds.storage.patterns import absolute
from ray_wds.storage.storage import Storage
from ray_wds.storage.store import NoRanges
from ray_wds.views.selection import Selection

MAX_VIEW_FILE_BYTES = 64 << 30
FORMAT = 2  # A view that the second release can read is written in format 1.
_MAGIC = b"ray_wds view\n"  # then a checksum of the rest, which is MessagePack

Facts = tuple[int | None, str]  # a shard's size and mark


@dataclass(frozen=True)
class StoredFiles:
    """The shards or the side that a view's file names, as they were when it was written."""

    view: str
    urls: list[str]
    facts: list[Facts] | None  # which the second release did not store

    @classmethod
    def parse(cls, names: list[bytes], facts: list[Facts] | None, file: Locator) -> "StoredFiles":
        urls = [file.locate(os.fsdecode(name), file.folder) for name in names]
        return cls(redact(file.url), urls, facts)

    def check(self, number: int, storage: Storage) -> None:
        if self.facts:
            pairs = zip(self.facts[number], facts_of(self.urls[number], storage), strict=True)
            if any(then and now and then != now for then, now in pairs):
                raise _changed(redact(self.urls[number]), self.view)


class StoredCall(NamedTuple):
    """A call of `only`, or one of `join` with its files and the number of each shard's."""

    call: Join | Only
    files: StoredFiles
    numbers: list[int]

    @classmethod
    def parse(cls, stored: dict[str, Any], file: Locator) -> "StoredCall":
        files = StoredFiles.parse(stored.get("files", []), stored.get("facts"), file)
        if "only" in stored:
            return cls(Only(0, tuple(stored["only"])), files, [])
        asked = stored["key"], stored["fields"], stored["missing"]
        return cls(Join(0, tuple(files.urls[:1]), *asked, {}), files, stored["numbers"])


@dataclass(frozen=True)
class ViewFile:
    """The shards of a view, what it takes from each, and marks of their content."""

    digest: str
    shards: StoredFiles
    selections: list[Selection]
    content: Content
    calls: list[StoredCall]

    @classmethod
    def read(cls, url: str, fetcher: Fetcher) -> "ViewFile":
        data = read_named(url, fetcher, MAX_VIEW_FILE_BYTES)
        head, body = data[: len(_MAGIC) + 4], memoryview(data)[len(_MAGIC) + 4 :]
        try:
            if head != _head(body):
                raise ValueError("its checksum is wrong")
            stored = msgpack.unpackb(body)
            if stored["format"] > FORMAT:
                raise ShardError(f"{redact(url)} has format {stored['format']}. Upgrade ray_wds.")
            selections = list(map(Selection.from_list, stored["selections"]))
            locator = Locator(url)
            shards = StoredFiles.parse(stored["shards"], stored.get("facts"), locator)
            content = Content(marks=tuple(stored["marks"]))
            calls = [StoredCall.parse(each, locator) for each in stored.get("joins", ())]
            if len(shards.urls) != len(selections):
                raise ValueError("its lists differ in length")
        except (ValueError, LookupError, TypeError) as error:
            raise ShardError(
                f"{redact(url)} is damaged, or not from `ray-wds select` ({error}). Write it again."
            ) from None
        return cls(digest(f"{head.hex()} {len(body)}"), shards, selections, content, calls)

    def check_shards(self, listing: Listing) -> None:
        """Check the local shards and a few remote ones. The rest is checked when first read."""
        sampler = ContentSampler(self.shards.urls, listing.storage, measure=str)
        for index in sampler.sample(patient=True).other_marks(self.content):
            raise _changed(sampler.names[index], self.shards.view)
        listing.check_present()
        for files in (self.shards, *(each.files for each in self.calls)):
            for number, url in enumerate(files.urls):
                if not scheme(url) and os.path.exists(url):  # `only` may do without a side
                    files.check(number, listing.storage)


def _changed(shard: str, view: str) -> ShardError:
    return ShardError(f"{shard} has changed since {view} was written. Select again.")


def facts_of(url: str, storage: Storage) -> Facts:
    stat = storage.stat(url)
    try:
        return stat.size, mark_of(url, stat, storage)
    except NoRanges:
        return stat.size, UNKNOWN


def _facts_of_all(what: str, urls: list[str], storage: Storage) -> list[Facts]:
    facts = for_each_shard(f"Marking {what}", urls, storage, lambda its, n: facts_of(urls[n], its))
    return list(facts)


def save(shards: Any, path: Any) -> None:
    """Compute a `ShardList` and write it, but first refuse what no file can be written for."""
    path, urls = checked_target(path), shards.urls
    names = [stored_name(url, path) for url in urls]
    if scheme(path):
        shards.storage.fetcher.check_writable(path)
    joins = _stored_calls(shards.parts, path)
    _ = shards.counts
    shards.check_ends()
    shards.check_sides()
    for part in shards.parts:
        part.check_keys(may_fetch=True)
    selections = [
        each._replace(versions=("", ""), lacks_end_blocks=False, notes=())
        for each in shards.selections
    ]
    olds = list(map(_in_format_1, selections))
    stored = {
        "format": 1 if all(olds) and not joins else FORMAT,
        "shards": names,
        "selections": olds if all(olds) else selections,
        "marks": shards.content.sample(patient=True).marks,
        "facts": _facts_of_all("shards", urls, shards.storage),
    }
    body = msgpack.packb(stored | {"joins": joins} if joins else stored)
    with Handle.in_memory([_head(body), body]) as file:
        shards.storage.fetcher.write(path, file)


def _stored_calls(parts: Sequence[Any], path: str) -> list[dict[str, Any]]:
    """A file is one part, so it has each call once, with the files of all parts."""
    if len({part.sides and part.sides.identity for part in parts}) > 1:
        raise ConfigError(
            f"{redact(path)} cannot hold a sum whose sources differ in their calls of join or "
            "only. Save each to a file, and give DataSource the list of those."
        )
    stored: list[dict[str, Any]] = []
    levels = zip(*(part.sides.all[1:] for part in parts if part.sides), strict=True)
    for call in parts[0].sides.calls if parts[0].sides else ():
        if isinstance(call, Only):
            stored.append({"only": call.fields})
        else:
            asked = {"key": call.key, "fields": call.fields, "missing": call.missing}
            stored.append(asked | _stored_files(next(levels), path))
    return stored


def _stored_files(sides: Sequence[Any], path: str) -> dict[str, Any]:
    if len({side.has_tables for side in sides}) > 1:
        raise ConfigError(
            f"{redact(path)} cannot hold tables and tars as one side. Save each apart."
        )
    of_each = [side.url(shard) for side in sides for shard in range(len(side.numbers))]
    urls = list(dict.fromkeys(of_each))
    numbers = {url: number for number, url in enumerate(urls)}
    names = [stored_name(url, path) for url in urls]
    facts = _facts_of_all("sides", urls, sides[0].listing.storage)
    return {"files": names, "numbers": [numbers[url] for url in of_each], "facts": facts}


def _in_format_1(selection: Selection) -> tuple[Any, ...] | None:
    rule = selection.rule
    if selection.parts or (rule and (rule.too_long == "split" or not rule.makes_groups)):
        return None
    return selection._replace(rule=rule and rule[:3])[:13]  # type: ignore[arg-type]


def checked_target(path: Any) -> str:
    path = absolute(as_path("The view's file", path))
    if not is_view_file(path):
        suffix = f"{VIEW_SUFFIX}, by which it is known"
        raise ConfigError(f"A view's file must end in {suffix}: {redact(path)}")
    return path


def stored_name(url: str, file: str) -> bytes:
    """Name a shard from a view's file: by a relative path, if the two can move together."""
    name = name_from(url, file)
    if scheme(name) and (scheme(name) == "pipe" or redact(name) != name):
        raise ConfigError(
            f"A view's file may hold no command, login or query, as {redact(url)} has. Set "
            "those in the environment, or pickle the source instead."
        )
    return os.fsencode(name)


def _head(body: bytes | memoryview) -> bytes:
    return _MAGIC + zlib.crc32(body).to_bytes(4, "little")
