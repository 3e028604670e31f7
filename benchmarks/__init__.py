"""Benchmarks, each run as `python -m benchmarks.NAME`. They use the tests' servers and ranks."""

import os

from tests.support.isolation import ROOT, stay_on_this_machine

DATA = ROOT / ".bench"
stay_on_this_machine()
os.environ.update(
    OMP_NUM_THREADS="1",
    RAY_DEDUP_LOGS_SKIP_REGEX="Failed to query Ray Train Controller|'PreemptionWatcher'",
    NO_ALBUMENTATIONS_UPDATE="1",
    RAY_AIR_NEW_OUTPUT="0",
)
