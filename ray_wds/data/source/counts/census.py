"""What has been declared or found about each of a catalog's shards."""

import numpy as np

from ray_wds.data.source.counts.count_formats import CountFile, Match

UNKNOWN = -1


class Census:
    """Each attribute has an entry for each shard."""

    def __init__(self, shards: int) -> None:
        self.counts = np.full(shards, UNKNOWN, np.int64)
        self.sizes = np.zeros(shards, np.int64)  # in bytes; 0 where not known
        self.origins = np.full(shards, None, object)  # the file that declared the count, if any
        self.offsets_files = np.full(shards, None, object)  # that the index names, if any
        self.offsets_at = np.zeros(shards, np.int64)  # in that file; 0 if the shard has none

    def declare(self, shards: slice | list[int], facts: CountFile | Match) -> None:
        self.counts[shards] = facts.counts
        self.sizes[shards] = facts.sizes
        self.origins[shards] = facts.origin
        if facts.offsets_files and any(facts.offsets_files):
            self.offsets_files[shards] = facts.offsets_files
            self.offsets_at[shards] = facts.offsets_at or 0
