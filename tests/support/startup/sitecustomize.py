"""Runs in each process that a test starts. Collecting less often makes imports a quarter faster."""

import gc

gc.set_threshold(100_000, 20, 100)
