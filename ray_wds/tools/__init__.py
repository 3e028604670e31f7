"""What the commands for shards do: inspect, preview, profile, simulate and pack."""
