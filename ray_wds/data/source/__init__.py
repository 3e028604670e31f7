"""A data set as a whole: its shards, their counts, and which of their samples it selects."""

from ray_wds.base.old_pickles import old_names

__getattr__ = old_names(__name__)
