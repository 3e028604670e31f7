"""Joins a Ray cluster, or starts one that stays on this machine, for the command line."""

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from ray_wds.base.errors import ConfigError
from ray_wds.base.fork_pool import usable_cores
from ray_wds.launch.driver.cluster_options import ClusterOptions
from ray_wds.training.config import TrainConfig
from ray_wds.training.preflight import check_names, check_shards

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Ray reads these when it is imported.
_CALM = {
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS_ALLOW_REGEX": r"^epoch \d+",
    "RAY_DEDUP_LOGS_SKIP_REGEX": (
        r"Failed to query Ray Train Controller|^\[Gloo\] Rank|class name: 'PreemptionWatcher'"
        r"|^Checkpoint successfully created at|^Restored on \S+ from checkpoint"
    ),
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
_ON_THIS_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which binds Ray to loopback on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    # There is no dashboard. Ray Train would look for one, and fail loudly beside another cluster.
    "RAY_API_SERVER_ADDRESS": "http://:0",  # no host, so that nothing is sent
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # a report waits for the next check
}


@dataclass(frozen=True, kw_only=True)
class Workers:
    count: int
    use_gpu: bool
    cpus_each: float
    on_this_machine: bool


@contextlib.contextmanager
def cluster_for(
    config: TrainConfig, options: ClusterOptions, one_by_default: bool = False
) -> Iterator[Workers]:
    """Check the config, connect to Ray, and settle the workers that a run or a trial gets."""
    address = options.address or os.environ.get("RAY_ADDRESS")
    local = address in (None, "", "local")
    if address and address.startswith("ray://"):
        raise ConfigError("Ray Client addresses cannot train. Use `ray job submit`, or HEAD:6379.")
    check_names(config)
    check_shards(config, config.num_workers or 1, count=local)  # a cluster spreads its own scan
    for name, value in (_CALM | (_ON_THIS_MACHINE if local else {})).items():
        os.environ.setdefault(name, value)
    import ray

    from ray_wds.launch.ray_private import without_cloud_lookup

    cpus_each = 1 if config.num_cpus_per_worker is None else config.num_cpus_per_worker
    with contextlib.ExitStack() as stack:
        if local:
            _keep_token_out_of_home()
            stack.enter_context(without_cloud_lookup())
            cpus = max(usable_cores(), int((config.num_workers or 1) * cpus_each + 0.999))
            ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
        else:
            try:
                ray.init(address, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise ConfigError(f"Cannot join a Ray cluster at {address}: {error}") from None
        stack.callback(ray.shutdown)
        gpus = int(ray.cluster_resources().get("GPU", 0))
        use_gpu = gpus > 0 if config.use_gpu is None else config.use_gpu
        count = config.num_workers or (gpus if use_gpu and gpus and not one_by_default else 1)
        workers = Workers(count=count, use_gpu=use_gpu, cpus_each=cpus_each, on_this_machine=local)
        if options.backend == "nccl" and not use_gpu:
            raise ConfigError("The nccl backend needs GPUs. Pass --use-gpu, or use gloo.")
        if local or not (options.wait_for_nodes or _may_grow()):
            _check_capacity(workers, local)
        yield workers


def _keep_token_out_of_home() -> None:
    """With token authentication on and no token yet, Ray would write one to ~/.ray."""
    if os.environ.get("RAY_AUTH_MODE", "token") != "token" or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def _may_grow() -> bool:
    """Ray labels a node with its group if an autoscaler or KubeRay started it."""
    import ray

    return any(node.get("Labels", {}).get("ray.io/node-group") for node in ray.nodes())


def _check_capacity(workers: Workers, local: bool) -> None:
    import ray

    needs = {"GPU": workers.count * workers.use_gpu, "CPU": workers.count * workers.cpus_each}
    for resource, needed in needs.items():
        if needed > (there := ray.cluster_resources().get(resource, 0)):
            raise ConfigError(
                f"The workers need {needed:g} {resource}s, but the cluster has {there:g}. "
                + (
                    "Pass --no-use-gpu"
                    if resource == "GPU" and not there
                    else "Lower --num-workers"
                )
                + ("." if local else ", or pass --wait-for-nodes if it can grow.")
            )
