"""Every name of Ray's or torch's that may change without notice. A contract test watches each.

Importing this module loads neither, since a command sets Ray's variables before it imports Ray.
"""

import collections
import contextlib
import copy
import functools
import importlib
import inspect
import json
import math
import os
import signal
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ray_wds.base import sigterm
from ray_wds.base.environment import environment
from ray_wds.base.scratch import Scratch

TESTED_VERSIONS = ("2.51.2", "2.61.0")
SNAPSHOT_FILE = "checkpoint_manager_snapshot.json"  # Ray Train's list of a run's checkpoints
SWEEP_STATE_PREFIX = "experiment_state-"  # of the lists of a sweep's trials, one for each start
_EXIT_WAIT_S = 1


class UnsupportedRay(RuntimeError):
    """The installed Ray differs from what we rely on.

    The argument completes a sentence that begins "Ray VERSION".
    """

    def __str__(self) -> str:
        import ray

        return (
            f"Ray {ray.__version__} {self.args[0]}. ray_wds is tested with Ray "
            f"{' and '.join(TESTED_VERSIONS)}: install one of those, or upgrade ray_wds."
        )


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise UnsupportedRay(f"has no {module}.{name}") from None


@contextlib.contextmanager
def _replaced(module: str, name: str, replacement: Any) -> Iterator[None]:
    original = _find(module, name)
    setattr(importlib.import_module(module), name, replacement)
    try:
        yield
    finally:
        setattr(importlib.import_module(module), name, original)


class ClusterTable:
    """The key-value store of the cluster that this process has joined. It lasts as long as that."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def ignoring_outages(self) -> contextlib.suppress:
        return contextlib.suppress(_find("ray.exceptions", "RayError"), OSError)

    def get(self, key: str) -> bytes | None:
        return self._call("get", key)

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        return not self._call("put", key, value, overwrite)  # it tells "was there"

    def delete(self, key: str) -> None:
        self._call("del", key)

    def keys(self, prefix: str) -> list[str]:
        return [key.decode().removeprefix(self._prefix) for key in self._call("list", prefix)]

    def _call(self, verb: str, key: str, *arguments: Any) -> Any:
        function = _find("ray.experimental.internal_kv", f"_internal_kv_{verb}")
        return function(self._prefix + key, *arguments, namespace="ray_wds")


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
    start = _find("ray._private.services", "start_api_server")
    with Scratch.new() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        user_base = os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))

        def start_in_temporary_home(*arguments: Any, **options: Any) -> Any:
            with environment(HOME=home, PYTHONUSERBASE=user_base):
                return start(*arguments, **options)

        with _replaced("ray._private.services", "start_api_server", start_in_temporary_home):
            yield


@contextlib.contextmanager
def our_sigterm_handler_kept() -> Iterator[None]:
    """Keep `ray.init` and `ray.shutdown` from taking over SIGTERM."""
    try:
        with _replaced("ray._private.utils", "set_sigterm_handler", lambda _: None):
            yield
    finally:
        sigterm.reinstall_handler()


def shut_down_started_ray() -> None:
    """Call `ray.shutdown` for a Ray whose processes have SIGTERM blocked.

    Ray would send each of its processes a SIGTERM, wait for it in vain, and leave their children.
    """
    import ray  # isort: skip
    import psutil  # Ray brings its own copy.

    node = _find("ray._private.worker", "_global_node")
    kill_all = node.kill_all_processes

    def kill_at_once(**options: Any) -> None:
        children = []
        for info in (info for infos in node.all_processes.values() for info in infos):
            with contextlib.suppress(psutil.Error):
                children += psutil.Process(info.process.pid).children(recursive=True)
        kill_all(**options | {"allow_graceful": False, "wait": True})
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        psutil.wait_procs(children, timeout=_EXIT_WAIT_S)

    node.kill_all_processes = kill_at_once
    ray.shutdown()


@contextlib.contextmanager
def sigterm_only_recorded() -> Iterator[None]:
    """On a Ray worker, have Ray's handler record a SIGTERM instead of ending the process.

    We cannot install a handler there, since Ray keeps the main thread.
    """

    def record(*_: Any, **__: Any) -> None:
        sigterm.set_received()

    with _replaced("ray._private.worker", "raise_sys_exit_with_custom_error_message", record):
        # The worker of a Ray that a command started has the signal blocked.
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            sigterm.set_received(False)


def sweep_files_uploaded_by(upload: Callable[[str], None]) -> contextlib.AbstractContextManager:
    """Have Tune's driver call `upload` with the local folder that it would copy to storage."""
    module, name = "ray.train._internal.storage", "_upload_to_fs_path"

    # Tune pickles this function into the sweep's state. Under the name of the one it replaces,
    # that stores the name alone, and none of our code.
    @functools.wraps(_find(module, name))
    def replacement(local_path: str, **_: Any) -> None:
        upload(local_path)

    return _replaced(module, name, replacement)


