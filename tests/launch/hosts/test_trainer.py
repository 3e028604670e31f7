"""`train_loop`, `report` and `distributed_checkpoint_dir` under a stock TorchTrainer."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray.train
import torch
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import ray_wds
from ray_wds import ConfigError, distributed_checkpoint_dir, report, train_loop
from ray_wds.launch.ray_private import SNAPSHOT_FILE, snapshot_folders
from tests.support.processes import on_ranks, python, wait_until
from tests.support.runs import KillOnce, assert_same_weights, checkpoints, load

pytestmark = pytest.mark.usefixtures("cluster")


def fit(function, config, folder, scaling=None, **options):
    run = RunConfig(name="run", storage_path=str(folder), **options)
    scaling = scaling or ScalingConfig(num_workers=2)
    return TorchTrainer(
        function, train_loop_config=config, scaling_config=scaling, run_config=run
    ).fit()


@pytest.mark.core
def test_a_killed_rank_is_restarted_and_the_weights_are_an_unbroken_runs(images, tmp_path):
    config = images | {"model": "small_cnn", "preset": "cifar", "image_size": 8, "epochs": 3}
    config |= {"loader_workers": 1, "checkpoint_every_steps": 5, "trackers": ["jsonl"]}
    unbroken = on_ranks(
        2, lambda: train_loop(config | {"storage_path": tmp_path, "name": "plain"})
    )[0]

    killing = config | {"loss": KillOnce(tmp_path / "killed", 16)}
    result = fit(train_loop, killing, tmp_path, failure_config=FailureConfig(max_failures=1))
    assert (tmp_path / "killed").exists()
    assert_same_weights(result.checkpoint, tmp_path / "plain")
    assert (result.metrics["val_acc"], result.metrics["step"]) == (unbroken["val_acc"], 24)
    assert os.listdir(result.checkpoint.path) == ["checkpoint.pt"]
    rows = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == [5, 8, 10, 15, 16, 20, 24]
    stored = [path.parent.name for path in checkpoints(tmp_path / "run")]
    assert len(stored) == 7
    listed = snapshot_folders((tmp_path / "run" / SNAPSHOT_FILE).read_bytes())
    assert stored[-1] in listed
    assert set(listed) <= set(stored)


def test_an_elastic_run_grows_in_mid_epoch_and_then_uses_the_helpers(cluster, images, tmp_path):
    """Epoch 1 runs without Ray. One rank goes on to step 21, and two ranks finish the run."""
    config = images | {"epochs": 3, "checkpoint_every_steps": 3}
    unbroken = config | {"storage_path": tmp_path, "name": "unbroken"}
    first_epoch = config | {"storage_path": tmp_path, "name": "run", "epochs": 1}
    on_ranks(1, lambda: [train_loop(unbroken), train_loop(first_epoch)])

    def loss(output, target):
        """Cross-entropy that holds a lone rank after step 21, until Ray replaces it."""
        if dist.get_world_size() == 1 and list(tmp_path.glob("run/checkpoint_*21_*/*.pt")):
            (tmp_path / "held").touch()
            time.sleep(300)
        return torch.nn.functional.cross_entropy(output, target)

    def function():
        rank, size = ray.train.get_context().get_world_rank(), dist.get_world_size()
        if rank == 0:
            with (tmp_path / "starts").open("a") as file:
                print(f"{size} from step {load(tmp_path / 'run')['metrics']['step']}", file=file)
        with pytest.raises(ConfigError, match=f"num_workers=5, but the world size is {size}"):
            train_loop(images | {"num_workers": 5})
        with pytest.raises(ray_wds.ShardError, match=f"{os.getcwd()}/data/train.tar"):
            train_loop(images | {"train_shards": "data/train.tar"})
        if size == 1:
            assert train_loop(images | {"epochs": 2})["step"] == 16
        assert train_loop(config | {"loss": loss})["step"] == 24
        with distributed_checkpoint_dir(step=0) as path:
            Path(path, f"from-{rank}").touch()
        report(in_adapter=ray_wds.is_distributed_trainable())
        assert not os.path.exists(path)

    # Of the fixture's nodes only one has this resource, and it has enough for one rank.
    scaling = ScalingConfig(
        num_workers=(1, 2), resources_per_worker={"far": 2}, elastic_resize_monitor_interval_s=0.5
    )
    # The trainer runs in a thread, so that this one can add a node in mid-run.
    with ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(fit, function, None, tmp_path, scaling)
        wait_until(lambda: (tmp_path / "held").exists() or fitting.done(), timeout=300)
        node = cluster.add_node(num_cpus=0, resources={"far": 2}, object_store_memory=10**8)
        try:
            result = fitting.result()
        finally:
            cluster.remove_node(node)

    assert (tmp_path / "starts").read_text().splitlines() == ["1 from step 8", "2 from step 21"]
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken", tolerance=1e-6)
    assert load(tmp_path / "run")["metrics"]["step"] == 24
    assert result.metrics == {"in_adapter": False}
    assert os.listdir(result.checkpoint.path) == ["from-0"]
    reported = [metrics["step"] for _, metrics in result.best_checkpoints[:-1]]
    assert reported == [8, 16, 18, 21, 24]  # also those that a restart found unreported


@pytest.mark.skipif(not hasattr(ray.train, "get_preemption_info"), reason="Ray gives no warning")
@pytest.mark.timeout(300)  # Without the warning, it would train for ever.
def test_a_warning_of_preemption_brings_a_checkpoint(cluster, images, tmp_path, monkeypatch):
    """Ray's collectives are relaxed, and the doomed rank comes late to each of them."""
    monkeypatch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "1")
    monkeypatch.setenv("RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S", "0.1")
    spot, address = cluster.add_node(num_cpus=2, object_store_memory=10**8), cluster.address
    drain = ["drain-node", "--address", address, "--node-id", spot.node_id]
    drain += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test"]
    drain += ["--deadline-remaining-seconds", 300]
    nodes = [{"ray.io/node-id": node.node_id} for node in (cluster.head_node, spot)]
    on_spot = ScalingConfig(num_workers=2, label_selector=nodes)

    def loss(output, target):
        if torch.distributed.get_rank() == 0 and not (tmp_path / "warned").exists():
            (tmp_path / "warned").touch()
            python("-m", "ray.scripts.scripts", *drain)
        steps_after.extend(checkpoints(tmp_path / "run"))
        assert len(steps_after) < 10, "the node would go now"
        return torch.nn.functional.cross_entropy(output, target)

    def late(config):
        if torch.distributed.get_rank() == 1:
            report_now = ray.train.report
            ray.train.report = lambda *given, **named: time.sleep(1) or report_now(*given, **named)
        train_loop(config)

    steps_after, endless = [], images | {"steps_per_epoch": 10**9, "loss": loss}
    once = FailureConfig(max_preemption_failures=0, relax_collectives_on_preemption=True)
    try:
        with pytest.raises(ray.train.TrainingFailedError, match="the node would go now"):
            fit(late, endless, tmp_path, on_spot, failure_config=once)
    finally:
        cluster.remove_node(spot)
    (saved,) = checkpoints(tmp_path / "run")
    assert saved.parent.name == f"checkpoint_{load(saved)['progress']['step']:09d}_unscored"


def test_fsdp_is_restarted_after_a_kill_and_reports_only_whole_checkpoints(images, tmp_path):
    config = images | {"model": "small_cnn", "strategy": "fsdp", "checkpoint_every_steps": 3}
    on_ranks(2, lambda: train_loop(config | {"storage_path": tmp_path, "name": "plain"}))

    def function():
        tell = ray.train.report

        def checked(metrics, checkpoint, **options):
            assert checkpoint is None or load(checkpoint)["metrics"]["step"] == metrics["step"]
            tell(metrics, checkpoint=checkpoint, **options)

        ray.train.report = checked
        train_loop(config | {"loss": KillOnce(tmp_path / "killed", 8)})

    result = fit(function, None, tmp_path, failure_config=FailureConfig(max_failures=1))
    assert (tmp_path / "killed").exists()
    assert_same_weights(result.checkpoint, tmp_path / "plain")
    assert [metrics["step"] for _, metrics in result.best_checkpoints][-2:] == [6, 8]
