"""The trackers that use another project's client. They expect a process of their own."""

import logging
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs

from ray_wds.base.locks import exclusive
from ray_wds.trackers.sink import Outcome, Row, RunInfo, Sink, Values

log = logging.getLogger(__name__)

_PLAIN_NAME = re.compile(r"[\w-]{1,60}")
_LONGEST_PREFIX = 120


def _flattened(params: Values, prefix: str = "") -> dict[str, Any]:
    """Give each entry of a dict a parameter of its own, such as `model_args.drop_rate`."""
    flat: dict[str, Any] = {}
    for name, value in params.items():
        # MLflow refuses a whole batch over one name with other signs, or one that is too long.
        is_split = isinstance(value, dict) and all(map(_PLAIN_NAME.fullmatch, value))
        if is_split and value and len(prefix) < _LONGEST_PREFIX:
            flat |= _flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


class Service(Sink):
    """A sink whose client is made in `open`, and so in the process that uses it."""

    _client: Any

    def __init__(self, run: RunInfo) -> None:
        self._run = run


class MLflow(Service):
    """Logs to the MLflow run that is tagged with our run's id."""

    def __init__(self, run: RunInfo) -> None:
        super().__init__(run)
        self._database: Path | None = None
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            folder = run.shared_folder or platformdirs.user_data_dir("ray_wds")
            self._database = Path(folder, "mlflow.db").absolute()
            log.info("MLFLOW_TRACKING_URI is not set, so MLflow logs to %s.", self._database)

    def open(self) -> None:
        # The client's own retries would hide an outage for minutes. The caller retries instead.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        from mlflow import MlflowClient

        self._client = MlflowClient(_local_uri(self._database) if self._database else None)
        experiment = self._experiment_id(os.environ.get("MLFLOW_EXPERIMENT_NAME") or "ray_wds")
        tag = quote(self._run.id)  # MLflow's filters have no escape that all of its stores read
        earlier = self._client.search_runs([experiment], f"tags.ray_wds_id = '{tag}'")
        if earlier:
            ours = earlier[0]
            self._client.update_run(ours.info.run_id, "RUNNING")
        else:
            tags = {"ray_wds_id": tag}
            ours = self._client.create_run(experiment, tags=tags, run_name=self._run.name)
        self._id: str = ours.info.run_id
        self._earlier_params: dict[str, str] = ours.data.params

    def _experiment_id(self, name: str) -> str:
        from mlflow.exceptions import MlflowException

        found = self._client.get_experiment_by_name(name)
        if found is None:
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:
                found = self._client.get_experiment_by_name(name)  # another run may have made it
                if found is None:
                    raise
        return str(found.experiment_id)

    def log_params(self, params: Values) -> None:
        from mlflow.entities import Param, RunTag

        new, changed = [], []
        for given, value in _flattened(params).items():
            name = _mlflow_name(given)
            if name not in self._earlier_params:
                new.append(Param(name, str(value)))
            elif self._earlier_params[name] != str(value):  # MLflow never lets a parameter change
                changed.append(RunTag(f"resumed_with.{name}", str(value)))
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def log_rows(self, rows: list[Row]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_mlflow_name(name), float(value), int(row.time * 1000), row.step)
            for row in rows
            for name, value in row.metrics.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, outcome.name)


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name with other signs, or that is an odd path."""
    name = name.replace("@", "_at_")
    if re.fullmatch(r"[\w-][\w. -]*(/[\w-][\w. -]*)*", name) and len(name) < 230:
        return name
    return re.sub(r"[^\w-]", "_", name)[:200] + f"_{zlib.crc32(name.encode(errors='replace')):08x}"


def _local_uri(database: Path) -> str:
    """Return the URI of a SQLite database for MLflow, which is made if it is missing.

    MLflow makes the tables in many steps, and cannot recover if two processes do so at once or one
    is stopped halfway. So one process makes them in a draft, which then gets the real name.
    """
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database.parent.mkdir(parents=True, exist_ok=True)
    os.chdir(database.parent)  # in a URI, a "?" or "%" of the folder's name would be syntax
    if not database.exists():
        with exclusive(f".{database.name}.lock"):
            if not database.exists():
                draft = Path(f".{database.name}.new")
                draft.unlink(missing_ok=True)
                SqlAlchemyStore(f"sqlite:///{draft}", "mlruns").engine.dispose()
                draft.replace(database)
    return f"sqlite:///{database.name}"


class WeightsAndBiases(Service):
    """Logs to the Weights & Biases run that has our run's id, or to the program's own run."""

    @staticmethod
    def active_run() -> Any:
        """Return the run that this process has begun with `wandb.init`, if there is one."""
        return getattr(sys.modules.get("wandb"), "run", None)

    def open(self) -> None:
        self._client = self.active_run()
        if self._client is None:
            import wandb

            run = self._run
            folder = os.environ.get("WANDB_DIR", run.folder)
            self._client = wandb.init(id=run.id, name=run.name, dir=folder, resume="allow")
        self._client.define_metric("*", step_metric="step")  # its own steps may never go back

    def log_params(self, params: Values) -> None:
        self._client.config.update(params, allow_val_change=True)

    def log_rows(self, rows: list[Row]) -> None:
        for row in rows:
            self._client.log(dict(row.metrics))

    def close(self, outcome: Outcome) -> None:
        # 255 is what W&B's client itself reports after Ctrl-C.
        codes = {Outcome.FINISHED: 0, Outcome.FAILED: 1, Outcome.KILLED: 255}
        self._client.finish(exit_code=codes[outcome])


class Neptune(Service):
    """Writes Neptune's files, offline only, since its hosted service has closed."""

    def open(self) -> None:
        os.environ.setdefault("NEPTUNE_DATA_DIRECTORY", os.path.join(self._run.folder, "neptune"))
        import neptune

        self._client = neptune.init_run(
            mode="offline",
            custom_run_id=self._run.id,
            name=self._run.name,
            source_files=[],
            git_ref=False,
            capture_stdout=False,
            capture_stderr=False,
            capture_hardware_metrics=False,
        )

    def log_params(self, params: Values) -> None:
        flat = _flattened(params)
        self._client["parameters"] = {name: str(value) for name, value in flat.items()}

    def log_rows(self, rows: list[Row]) -> None:
        for row in rows:
            for name, value in row.metrics.items():
                self._client[f"metrics/{name}"].append(value, step=row.step, timestamp=row.time)

    def close(self, outcome: Outcome) -> None:
        self._client["sys/failed"] = outcome is Outcome.FAILED
        self._client.stop()
