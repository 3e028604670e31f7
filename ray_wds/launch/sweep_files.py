"""What a sweep stores in its folder, and the check that it continues with the same settings."""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ray_wds.base import migrations
from ray_wds.base.errors import ConfigError
from ray_wds.launch import ray_private
from ray_wds.launch.sweep_resume import LENGTHS, shortened_keys
from ray_wds.training.config_record import PRIVATE_KEYS, plain, plain_values, secret_entries
from ray_wds.training.errors import CheckpointError
from ray_wds.training.storage_path import StoragePath
from ray_wds.training.train_config import TrainConfig, changed

log = logging.getLogger(__name__)

# The first release wrote neither.
_RANKING_FILE, _OPTIONS_FILE = "ranking.json", "options.json"
# What a sweep had whose record lacks them.
_LATER_OPTIONS: dict[str, Any] = {
    "searcher": "random",
    "grace_period": None,
    "reduction_factor": None,
}
_CHOSEN_BY_THE_SWEEP = ("decoded_cache", "checkpoint_every_s")  # unless they are given


class Ranking(NamedTuple):
    """What a sweep's trials are ranked by, and the keys in which they differ."""

    metric: str
    mode: str
    searched: list[str]

    def write(self, folder: StoragePath) -> None:
        (folder / _RANKING_FILE).write(json.dumps(self._asdict()).encode())

    @classmethod
    def read(cls, folder: StoragePath) -> "Ranking | None":
        fields = _read(folder / _RANKING_FILE)
        return cls(**fields) if fields else None


def split_secrets(config: TrainConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a config into what Tune may store, and what may hold credentials."""
    secrets, stored = secret_entries(config), config.to_dict()
    for key, name in (dotted.split(".", 1) for dotted in secrets):
        stored[key] = {entry: value for entry, value in stored[key].items() if entry != name}
    return stored, {key: stored.pop(key) for key in PRIVATE_KEYS if key in stored} | secrets


def record(
    folder: StoragePath, ranking: Ranking, options: dict[str, Any], config: TrainConfig
) -> None:
    """Store what `check_unchanged` needs beside the configs that Tune stores."""
    ranking.write(folder)
    withheld = {"withheld": list(secret_entries(config))}
    (folder / _OPTIONS_FILE).write(json.dumps(plain(options) | withheld).encode())


def first_trial_config(folder: StoragePath) -> dict[str, Any] | None:
    """Return a trial's stored config, or None if the folder holds no sweep to continue.

    One that was stopped before Tune listed its first trial starts afresh.
    """
    states = folder.modification_times(ray_private.SWEEP_STATE_PREFIX)
    with contextlib.suppress(ValueError):  # There is no state, or it is cut short or empty.
        first, *_ = ray_private.trial_configs((folder / max(states)).read())
        return first
    if any((folder / name).latest_checkpoint() for name in folder.modification_times("trial_")):
        raise CheckpointError(f"Cannot continue the sweep in {folder}: its list of trials is lost.")
    return None


def check_unchanged(
    folder: StoragePath,
    ranking: Ranking,
    options: dict[str, Any],
    config: TrainConfig,
    began_with: dict[str, Any],
) -> None:
    """Refuse the options and keys that differ from the sweep's, but for larger totals."""
    recorded = _LATER_OPTIONS | _read(folder / _OPTIONS_FILE)
    for name in set(recorded.pop("withheld", ())) - secret_entries(config).keys():
        raise ConfigError(f"The sweep began with {name}, which it did not store. Give it again.")
    chosen = [key for key in _CHOSEN_BY_THE_SWEEP if getattr(config, key) is None]
    given = changed(config, {key: began_with.get(key) for key in (*ranking.searched, *chosen)})
    anew = split_secrets(config)[1] | {"log_every_s": config.log_every_s}
    defaults = migrations.keys_for_old_trials(config, ranking) if config.best_mode else {}
    stored = TrainConfig.from_dict(defaults | began_with | anew)
    then, now = plain_values(stored) | recorded, plain_values(given) | plain(options)
    may_grow = set() if shortened_keys(then, now) else set(LENGTHS)
    may_grow |= {"trials"} if now["trials"] > then.get("trials", 0) else set()
    changes = [name for name, value in then.items() if value != now[name]]
    if options["time_budget_s"] and may_grow.intersection(changes):
        raise ConfigError(f"The sweep in {folder} has a time budget, so it cannot be extended.")
    differences = [f"{n}={then[n]} (not {now[n]})" for n in changes if n not in may_grow]
    if differences:
        raise ConfigError(
            f"The sweep in {folder} began with {', '.join(differences)}. Give the same settings "
            "to continue it, more --trials or --epochs to extend it, or another --name."
        )


@contextlib.contextmanager
def keeping_state_whole(folder: StoragePath) -> Iterator[None]:
    """Copy Tune's files into the folder atomically, and raise if they cannot be read or written.

    Tune's own copy overwrites in place and only logs a failure. A full disk or a kill would leave
    half a file where the sweep's only state was.
    """
    uploaded: dict[Path, tuple[int, int]] = {}
    failure: CheckpointError | None = None

    def upload(local: str) -> None:
        nonlocal failure
        try:
            # The searcher must know each trial on the list, even if a kill comes in between.
            folder.upload_changed(local, uploaded, last=ray_private.SWEEP_STATE_PREFIX)
        except CheckpointError as error:
            if failure is None:
                log.warning("The sweep's state was not saved. %s", error)
            failure = error
        else:
            failure = None

    def unreadable(error: Exception) -> CheckpointError:
        cause = str(error) if isinstance(error, ConfigError) else repr(error)
        return CheckpointError(f"Cannot continue the sweep in {folder}: {cause}")

    folder.remove_drafts()
    try:
        with (
            ray_private.sweep_files_uploaded_by(upload),
            ray_private.raising_on_restore(unreadable),
        ):
            yield
    finally:
        if failure is not None:
            raise failure


def _read(file: StoragePath) -> dict[str, Any]:
    return dict(json.loads(file.read())) if file.is_file() else {}
