"""Every name of Ray's that may change without notice. A contract test watches each of them."""

import contextlib
import importlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray

from ray_wds.base.environment import environment

TESTED_VERSIONS = ("2.51.2", "2.61.0")
SNAPSHOT_FILE = "checkpoint_manager_snapshot.json"  # Ray Train's list of a run's checkpoints


class UnsupportedRay(RuntimeError):
    """Ray differs from what we rely on. The argument continues "Ray VERSION ..."."""

    def __str__(self) -> str:
        return (
            f"Ray {ray.__version__} {self.args[0]}. ray_wds is tested with Ray "
            f"{' and '.join(TESTED_VERSIONS)}: install one of those, or upgrade ray_wds."
        )


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise UnsupportedRay(f"has no {module}.{name}") from None


def check_adapter_support() -> None:
    _find("ray.train.v2._internal.execution.train_fn_utils", "set_train_fn_utils")
    _find("ray.tune.trainable.trainable_fn_utils", "report")
    if not _find("ray.train.v2._internal.constants", "is_v2_enabled")():
        raise UnsupportedRay("runs the old Ray Train, since RAY_TRAIN_V2_ENABLED is off")


def serve_train_calls(handler: Any) -> None:
    """Have `ray.train.report`, `get_context` and their kin call `handler` in this process."""
    _find("ray.train.v2._internal.execution.train_fn_utils", "set_train_fn_utils")(handler)


def serve_tune_calls(report: Callable, get_checkpoint: Callable, get_context: Callable) -> None:
    """Replace `tune.report` and its kin, also where a pickled reference to one would look."""
    for name, function, home in [
        ("report", report, "ray.tune.trainable.trainable_fn_utils"),
        ("get_checkpoint", get_checkpoint, "ray.tune.trainable.trainable_fn_utils"),
        ("get_context", get_context, "ray.tune.context"),
    ]:
        for module in ("ray.tune", home):
            _find(module, name)
            setattr(importlib.import_module(module), name, function)


def add_mixin(function: Callable, mixin: type) -> None:
    """Make `mixin` a base of the Trainable class that Tune builds around `function`."""
    function.__mixins__ = (mixin,)  # type: ignore[attr-defined]


@contextlib.contextmanager
def without_cloud_lookup() -> Iterator[None]:
    """Keep `ray.init` from asking cloud metadata addresses where it is.

    Its API server asks, even with usage statistics off, unless ~/ray_bootstrap_config.yaml exists.
    So that one process gets a home of its own, and the workers keep the user's.
    """
    services = importlib.import_module("ray._private.services")
    start = _find("ray._private.services", "start_api_server")
    with tempfile.TemporaryDirectory(prefix="ray_wds-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        user_base = os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))

        def start_elsewhere(*arguments: Any, **options: Any) -> Any:
            with environment(HOME=home, PYTHONUSERBASE=user_base):
                return start(*arguments, **options)

        services.start_api_server = start_elsewhere  # type: ignore[attr-defined]
        try:
            yield
        finally:
            services.start_api_server = start  # type: ignore[attr-defined]


def snapshot_folders(snapshot: bytes) -> list[str] | None:
    """Return the checkpoint folders that Ray Train's list names, or None if a kill cut it short."""
    try:
        content = json.loads(snapshot)
    except ValueError:
        return None
    return [entry["checkpoint_dir_name"] for entry in content.get("checkpoint_results", ())]
