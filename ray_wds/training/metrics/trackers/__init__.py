"""Sends a run's parameters and metrics to files and experiment trackers."""

from ray_wds.training.metrics.trackers.dispatch import Trackers, check_trackers
from ray_wds.training.metrics.trackers.sink import RunInfo

__all__ = ["RunInfo", "Trackers", "check_trackers"]
