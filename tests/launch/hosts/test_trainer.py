"""`train_loop`, `report` and `distributed_checkpoint_dir` under a stock TorchTrainer."""

import json
import os
from pathlib import Path

import pytest
import ray.train
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import ray_wds
from ray_wds import ConfigError, distributed_checkpoint_dir, report, train_loop
from ray_wds.launch.ray_private import SNAPSHOT_FILE, snapshot_folders
from tests.support.processes import on_ranks, python
from tests.support.runs import KillOnce, assert_same_weights, checkpoints, load

pytestmark = pytest.mark.usefixtures("cluster")


def fit(function, config, folder, workers=2, selector=None, **options):
    run = RunConfig(name="run", storage_path=str(folder), **options)
    scaling = ScalingConfig(num_workers=workers, **{"label_selector": selector} if selector else {})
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


def test_the_helpers_and_the_checks_on_an_elastic_trainer(images, tmp_path):
    def function():
        rank = ray.train.get_context().get_world_rank()
        with pytest.raises(ConfigError, match=r"num_workers=5, but the world size is 2"):
            train_loop(images | {"num_workers": 5})
        with pytest.raises(ConfigError, match="workers run in another directory"):
            train_loop(images | {"train_shards": "data/train.tar"})
        assert train_loop(images | {"epochs": 2})["step"] == 16
        with distributed_checkpoint_dir(step=0) as path:
            Path(path, f"from-{rank}").touch()
        report(in_adapter=ray_wds.is_distributed_trainable())
        assert not os.path.exists(path)

    train_loop(images | {"storage_path": tmp_path, "name": "run"})  # its first epoch, without Ray
    result = fit(function, None, tmp_path, workers=(2, 2))
    assert result.metrics == {"in_adapter": False}
    assert os.listdir(result.checkpoint.path) == ["from-0"]
    assert result.best_checkpoints[0][1]["step"] == 16


@pytest.mark.skipif(not hasattr(ray.train, "get_preemption_info"), reason="Ray gives no warning")
def test_a_warning_of_preemption_brings_a_checkpoint(cluster, images, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S", "0.1")
    spot, address = cluster.add_node(num_cpus=2, object_store_memory=10**8), cluster.address
    drain = ["drain-node", "--address", address, "--node-id", spot.node_id]
    drain += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "a test"]
    drain += ["--deadline-remaining-seconds", 300]
    on_spot = {"ray.io/node-id": spot.node_id}

    def loss(output, target):
        if torch.distributed.get_rank() == 0 and not (tmp_path / "warned").exists():
            (tmp_path / "warned").touch()
            python("-m", "ray.scripts.scripts", *drain)
        assert not checkpoints(tmp_path / "run"), "the node would go now"
        return torch.nn.functional.cross_entropy(output, target)

    endless = images | {"steps_per_epoch": 10**9, "loss": loss}
    once = FailureConfig(max_preemption_failures=0)
    try:
        with pytest.raises(ray.train.TrainingFailedError, match="the node would go now"):
            fit(train_loop, endless, tmp_path, selector=on_spot, failure_config=once)
    finally:
        cluster.remove_node(spot)
    (saved,) = checkpoints(tmp_path / "run")
    assert saved.parent.name == f"checkpoint_{load(saved)['progress']['step']:09d}_unscored"
