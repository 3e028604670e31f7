"""What every way of reaching a shard offers."""

from abc import ABC, abstractmethod

from ray_wds.data.shards.kept_offsets import KeptOffsets
from ray_wds.data.shards.offsets import Offsets, Summary
from ray_wds.data.shards.shard import Shard
from ray_wds.data.storage.storage import Storage


class Staged:
    """A shard that can be read without the network, until it is released.

    Attributes:
        ticket: What a worker process passes to `Access.open_staged`.
    """

    def __init__(self, summary: Summary, ticket: str) -> None:
        self.summary = summary
        self.ticket = ticket

    def is_there(self) -> bool:
        """Tell whether the shard can still be read. A full cache may take it back."""
        return True

    def release(self) -> None:
        """Say that the shard is no longer needed."""


class Access(ABC):
    """The way to one shard's samples.

    Only a rank's main process may use the network. So it calls `stage`, and gives its workers the
    ticket for `open_staged`.

    `counted` tells a method that the caller will check the number of samples.
    """

    def __init__(self, url: str, storage: Storage) -> None:
        self.url = url
        self.storage = storage
        self.kept = KeptOffsets(url, storage)

    @abstractmethod
    def offsets(self) -> Offsets:
        """Return the shard's offsets, reading the shard only if no earlier scan has."""

    @abstractmethod
    def open(self, counted: bool) -> Shard:
        """Open the shard, first fetching or scanning it if need be."""

    @abstractmethod
    def stage(self, counted: bool, urgent: bool) -> Staged:
        """Make the shard readable without the network.

        Unless `urgent`, raise `NoRoom` instead of waiting for room or taking another loader's.
        """

    @abstractmethod
    def open_staged(self, ticket: str) -> Shard | None:
        """Open a staged shard without the network, or return None if it is gone."""

    @abstractmethod
    def discard_copy(self) -> None:
        """Drop whatever copy of the shard was made, so that the next use reads it anew."""
