"""What a run must keep in order to resume."""
