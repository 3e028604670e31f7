"""Population-based training: each epoch, weak trials go on from a strong one's checkpoint.

python examples/tune_pbt.py TRAIN_SHARDS VAL_SHARDS
"""

import os
import sys

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from ray_wds import DataSource, DistributedTrainableCreator, train_loop


def main(train_shards: str, val_shards: str, trials: int = 4, epochs: int = 8) -> tune.Result:
    search = {"lr": tune.loguniform(1e-4, 0.1), "momentum": [0.5, 0.8, 0.9]}
    results = tune.Tuner(
        DistributedTrainableCreator(train_loop, num_workers=2),
        param_space={
            "train_shards": DataSource(train_shards),
            "val_shards": DataSource(val_shards),
            "model": "small_cnn",
            "num_classes": 10,
            "preset": "plain",
            "epochs": epochs,
        },
        tune_config=tune.TuneConfig(
            metric="val_acc",
            mode="max",
            scheduler=PopulationBasedTraining(
                "training_iteration", perturbation_interval=1, hyperparam_mutations=search
            ),
            num_samples=trials,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=os.path.abspath("runs")),
    ).fit()
    return results.get_best_result()


if __name__ == "__main__":
    best = main(*sys.argv[1:3])
    print(best.metrics["val_acc"], best.config["lr"], best.checkpoint.path)
