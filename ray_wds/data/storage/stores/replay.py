"""Lets a transfer begin again from its start, and checks that it repeats what it gave before."""

from collections.abc import Iterable, Iterator

from xxhash import xxh3_64

from ray_wds.data.storage.stores.base import CHANGED, PermanentError


class Replay:
    """The length and checksum of what one transfer has yielded, over all its attempts."""

    def __init__(self) -> None:
        self.length = 0
        self._checksum = xxh3_64()

    def continued(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield chunks that follow those yielded so far."""
        for chunk in chunks:
            self.length += len(chunk)
            self._checksum.update(chunk)
            yield chunk

    def restarted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield what is new in chunks that begin at the transfer's start."""
        to_repeat, checksum = self.length, xxh3_64()
        for chunk in chunks:
            repeated, new = chunk[:to_repeat], chunk[to_repeat:]
            checksum.update(repeated)
            to_repeat -= len(repeated)
            if repeated and not to_repeat and checksum.digest() != self._checksum.digest():
                raise PermanentError(CHANGED)
            if new:
                yield from self.continued([new])
        if to_repeat:
            raise PermanentError(CHANGED)
