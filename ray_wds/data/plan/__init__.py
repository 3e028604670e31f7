"""Which samples each step gets. Arithmetic only: nothing here reads a file."""

from ray_wds.base.old_pickles import old_names

__getattr__ = old_names(__name__)
