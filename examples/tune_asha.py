"""Random search over `train_loop`, two ranks a trial, with ASHA stopping the weak trials.

python examples/tune_asha.py TRAIN_SHARDS VAL_SHARDS
"""

import os
import sys

from ray import tune
from ray.train import ScalingConfig
from ray.tune.schedulers import ASHAScheduler

from ray_wds import DataSource, DistributedTrainableCreator, train_loop


def main(train_shards: str, val_shards: str, trials: int = 8, epochs: int = 8) -> tune.Result:
    results = tune.Tuner(
        DistributedTrainableCreator(train_loop, scaling_config=ScalingConfig(num_workers=2)),
        param_space={
            "train_shards": DataSource(train_shards),  # which makes a relative path absolute
            "val_shards": DataSource(val_shards),
            "model": "small_cnn",
            "num_classes": 10,
            "preset": "plain",
            "epochs": epochs,
            "lr": tune.loguniform(1e-4, 0.2),
            "global_batch_size": tune.choice([32, 64, 128]),
        },
        tune_config=tune.TuneConfig(
            metric="val_acc",
            mode="max",
            scheduler=ASHAScheduler(max_t=epochs),
            num_samples=trials,
            reuse_actors=True,  # the next trial starts on warm workers
        ),
        run_config=tune.RunConfig(storage_path=os.path.abspath("runs")),
    ).fit()
    return results.get_best_result()


if __name__ == "__main__":
    best = main(*sys.argv[1:3])
    print(best.metrics["val_acc"], best.config["lr"], best.checkpoint.path)
