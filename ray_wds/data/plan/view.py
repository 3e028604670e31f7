"""What a planner needs to know about a data source: which samples it selects from each shard."""

from typing import Protocol

import numpy as np

from ray_wds.data.plan.state import Identity


class View(Protocol):
    """A list of items for each shard: samples, or groups of them.

    `str` gives a name for it that is fit for a message.

    An order counts a shard's items from 0. Their samples are looked up when it is read.
    """

    @property
    def counts(self) -> np.ndarray:
        """How many items each shard has."""

    @property
    def fingerprint(self) -> str:
        """A digest of what is selected, which stays the same when the data moves."""


def identity_of(view: View) -> Identity:
    counts = view.counts
    return Identity(fingerprint=view.fingerprint, shards=len(counts), samples=int(counts.sum()))
