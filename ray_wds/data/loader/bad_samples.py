"""Counts and names skipped samples, and stops a run that is losing its data."""

import logging

from ray_wds.base.errors import SampleError

log = logging.getLogger(__name__)

_JUDGED_OVER = 1000  # samples at least, so that a few early ones do not stop a run
_WARNED_OF = 20


class Skips:
    def __init__(self, max_share: float) -> None:
        self.total = 0
        self._max_share = max_share
        self._seen = self._skipped = 0

    def restart(self, carries_on: bool) -> None:
        """Begin an epoch. Short ones that carry on through the data are judged together."""
        if not carries_on or self._seen >= _JUDGED_OVER:
            self._seen = self._skipped = 0

    def record(self, seen: int, reasons: list[str]) -> None:
        self._seen += seen
        for reason in reasons:
            self.total += 1
            self._skipped += 1
            log.log(
                logging.WARNING if self.total <= _WARNED_OF else logging.INFO, "Skipped: %s", reason
            )
            if self.total == _WARNED_OF:
                log.warning("Further skipped samples are named at the INFO level.")
        if reasons and self._skipped > self._max_share * max(self._seen, _JUDGED_OVER):
            raise SampleError(
                f"{self._skipped:,} of this rank's last {self._seen:,} samples were bad, over "
                f"max_skip_share={self._max_share:g}. The latest: {reasons[-1]} List them with "
                "`ray-wds inspect --verify`, or raise max_skip_share."
            )
