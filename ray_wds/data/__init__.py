"""From patterns to batches: shards, their index and cache, the order, and the loader."""
