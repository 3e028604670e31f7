"""Joins a Ray cluster, or starts one that stays on this machine, for the command line."""

import contextlib
import importlib
import logging
import math
import os
import re
import secrets
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ray_wds.base import sigterm
from ray_wds.base.environment import environment
from ray_wds.base.errors import ConfigError, listed
from ray_wds.base.fork_pool import usable_cores
from ray_wds.base.scratch import Scratch, remove_abandoned
from ray_wds.launch import ray_private
from ray_wds.storage.locations import redact
from ray_wds.training.errors import USER_ERRORS

if TYPE_CHECKING:
    from ray_wds.training.train_config import TrainConfig

log = logging.getLogger(__name__)

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Ray reads both sets of variables when it is imported. The first keeps its routine lines out of
# the command's output.
_QUIET_ENVIRONMENT = {
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS_ALLOW_REGEX": r"^epoch \d+",
    "RAY_DEDUP_LOGS_SKIP_REGEX": (
        r"Failed to query Ray Train Controller|^\[Gloo\] Rank|class name: 'PreemptionWatcher'"
        r"|^Checkpoint successfully created at|^Restored on \S+ from checkpoint"
    ),
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
# The second is for a Ray that we start, which must stay on this machine.
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This binds Ray to loopback, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would pack up the working folder.
    # There is no dashboard. Ray Train would look for one, and fail loudly beside another cluster.
    "RAY_API_SERVER_ADDRESS": "http://:0",  # It has no host, so nothing is sent.
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # Each report waits for the next check.
}
_NEEDED = re.compile(r"(RAY_WDS|WDS|AWS|GOOGLE|AZURE|RCLONE|MLFLOW|WANDB|NEPTUNE|HF|NCCL)_.*")
_SECRET = re.compile(
    r"^(WDS|RCLONE)_|KEY|SECRET|TOKEN|PASS|CREDENTIAL|AUTH|HEADERS"
    r"|^AZURE_(?!STORAGE_ACCOUNT(_NAME)?$)"
)
_OF_THIS_MACHINE = re.compile(
    r"PROFILE|CERT|BUNDLE|IFNAME|_(FILE|PATH|DIR|DIRECTORY|HOME)$|HF_.*CACHE"
)
_MOST_NAMED = 20


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    """The flags that `ray-wds train`, `tune` and `predict` share, apart from the config's."""

    address: str | None = None
    """Ray cluster to join; by default RAY_ADDRESS, or else Ray starts on this machine."""
    wait_for_nodes: bool = False
    """Wait for nodes to join, instead of refusing a cluster that is too small."""
    backend: Literal["gloo", "nccl"] | None = None
    """torch's backend; by default nccl on GPUs, and otherwise gloo."""
    max_failures: int = 0
    """How often Ray restarts the workers from the last checkpoint; -1 for always."""

    @property
    def ray_address(self) -> str:
        return self.address or os.environ.get("RAY_ADDRESS") or "local"

    @property
    def is_local(self) -> bool:
        """Whether the command starts a Ray of its own."""
        return self.ray_address == "local"


@dataclass(frozen=True, kw_only=True)
class Workers:
    """The workers that a run or each trial gets, with the config's defaults filled in."""

    count: int
    use_gpu: bool
    cpus_each: float


@contextlib.contextmanager
def cluster_for(
    config: "TrainConfig", options: ClusterOptions, *, one_worker_by_default: bool = False
) -> Iterator[Workers]:
    """Connect to Ray, and yield the workers that the config asks for.

    Without `num_workers`, there is a worker for each GPU, unless `one_worker_by_default` is set.
    """
    if options.ray_address.startswith("ray://"):
        raise ConfigError("Ray Client addresses cannot train. Use `ray job submit`, or HEAD:6379.")
    cpus_each = 1 if config.num_cpus_per_worker is None else config.num_cpus_per_worker
    with connected(options.ray_address, (config.num_workers or 1) * cpus_each):
        import ray

        gpus = int(ray.cluster_resources().get("GPU", 0))
        use_gpu = gpus > 0 if config.use_gpu is None else config.use_gpu
        default_count = gpus if use_gpu and gpus and not one_worker_by_default else 1
        count = config.num_workers or default_count
        if options.backend == "nccl" and not use_gpu:
            raise ConfigError("The nccl backend needs workers with GPUs. Leave out --backend.")
        if options.is_local or not (options.wait_for_nodes or has_autoscaler()):
            check_capacity({"GPU": count if use_gpu else 0, "CPU": count * cpus_each})
        elif config.use_gpu is None and not use_gpu:
            log.warning(
                "This runs on CPUs, since the cluster has no GPU now. If it can add GPU nodes, "
                "pass --use-gpu and --num-workers to wait for them. --no-use-gpu ends this warning."
            )
        yield Workers(count=count, use_gpu=use_gpu, cpus_each=cpus_each)