@contextlib.contextmanager
def raising_on_restore(as_error: Callable[[Exception], Exception]) -> Iterator[None]:
    """Raise if Tune cannot read a stored sweep. It would run a new one, with an empty config."""

    def resume(self: Any, **options: Any) -> None:
        try:
            usual["resume"](self, **options)
        except Exception as error:
            self._fail_fast = True
            raise as_error(error) from error

    with _controller_with(resume) as usual:
        yield


@contextlib.contextmanager
def watching_trials(
    on_restore: Callable[[Any, list[Any]], None], on_add: Callable[[Any], None]
) -> Iterator[None]:
    """Tell of trials before Tune queues them, and store the sweep as soon as one comes or ends.

    `on_restore` gets the controller and the stored trials. By itself, Tune stores a sweep every
    ten seconds or more, so that a kill would make it draw again what it has begun.
    """
    stored = 0, 0

    def _requeue_restored_trials(self: Any, trials: list[Any], resume_config: Any) -> None:
        on_restore(self, trials)
        usual["_requeue_restored_trials"](self, trials, resume_config)

    def add_trial(self: Any, trial: Any) -> None:
        on_add(trial)
        usual["add_trial"](self, trial)

    def step(self: Any) -> None:
        nonlocal stored
        usual["step"](self)
        counts = len(self._trials), len(self._stopped_trials)
        if counts != stored:
            stored = counts
            self.checkpoint(force=True, wait=True)

    with _controller_with(_requeue_restored_trials, add_trial, step) as usual:
        yield


@contextlib.contextmanager
def _controller_with(*methods: Callable) -> Iterator[dict[str, Callable]]:
    """Replace the methods of these names in Tune's controller, and yield the usual ones."""
    controller = _find("ray.tune.execution.tune_controller", "TuneController")
    usual = {method.__name__: getattr(controller, method.__name__) for method in methods}
    for method in methods:
        setattr(controller, method.__name__, method)
    try:
        yield usual
    finally:
        for name, method in usual.items():
            setattr(controller, name, method)


def change_config(trial: Any, changes: Mapping[str, Any]) -> None:
    """Tune keeps a second config with placeholders, from which it makes the first anew."""
    trial._Trial__unresolved_config = trial._Trial__unresolved_config | changes
    trial.set_config(trial.config | changes)


def draws_of(search: Any) -> int:
    """Return the `num_samples` of a restored search algorithm."""
    iterators = getattr(search, "_iterators", None)
    return int(iterators[0].num_samples if iterators else search.total_samples)


def set_draws(search: Any, draws: int, trials: int) -> None:
    """Change a restored search algorithm's `num_samples`. The sweep has so many trials."""
    before = draws_of(search)
    search._total_samples = search.total_samples * draws // before  # A grid has several a draw.
    search._finished = search._finished and draws == before
    for iterator in getattr(search, "_iterators", ()):
        iterator.num_samples = draws
        iterator.num_samples_left += draws - before
    if hasattr(search, "_counter"):  # Its file may be newer than the list of trials.
        search._counter = trials


