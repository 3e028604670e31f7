"""What a planner needs to know about a data source: which samples it selects from each shard."""

from typing import Protocol

import numpy as np


class View(Protocol):
    """A list of samples for each shard. `str` gives a name for it that is fit for a message.

    An order counts a shard's selected samples from 0, and knows nothing of the others.
    """

    @property
    def counts(self) -> np.ndarray:
        """How many samples are selected from each shard."""

    @property
    def fingerprint(self) -> str:
        """A digest of what is selected, which stays the same when the data moves."""

    def resolve(self, shards: np.ndarray, selected: np.ndarray) -> np.ndarray:
        """Return the number in shard `shards[i]` of its selected sample `selected[i]`."""
