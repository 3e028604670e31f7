"""Lets all ranks leave a pass together on SIGTERM, though their shares of it differ in length."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ray_wds.base.system import sigterm
from ray_wds.training.clock import next_stride
from ray_wds.training.group import Group


class UntilSigterm:
    """Yields a rank's batches in rounds of about a second, and meets the other ranks after each.

    A rank that has run out of batches keeps meeting the others until they have too.
    """

    def __init__(self, batches: Iterable[Any], group: Group) -> None:
        self.was_cut_short = False
        self._batches = batches
        self._group = group

    def __iter__(self) -> Iterator[Any]:
        group = self._group
        batches = iter(self._batches)
        nothing = torch.zeros(0, dtype=torch.float64, device=group.device)
        stride = 1
        while True:
            start = time.monotonic()
            count = 0
            for batch in itertools.islice(batches, stride):
                yield batch
                count += 1
            may_have_more = count == stride
            seconds = time.monotonic() - start if may_have_more else 0.0
            busy_ranks, seconds, stop = group.totals(
                nothing, may_have_more, seconds, sigterm.received()
            )
            if not busy_ranks:
                return
            if stop:
                self.was_cut_short = True
                return
            stride = next_stride(stride, seconds / busy_ranks)