@contextlib.contextmanager
def connected(address: str, needed_cpus: float = 1) -> Iterator[None]:
    """Join the cluster at an address. "local" starts Ray on this machine."""
    is_local = address == "local"
    for name, value in (_QUIET_ENVIRONMENT | (_LOCAL_ENVIRONMENT if is_local else {})).items():
        os.environ.setdefault(name, value)
    # Ray's native crash handler also takes SIGTERM, to dump the stack and abort. Ray reads this
    # variable when it is imported, so its workers keep that handler.
    with environment(RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1"):
        importlib.import_module("ray")
    sigterm.raise_if_received()
    with _started_cluster(needed_cpus) if is_local else _joined_cluster(address):
        sigterm.raise_if_received()
        yield


def quieten_worker() -> None:
    """Turn Ray's logging down in a command's worker. The command shows a failure at the end."""
    for name in ("ray.train", "ray.tune"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Ray logs each report under a logger that is named for its file, and so is not below "ray".
    # Only the root's level silences it. Our logger then needs a level of its own.
    logging.root.setLevel(logging.WARNING)
    logging.getLogger("ray_wds").setLevel(os.environ.get("RAY_WDS_LOG", "INFO").upper())


@contextlib.contextmanager
def _started_cluster(needed_cpus: float) -> Iterator[None]:
    """Run Ray on this machine, with enough logical CPUs for the workers even on fewer cores."""
    import ray

    uses_token = os.environ.get("RAY_AUTH_MODE", "token") == "token"
    if uses_token and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes to ~/.ray
    cpus = max(usable_cores(), math.ceil(needed_cpus))
    with ray_private.without_cloud_lookup():
        # Ray's processes inherit the block. So a SIGTERM to all of a job's processes, as Slurm
        # sends it, leaves Ray standing while the ranks checkpoint.
        with sigterm.blocked(), ray_private.our_sigterm_handler_kept():
            context = ray.init(
                "local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR
            )
        session = Scratch(context.address_info["session_dir"])
        remove_abandoned(os.path.dirname(session.path), prefix="session_")
        logs_may_help = False
        try:
            yield
        except Exception as error:
            logs_may_help = not isinstance(error, USER_ERRORS)
            raise
        finally:
            with ray_private.our_sigterm_handler_kept():
                ray_private.shut_down_started_ray()
            if not logs_may_help:  # Otherwise the next command removes them.
                session.remove()
            remove_abandoned(tempfile.gettempdir())  # These are the folders of stopped trials.


@contextlib.contextmanager
def _joined_cluster(address: str) -> Iterator[None]:
    import ray

    variables = settings_for_workers()
    runtime_env: dict[str, Any] = {"env_vars": variables} if variables else {}
    if "UV" in os.environ:  # Ray sends the working folder along, for uv to find its project in.
        runtime_env["excludes"] = ["*.tar", "*.tar.*", "*.tgz", "*.parquet", "checkpoint.pt"]
    try:
        with sigterm.nothing_to_save(), ray_private.our_sigterm_handler_kept():
            ray.init(address, logging_level=logging.ERROR, runtime_env=runtime_env or None)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"Cannot join a Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        with ray_private.our_sigterm_handler_kept():
            ray.shutdown()


def has_autoscaler() -> bool:
    """Tell whether the cluster may grow. An autoscaler or KubeRay labels nodes with their group."""
    import ray

    return any(node.get("Labels", {}).get("ray.io/node-group") for node in ray.nodes())


def check_capacity(needs: dict[str, float]) -> None:
    """Refuse workers that the cluster cannot hold, since Ray would wait for them forever."""
    import ray

    for resource, needed in needs.items():
        available = ray.cluster_resources().get(resource, 0)
        if needed > available:
            raise ConfigError(
                f"The workers need {needed:g} {resource}s, but the cluster has {available:g}. "
                "Ask for less, or pass --wait-for-nodes if it can grow."
            )


def settings_for_workers() -> dict[str, str]:
    """Return the variables to send, and say which. Ray shows their values, so no secret goes."""
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:  # A job's workers get what its command got.
        return {}
    needed = {name: value for name, value in sorted(os.environ.items()) if _NEEDED.fullmatch(name)}
    sent = {name: value for name, value in needed.items() if _may_travel(name, value)}
    if sent:
        log.info("The workers get this shell's %s.", listed(sent, _MOST_NAMED))
    if len(sent) < len(needed):
        log.warning(
            "The workers will not get this shell's %s, which may hold a secret or name something "
            "on this machine. If they need that, set it on the nodes before `ray start`.",
            listed(sorted(needed.keys() - sent.keys()), _MOST_NAMED),
        )
    return sent


def _may_travel(name: str, value: str) -> bool:
    has_secret = _SECRET.search(name) or redact(value) != value
    return not (has_secret or _OF_THIS_MACHINE.search(name) or "$" in value)  # Ray would expand it