def labels_of(resources: Any) -> list[dict[str, str]]:
    """Return the label selector of each bundle of a `PlacementGroupFactory`."""
    return resources._kwargs.get("bundle_label_selector") or [{}] * len(resources.bundles)


def wrap_scheduler(tuner: Any, wrap: Callable[[Any], Any]) -> None:
    """Give a Tuner another scheduler, which is not stored with the sweep."""
    config = tuner._local_tuner._tune_config
    config.scheduler = wrap(config.scheduler)


def restored_space(tuner: Any) -> dict[str, Any] | None:
    """Return the `param_space` that `Tuner.restore` got, in the form that `stored_space` has."""
    inner = getattr(tuner, "_local_tuner", None)
    if inner is None or not inner._is_restored or inner.param_space is None:
        return None
    inject = _find("ray.tune.impl.placeholder", "inject_placeholders")
    return inject(copy.deepcopy(inner.param_space), collections.defaultdict(list))


def stored_space(search: Any) -> dict[str, Any]:
    """Return what a restored search algorithm draws from, with placeholders for objects."""
    iterators = getattr(search, "_iterators", None)
    return (iterators[0].unresolved_spec if iterators else search._experiment.spec)["config"]


def asha_limit(asha: Any) -> tuple[str, float]:
    """Return its `time_attr` and `max_t`."""
    return asha._time_attr, asha._max_t


def lift_asha_limit(asha: Any) -> None:
    asha._max_t = math.inf


def trial_configs(sweep_state: bytes) -> list[dict[str, Any]]:
    """Return the config of each trial that a file with `SWEEP_STATE_PREFIX` lists."""
    return [json.loads(trial)["config"] for trial, _ in json.loads(sweep_state)["trial_data"]]


def set_callbacks(tuner: Any, callbacks: list[Any]) -> None:
    """Give a Tuner callbacks that are not stored with the sweep, in place of any that were."""
    tuner._local_tuner.get_run_config().callbacks = callbacks


def worker_errors(failure: BaseException) -> list[BaseException]:
    """Return what a failed TorchTrainer's workers raised. Ray 2.51 leaves each in a wrapper."""
    errors = getattr(failure, "worker_failures", {}).values()
    return [getattr(error, "_base_exc", error) for error in errors]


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


# Ray's own collectives may be relaxed, and then go on without a preempted rank that comes late.
# That rank would wait in Ray for ever, and the others for it in torch. So the loop joins none.


def preemption_info() -> Any:
    """Return what this rank has heard of a preemption. Older versions of Ray tell nothing."""
    return getattr(getattr(_train_context(), "preemption_context", None), "preemption_info", None)


@contextlib.contextmanager
def report_without_barrier() -> Iterator[None]:
    """For ranks that have already agreed on the checkpoint's name, which is all that it does."""
    context, name = vars(_train_context()), "_sync_checkpoint_dir_name_across_ranks"
    context[name] = lambda checkpoint_dir_name: checkpoint_dir_name
    try:
        yield
    finally:
        del context[name]


def _train_context() -> Any:
    return _find("ray.train.v2._internal.execution.context", "get_train_context")()


def inside_with_parameters(function: Any) -> Any:
    """Return the function that `tune.with_parameters` has wrapped, or None."""
    is_wrapper = getattr(function, "__module__", None) == "ray.tune.trainable.util"
    return inspect.getclosurevars(function).nonlocals.get("trainable") if is_wrapper else None


def rewrapped(wrapper: Any, function: Any) -> Any:
    """Return a copy of what `tune.with_parameters` made, which passes them to another function."""
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True))
    closure = tuple((cells | {"trainable": types.CellType(function)}).values())
    return types.FunctionType(wrapper.__code__, wrapper.__globals__, closure=closure)
