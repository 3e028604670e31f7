"""How many samples each shard has: as files declare, or as a scan finds."""
