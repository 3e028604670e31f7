"""A view in a file, so that a large job computes it once. Released formats must stay readable."""

import contextlib
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from ray_wds.base.errors import ConfigError, ShardError
from ray_wds.base.limits import MAX_VIEW_FILE_BYTES
from ray_wds.base.values import as_path
from ray_wds.data.plan.state import Content
from ray_wds.data.source.counts.wids_index import Locator
from ray_wds.data.source.views.selection import Selection
from ray_wds.data.storage.fetcher import Fetcher
from ray_wds.data.storage.locations import VIEW_SUFFIX, digest, is_view_file, redact, scheme
from ray_wds.data.storage.patterns import absolute

FORMAT = 1
_MAGIC = b"ray_wds view\n"  # then a checksum of the rest, which is MessagePack


@dataclass(frozen=True)
class ViewFile:
    """The shards of a view, what it takes from each, and marks of their content."""

    name: str
    digest: str
    urls: list[str]
    selections: list[Selection]
    content: Content

    @classmethod
    def read(cls, url: str, fetcher: Fetcher) -> "ViewFile":
        data = fetcher.read_if_present(url, MAX_VIEW_FILE_BYTES)
        if data is None:
            fetcher.stat(url)  # raises, with the store's own reason
        head, body = (data or b"")[: len(_MAGIC) + 4], memoryview(data or b"")[len(_MAGIC) + 4 :]
        try:
            if head != _head(body):
                raise ValueError("its checksum is wrong")
            stored = msgpack.unpackb(body)
            if stored["format"] > FORMAT:
                raise ShardError(f"{redact(url)} has format {stored['format']}. Upgrade ray_wds.")
            selections = list(map(Selection.from_list, stored["selections"]))
            locator = Locator(url)
            urls = [locator.locate(os.fsdecode(name), locator.folder) for name in stored["shards"]]
            content = Content(marks=tuple(stored["marks"]))
            if len(urls) != len(selections):
                raise ValueError("its lists differ in length")
        except (ValueError, LookupError, TypeError) as error:
            raise ShardError(
                f"{redact(url)} is damaged, or not from `ray-wds select` ({error}). Write it again."
            ) from None
        return cls(redact(url), digest(f"{head.hex()} {len(body)}"), urls, selections, content)


def checked_target(path: Any) -> str:
    """Refuse a place that a view cannot be written to, before the view is computed."""
    path = absolute(as_path("The view's file", path))
    if scheme(path):
        raise ConfigError("A view is written to a local file. Write it here, and then upload it.")
    if not is_view_file(path):
        raise ConfigError(f"A view's file must end in {VIEW_SUFFIX}, by which it is known: {path}")
    return path


def stored_names(path: str, urls: Sequence[str]) -> list[bytes]:
    """Name local shards relative to the file, so that both can move together."""
    for url in urls:
        if scheme(url) and (scheme(url) == "pipe" or redact(url) != url):
            raise ConfigError(
                f"A view's file may hold no command, login or query, as {redact(url)} has. Set "
                "those in the environment, or pickle the source instead."
            )
    folder = os.path.dirname(path)
    return [os.fsencode(url if scheme(url) else os.path.relpath(url, folder)) for url in urls]


def write(path: str, names: list[bytes], selections: Sequence[Selection], content: Content) -> None:
    portable = [selection._replace(versions=("", "")) for selection in selections]
    stored = {"format": FORMAT, "shards": names, "selections": portable, "marks": content.marks}
    body, draft = msgpack.packb(stored), f"{path}.{os.getpid()}.part"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(draft, "wb") as file:
            file.writelines([_head(body), body])
        os.replace(draft, path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def _head(body: bytes | memoryview) -> bytes:
    return _MAGIC + zlib.crc32(body).to_bytes(4, "little")
