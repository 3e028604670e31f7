"""What every kind of store offers, and how it says that it failed."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import NamedTuple


class Stat(NamedTuple):
    size: int | None
    version: str  # changes when the object does; empty where the store cannot tell


class TransientError(Exception):
    """A failure that another attempt may not meet."""


class PermanentError(Exception):
    """A failure that no retry will mend."""


class NotFound(PermanentError):
    """The object does not exist, or may not be read; stores often hide which."""


CHANGED = "it changed while it was being read. Start again once nothing writes to it"


class Store(ABC):
    """One object. Its methods make one attempt; `fetch.Fetcher` retries."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = url
        self.timeout_s = timeout_s

    @abstractmethod
    def stat(self) -> Stat: ...

    @abstractmethod
    def read(self, offset: int, stat: Stat) -> Generator[bytes, None, None]:
        """Yield the non-empty chunks from `offset` on of the version that `stat` describes."""
