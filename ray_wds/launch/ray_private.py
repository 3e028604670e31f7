"""Every name of Ray's or torch's that may change without notice. A contract test watches each."""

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
    """The installed Ray differs from what we rely on.

    The argument completes a sentence that begins "Ray VERSION".
    """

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
    """Raise `UnsupportedRay` if this Ray lacks a hook that the Tune adapter needs."""
    _find("ray.train.v2._internal.execution.train_fn_utils", "set_train_fn_utils")
    _find("ray.tune.trainable.trainable_fn_utils", "report")
    if not _find("ray.train.v2._internal.constants", "is_v2_enabled")():
        raise UnsupportedRay("runs the old Ray Train, since RAY_TRAIN_V2_ENABLED is off")


def serve_train_calls(handler: Any) -> None:
    """Have `ray.train.report`, `get_context` and the like call `handler` in this process."""
    _find("ray.train.v2._internal.execution.train_fn_utils", "set_train_fn_utils")(handler)


def serve_tune_calls(report: Callable, get_checkpoint: Callable, get_context: Callable) -> None:
    """Replace `tune.report`, `tune.get_checkpoint` and `tune.get_context` in this process.

    Each is also replaced in the module that defines it, since that is where pickle looks up a
    function that the user imported by name.
    """
    for name, function, defining_module in [
        ("report", report, "ray.tune.trainable.trainable_fn_utils"),
        ("get_checkpoint", get_checkpoint, "ray.tune.trainable.trainable_fn_utils"),
        ("get_context", get_context, "ray.tune.context"),
    ]:
        for module in ("ray.tune", defining_module):
            _find(module, name)
            setattr(importlib.import_module(module), name, function)


def add_mixin(function: Callable, mixin: type) -> None:
    """Make `mixin` a base of the Trainable class that Tune builds around `function`."""
    function.__mixins__ = (mixin,)  # type: ignore[attr-defined]


@contextlib.contextmanager
def without_cloud_lookup() -> Iterator[None]:
    """Keep `ray.init` from asking cloud metadata addresses where it is.

    Ray's API server asks even with usage statistics off, unless ~/ray_bootstrap_config.yaml exists.
    We give that one process a temporary home that holds the file. The workers keep the user's home.
    """
    services = importlib.import_module("ray._private.services")
    start = _find("ray._private.services", "start_api_server")
    with tempfile.TemporaryDirectory(prefix="ray_wds-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        user_base = os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))

        def start_in_temporary_home(*arguments: Any, **options: Any) -> Any:
            with environment(HOME=home, PYTHONUSERBASE=user_base):
                return start(*arguments, **options)

        services.start_api_server = start_in_temporary_home  # type: ignore[attr-defined]
        try:
            yield
        finally:
            services.start_api_server = start  # type: ignore[attr-defined]


def snapshot_folders(snapshot: bytes) -> list[str] | None:
    """Return the checkpoint folders that Ray Train's snapshot lists, or None if it is truncated."""
    try:
        content = json.loads(snapshot)
    except ValueError:
        return None
    return [entry["checkpoint_dir_name"] for entry in content.get("checkpoint_results", ())]


def collectives_begun() -> int:
    """Return how many torch collectives this process has begun, or 0 if torch does not say."""
    import torch.distributed as dist

    if not dist.is_initialized():
        return 0
    world: Any = dist.group.WORLD
    try:
        return int(world._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # Then only the time-out can find a stuck rank.
        return 0
