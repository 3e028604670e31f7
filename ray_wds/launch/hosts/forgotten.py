"""Finds the checkpoints in a trial's folder that Tune does not know of.

Tune saves a sweep's state only every ten seconds or more, so a kill makes it forget the latest.
"""

import json
from typing import Any

from ray_wds.launch.hosts.folders import Folder, checkpoint_order
from ray_wds.training.config import TrainConfig, plain_values
from ray_wds.training.state.checkpoint import FILE_NAME

_RECORD_FILE = ".origin"


def forgotten_checkpoints(
    folder: Folder, *, first_number: int, handed: Any, trial_id: str, config: TrainConfig
) -> list[Folder]:
    """Return the checkpoints from `first_number` on, in order, that continue `handed`.

    Those that are there when PBT gives the trial another's checkpoint or config do not. So a file
    in the folder records the trial's latest origin, and which checkpoints came before that.
    """
    written = {
        each.name: each.modification_times(FILE_NAME).get(FILE_NAME)
        for each in folder.checkpoints()
        if checkpoint_order(each.name)[0] >= first_number
    }
    record_file = folder / _RECORD_FILE
    record = _read(record_file)
    copied = record["origin"]["copied"] if record else None
    if handed is not None and Folder.at(handed).parent.name != folder.name:
        copied = handed.path.split("/")[-2:]  # The sweep's folder may move.
    origin = {"trial": trial_id, "copied": copied, "settings": _numbers_in(config)}
    if record is None or record["origin"] != origin:
        # The first release kept no record, so what it wrote is trusted unless PBT steps in.
        is_trusted = record is None and copied is None
        record = {"origin": origin, "earlier": {} if is_trusted else written}
        record_file.write(json.dumps(record).encode())
    earlier = record["earlier"].items()
    return [folder / name for name in reversed(written) if (name, written[name]) not in earlier]


def _read(file: Folder) -> dict[str, Any] | None:
    try:
        return json.loads(file.read()) if file.is_file() else None
    except ValueError:  # A kill cut it short.
        return None


def _numbers_in(config: TrainConfig) -> dict[str, float]:
    """Return the settings that PBT can change. Locations are left out, since data may move."""
    values = plain_values(config)
    return {key: values[key] for key in config.to_dict() if isinstance(values[key], int | float)}
