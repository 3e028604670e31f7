"""Compares the command that continues a sweep with the settings that the sweep began with."""

import contextlib
import json
import logging
from collections.abc import Iterable
from typing import Any

from ray_wds.base.errors import listed, tidy
from ray_wds.launch.hosts.folders import Folder
from ray_wds.training.config import TrainConfig
from ray_wds.training.config.dotted import top_key
from ray_wds.training.config.plain import PRIVATE_KEYS, plain

log = logging.getLogger(__name__)

_TUNES_CONFIG = "params.json"
_WORKER_KEYS = ("num_workers", "num_cpus_per_worker", "use_gpu")  # taken anew, unless stored


def config_in_force(given: TrainConfig, folder: Folder, searched: Iterable[str]) -> TrainConfig:
    """Return the config that the trials go on with, and warn of given keys that it overrules."""
    anew = {*PRIVATE_KEYS, "log_every_s", *map(top_key, searched)}
    stored, asked = _first_trials_config(folder), given.to_dict()
    if not stored:
        return given
    in_force = TrainConfig.from_dict(
        {key: value for key, value in asked.items() if key in anew or key in _WORKER_KEYS}
        | {key: value for key, value in stored.items() if top_key(key) not in anew}
    )
    kept = {key: plain(getattr(in_force, key)) for key in asked}
    overruled = [f"{key}={kept[key]}" for key in asked if kept[key] != plain(asked[key])]
    if overruled:
        message = f"The sweep keeps {listed(overruled)}. To use what you gave, pass another --name."
        log.warning("%s", tidy(message))
    return in_force


def _first_trials_config(folder: Folder) -> dict[str, Any]:
    for name in sorted(folder.modification_times("trial_")):
        file = folder / name / _TUNES_CONFIG
        with contextlib.suppress(ValueError):  # A kill may have cut it short.
            if file.is_file():
                return dict(json.loads(file.read()))
    return {}
