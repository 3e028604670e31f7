"""What every layer needs, and what knows nothing of shards or training."""
