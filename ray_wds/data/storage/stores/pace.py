"""Notices a transfer that drips: one that is never silent, and yet gets nowhere."""

from ray_wds.data.storage.stores.base import Stalled

LEAST_BYTES_PER_S = 1000


class Pace:
    """Judges a transfer from its first byte on, each time it has been waited for `timeout_s`.

    Only the time spent waiting for bytes counts, so a slow consumer is no stall.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._has_begun = False
        self._received = 0
        self._waited_s = 0.0

    def record(self, received: int, waited_s: float) -> None:
        """Add one read, and raise `Stalled` if too little has come."""
        if not received:
            return
        self._received += received
        if self._has_begun:
            self._waited_s += waited_s
        self._has_begun = True
        if self._waited_s < self._timeout_s:
            return
        if self._received < LEAST_BYTES_PER_S * self._waited_s:
            raise Stalled(
                f"the transfer stalled: {self._received:,} bytes came in {self._waited_s:.1f} s, "
                f"under {LEAST_BYTES_PER_S:,} a second"
            )
        self._received, self._waited_s = 0, 0.0
