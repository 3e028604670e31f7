"""The loader, which runs a plan: fetching ahead, workers, bad samples and devices."""

from ray_wds.base.old_pickles import old_names

__getattr__ = old_names(__name__)
