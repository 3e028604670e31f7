"""The same 8-trial sweep through the adapter, and through Ray's documented route."""

import tempfile
import time

import ray
from ray import tune

from ray_wds import DistributedTrainableCreator, train_loop
from tests.support.shards import write_images

RANKS = 2


def documented_route(config: dict) -> None:
    """A driver function that fits a TorchTrainer, as Ray's guide to tuning Ray Train has it."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    run = RunConfig(
        tune.get_context().get_trial_id(), config["storage_path"], callbacks=[TuneReportCallback()]
    )
    scaling = ScalingConfig(num_workers=RANKS)
    TorchTrainer(train_loop, train_loop_config=config, scaling_config=scaling, run_config=run).fit()


def time_sweep(trainable, cpus: int) -> tuple[float, list[float]]:
    ray.init(num_cpus=cpus, include_dashboard=False, log_to_driver=False)
    with tempfile.TemporaryDirectory() as folder:
        shards = write_images(folder, [200, 120])
        config = {"train_shards": shards, "val_shards": shards, "storage_path": folder}
        config |= {"model": "trivial", "num_classes": 3, "preset": "plain", "epochs": 2}
        config |= {"loader_workers": 0, "lr": tune.grid_search([0.001 * n for n in range(1, 9)])}
        start = time.perf_counter()
        options = {"reuse_actors": True, "max_concurrent_trials": 1, "verbose": 0}
        analysis = tune.run(trainable, config=config, storage_path=folder, **options)
        seconds = time.perf_counter() - start
    ray.shutdown()
    return seconds, [trial.last_result["val_loss"] for trial in analysis.trials]


def main() -> None:
    adapter = DistributedTrainableCreator(train_loop, num_workers=RANKS)
    before, our_scores = time_sweep(adapter, RANKS)
    theirs, their_scores = time_sweep(documented_route, RANKS + 1)  # its driver takes a CPU
    after, _ = time_sweep(adapter, RANKS)  # a drift in the machine's speed shows here
    assert our_scores == their_scores
    print(
        f"8 trials: {before:.1f} and {after:.1f} s through the adapter, {theirs:.1f} s by Ray's "
        f"route, {theirs / max(before, after):.1f}x the slower"
    )


if __name__ == "__main__":
    main()
