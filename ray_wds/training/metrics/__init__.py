"""What a run measures, and where it sends that."""
