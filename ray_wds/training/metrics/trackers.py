"""Sends a run's parameters and metrics to files and experiment trackers."""

import contextlib
import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray_wds.base.environment import environment
from ray_wds.base.errors import ConfigError, unknown

log = logging.getLogger(__name__)
Values = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """What a built-in tracker is told about its run."""

    name: str
    id: str  # stays the same when the run resumes
    folder: str
    step: int  # where it starts; what was logged past it belongs to a lost attempt


class JsonLines:
    """Writes metrics.jsonl and config.json into the run's folder."""

    def __init__(self, run: RunInfo) -> None:
        self._folder = Path(run.folder)
        self._path = self._folder / "metrics.jsonl"
        if self._path.exists():
            lines = self._path.read_text().splitlines(keepends=True)
            kept = [line for line in lines if _logged_step(line) <= run.step]
            os.truncate(self._path, sum(map(len, kept)))

    def log_params(self, params: Values) -> None:
        (self._folder / "config.json").write_text(json.dumps(params, indent=1) + "\n")

    def log_metrics(self, metrics: Values, step: int) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a") as file:
            file.write(json.dumps(finite) + "\n")


def _logged_step(line: str) -> float:
    with contextlib.suppress(ValueError, KeyError):
        if line.endswith("\n"):  # a kill may have cut the last one
            return json.loads(line)["step"]
    return math.inf


class TensorBoard:
    """Writes TensorBoard's event files into the run's folder."""

    def __init__(self, run: RunInfo) -> None:
        from tensorboardX import SummaryWriter

        # Files are named by the second, so a quick restart needs a suffix to keep the last one.
        folder = Path(run.folder, "tensorboard")
        suffix = f".{len(list(folder.glob('*'))):04d}"
        self._writer = SummaryWriter(str(folder), purge_step=run.step + 1, filename_suffix=suffix)
        self._first_step = run.step
        self.close = self._writer.close

    def log_params(self, params: Values) -> None:
        text = "    " + json.dumps(params, indent=1).replace("\n", "\n    ")
        self._writer.add_text("config", text, self._first_step)

    def log_metrics(self, metrics: Values, step: int) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()


class MLflow:
    """Logs to the MLflow run that is tagged with our run's id."""

    def __init__(self, run: RunInfo) -> None:
        from mlflow import MlflowClient

        self._client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "ray_wds")
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.ray_wds_id = '{run.id}'")
        tags = {"ray_wds_id": run.id}
        ours = (
            earlier[0] if earlier else client.create_run(experiment, tags=tags, run_name=run.name)
        )
        self._id, self._params = ours.info.run_id, ours.data.params
        client.update_run(self._id, "RUNNING")

    def log_params(self, params: Values) -> None:
        for name, value in params.items():
            if name not in self._params:
                self._client.log_param(self._id, name, value)
            elif self._params[name] != str(value):  # MLflow never lets a parameter change
                self._client.set_tag(self._id, f"resumed_with.{name}", value)

    def log_metrics(self, metrics: Values, step: int) -> None:
        for name, value in metrics.items():
            self._client.log_metric(self._id, name, value, step=step)

    def close(self) -> None:
        self._client.set_terminated(self._id)


class WeightsAndBiases:
    """Logs to the Weights & Biases run that has our run's id."""

    def __init__(self, run: RunInfo) -> None:
        import wandb

        folder = os.environ.get("WANDB_DIR", run.folder)
        self._run = wandb.init(id=run.id, name=run.name, dir=folder, resume="allow")
        self._run.define_metric("*", step_metric="step")  # its own steps may never go back
        self.close = self._run.finish

    def log_params(self, params: Values) -> None:
        self._run.config.update(params, allow_val_change=True)

    def log_metrics(self, metrics: Values, step: int) -> None:
        self._run.log(metrics)


class Neptune:
    """Writes Neptune's files, offline only, since its hosted service has closed."""

    def __init__(self, run: RunInfo) -> None:
        import neptune

        folder = os.environ.get("NEPTUNE_DATA_DIRECTORY", os.path.join(run.folder, "neptune"))
        quiet = dict.fromkeys(
            ("capture_stdout", "capture_stderr", "capture_hardware_metrics"), False
        )
        with environment(NEPTUNE_DATA_DIRECTORY=folder):
            self._run = neptune.init_run(
                mode="offline",
                custom_run_id=run.id,
                name=run.name,
                source_files=[],
                git_ref=False,
                **quiet,
            )
        self.close = self._run.stop

    def log_params(self, params: Values) -> None:
        self._run["parameters"] = {name: str(value) for name, value in params.items()}

    def log_metrics(self, metrics: Values, step: int) -> None:
        for name, value in metrics.items():
            self._run[f"metrics/{name}"].append(value, step=step)


_BY_NAME: dict[str, Callable[[RunInfo], Any]] = {
    "jsonl": JsonLines,
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WeightsAndBiases,
    "neptune": Neptune,
}


def check_trackers(trackers: Sequence[Any]) -> None:
    for tracker in trackers:
        if isinstance(tracker, str) and tracker not in _BY_NAME:
            raise unknown("tracker", tracker, _BY_NAME)
        if not isinstance(tracker, str) and not hasattr(tracker, "log_metrics"):
            raise ConfigError(
                f"The tracker {type(tracker).__name__} needs a method log_metrics(metrics, step). "
                "log_params(params) and close() are optional."
            )


class Trackers:
    """Calls each tracker. One that fails is warned of once, tried again, and never stops a run."""

    def __init__(self) -> None:
        self._active: list[Any] = []
        self._warned: set[str] = set()

    def start(self, trackers: Sequence[Any], run: RunInfo, params: Values) -> None:
        for tracker in trackers:
            try:
                self._active.append(_BY_NAME[tracker](run) if isinstance(tracker, str) else tracker)
            except ImportError as error:
                log.warning(
                    "The tracker %s is off: %s. Install the extra of that name.", tracker, error
                )
            except Exception as error:
                self._warn(tracker, error)
        self._call("log_params", params)

    def log(self, metrics: Values) -> None:
        self._call("log_metrics", metrics, metrics["step"])

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: Any) -> None:
        for tracker in self._active:
            try:
                if hasattr(tracker, method):
                    getattr(tracker, method)(
                        *(dict(a) if isinstance(a, dict) else a for a in arguments)
                    )
            except Exception as error:
                self._warn(type(tracker).__name__, error)

    def _warn(self, name: str, error: Exception) -> None:
        if name not in self._warned:
            self._warned.add(name)
            log.warning("The tracker %s failed, and training goes on: %r", name, error)
