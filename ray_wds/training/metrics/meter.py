"""The running metrics of training: the epoch's loss and accuracy, speed, and waiting for data."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ray_wds.training.group import Group
from ray_wds.training.step.objective import Tally, means

log = logging.getLogger(__name__)

_ADVISE_AFTER_S = 3  # of training, so that starting up does not count as waiting


class Meter:
    """Each rank adds to its own `tally`, and `gather` folds those into totals that all share."""

    def __init__(self, group: Group, loader_workers: int) -> None:
        self._group, self._loader_workers = group, loader_workers
        self.tally = Tally(group.device)
        self.skipped = 0  # by this rank, since the last gathering
        self._epoch = [0.0] * 4
        self._skipped_in_all = 0
        self._speed = {"samples_per_s": 0.0, "data_wait": 0.0}
        self._since, self._waited = time.perf_counter(), 0.0
        self._all_seconds = self._all_waited = 0.0
        self._advised = False

    def timed(self, batches: Iterable[Any]) -> Iterator[Any]:
        start = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - start
            yield batch
            start = time.perf_counter()

    def begin_epoch(self) -> None:
        self._epoch = [0.0] * 4

    def restart_clock(self) -> None:
        """Leave what just happened, such as validation, out of the speed."""
        self._since, self._waited = time.perf_counter(), 0.0

    def gather(self) -> dict[str, float]:
        """Return the metrics over all ranks. Every rank must call this at the same step."""
        tally, ranks = self.tally, self._group.size
        *sums, skipped, seconds, waited = self._group.totals(
            tally.sums,
            tally.samples,
            tally.classified,
            self.skipped,
            time.perf_counter() - self._since,
            self._waited,
        )
        self._epoch = [total + more for total, more in zip(self._epoch, sums, strict=True)]
        self._skipped_in_all += int(skipped)
        if sums[2]:
            self._speed = {
                "samples_per_s": sums[2] * ranks / seconds,
                "data_wait": waited / seconds,
            }
            self._advise(seconds / ranks, waited / ranks)
        self.tally, self.skipped = Tally(self._group.device), 0
        self.restart_clock()
        return (
            means("train", *self._epoch) | self._speed | {"skipped_samples": self._skipped_in_all}
        )

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self._epoch[0])

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "skipped": self._skipped_in_all, "speed": self._speed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._skipped_in_all = state["epoch"], state["skipped"]
        self._speed = state["speed"]

    def _advise(self, seconds: float, waited: float) -> None:
        self._all_seconds += seconds
        self._all_waited += waited
        share = self._all_waited / self._all_seconds
        if self._advised or self._all_seconds < _ADVISE_AFTER_S or share <= 0.5:
            return
        self._advised = True
        if self._group.rank == 0:
            log.warning(
                "Training waits for data %.0f%% of the time. If cores are free, raise "
                "loader_workers (now %d). `ray-wds bench` on your shards shows the slow stage.",
                100 * share,
                self._loader_workers,
            )
