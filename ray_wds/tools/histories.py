"""Reads what a run or a sweep has reported from its folder, also while it is running."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ray_wds.base.errors import ConfigError
from ray_wds.base.system.scratch import Scratch
from ray_wds.launch.hosts.folders import Folder

Row = dict[str, float]
_OURS, _TUNES, _TUNES_CONFIG = "metrics.jsonl", "result.json", "params.json"
_MOST_CHECKPOINTS_READ = 50


@dataclass(frozen=True)
class History:
    """One run or trial."""

    name: str
    rows: list[Row]  # each has a "step"
    settings: dict[str, Any]  # under dotted keys

    def curve(self, metric: str) -> tuple[list[float], list[float]]:
        """Return the steps at which a metric was measured, and its values."""
        rows = [row for row in self.rows if metric in row]
        return [row["step"] for row in rows], [row[metric] for row in rows]


def read_trials(folder: Folder) -> list[History]:
    """Return a sweep's trials, or nothing if the folder is not a sweep's."""
    if folder.is_file() or ((folder / _OURS).is_file() and not folder.has_trials()):
        return []
    inside = [folder / name for name in sorted(folder.modification_times())]
    return [_trial(each) for each in inside if (each / _TUNES_CONFIG).is_file()]


def read_run(folder: Folder) -> History:
    """Read its log, or without the `jsonl` tracker its checkpoints."""
    if not folder.exists() or folder.is_file():
        raise ConfigError(f"{folder} is not a folder. Name that of a run or a sweep.")
    if (folder / _OURS).is_file():
        rows = [_numbers(row) for row in _json_lines(folder / _OURS)]
    elif (folder / _TUNES).is_file():
        rows = _trial(folder).rows
    else:
        rows = [_numbers(metrics) for metrics in _metrics_of_checkpoints(folder)]
    rows = [row for row in rows if "step" in row]
    if not rows:
        raise ConfigError(
            f"{folder} holds no metrics. Name the folder of one run or sweep that has reported, "
            "such as runs/NAME."
        )
    return History(folder.name, rows, {})


def searched_keys(trials: list[History]) -> list[str]:
    """Return the settings in which the trials differ. An object's address is no difference."""
    keys = dict.fromkeys(key for trial in trials for key in trial.settings)
    shown = {key: {repr(trial.settings.get(key)) for trial in trials} for key in keys}
    return [key for key in keys if len(shown[key]) > 1 and " at 0x" not in "".join(shown[key])]


def _trial(folder: Folder) -> History:
    rows: list[Row] = []
    scored: dict[str, float] = {}
    iteration = None
    for result in _json_lines(folder / _TUNES):
        row = _numbers(result)
        row.setdefault("step", row.get("training_iteration", len(rows)))
        scores = {name: value for name, value in row.items() if name.startswith("val_")}
        if (row.get("training_iteration"), scores) == (iteration, scored):  # an earlier step's
            row = {name: value for name, value in row.items() if name not in scores}
        iteration, scored = row.get("training_iteration"), scores
        while rows and rows[-1]["step"] > row["step"]:  # It went back to a checkpoint.
            rows.pop()
        rows.append(row)
    config = {}
    with contextlib.suppress(ValueError):  # Tune is just writing it.
        config = json.loads((folder / _TUNES_CONFIG).read())
    return History(folder.name.removeprefix("trial_"), rows, dict(_flat(config)))


def _json_lines(file: Folder) -> Iterator[dict[str, Any]]:
    for line in file.read().splitlines() if file.is_file() else []:
        with contextlib.suppress(ValueError):  # A kill may have cut it short.
            row = json.loads(line)
            if isinstance(row, dict):
                yield row


def _metrics_of_checkpoints(folder: Folder) -> Iterator[dict[str, Any]]:
    found = list(folder.checkpoints())
    stride = max(1, math.ceil(len(found) / _MOST_CHECKPOINTS_READ))
    with Scratch.new() as scratch:
        for each in reversed(found[::stride]):
            yield each.checkpoint_file().load_checkpoint(scratch).get("metrics", {})


def _numbers(row: Mapping[str, Any]) -> Row:
    return {k: v for k, v in row.items() if type(v) in (int, float) and math.isfinite(v)}


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
