"""Sweeps with and without `ElasticScheduler`, on 8 logical workers and a model that sleeps.

ASHA decides by the order in which results arrive, so two sweeps seldom do the same work. The fixed
one therefore stops each trial where ASHA stopped it in the growing one.
"""

import itertools
import statistics
import tempfile
import time

import ray
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from ray_wds import DistributedTrainableCreator, ElasticScheduler, train_loop
from tests.support.shards import write_images

WORKERS, TRIALS, EPOCHS = 8, 16, 32
SAMPLES, BATCH, EPOCH_S = 256, 64, 8  # an epoch takes so long on one worker


class Sleeper(torch.nn.Linear):
    def __init__(self, num_classes):
        super().__init__(3 * 8 * 8, num_classes)

    def forward(self, images):
        time.sleep(self.training * len(images) * EPOCH_S / SAMPLES)
        return super().forward(images.flatten(1))


class Results(tune.Callback):
    def __init__(self):
        self.rows = {}

    def on_trial_result(self, trial, result, **_):
        self.rows.setdefault(result["config"]["lr"], []).append(result | {"at": time.monotonic()})


class Noting(ElasticScheduler):
    decisions = ()

    def _grant(self, trial, workers):
        self.decisions += ((trial.config["lr"], workers, time.monotonic()),)
        super()._grant(trial, workers)


def sweep(rates, scheduler=None, stop=None):
    """Return the wall time, and each trial's results by its rate."""
    ray.init(num_cpus=WORKERS, include_dashboard=False, log_to_driver=False, logging_level=40)
    with tempfile.TemporaryDirectory() as folder:
        shards = write_images(folder, [SAMPLES])
        config = {"train_shards": shards, "val_shards": shards, "model": Sleeper, "num_classes": 3}
        config |= {"preset": "plain", "epochs": EPOCHS, "global_batch_size": BATCH, "trackers": []}
        config |= {"loader_workers": 0, "momentum": 0, "lr": tune.grid_search(rates)}
        options = {"metric": "val_loss", "mode": "min", "reuse_actors": True, "verbose": 0}
        start, results = time.perf_counter(), Results()
        trainable = DistributedTrainableCreator(train_loop)
        options |= {"scheduler": scheduler, "callbacks": [results], "storage_path": folder}
        tune.run(trainable, config=config, stop=stop, **options)
        seconds = time.perf_counter() - start
    ray.shutdown()
    return seconds, results.rows


def compare(name, rates, scheduler=None):
    elastic = Noting(scheduler, max_workers=WORKERS)
    grown_s, grown = sweep(rates, elastic)
    ends = {lr: rows[-1]["step"] for lr, rows in grown.items()}
    fixed_s, fixed = sweep(rates, stop=lambda _, row: row["step"] >= ends[row["config"]["lr"]])
    scores = [
        {
            (lr, row["epoch"]): row["val_loss"]
            for lr in rates
            for row in reversed(rows[lr])
            if row["epoch"]
        }
        for rows in (fixed, grown)
    ]
    error = max(abs(scores[0][key] - scores[1][key]) for key in scores[0].keys() & scores[1].keys())
    print(f"{name}: {fixed_s:.0f} s, and {grown_s:.0f} s growing: {fixed_s / grown_s:.2f}x.")
    print(f"  Scores differ by {error:.1e}. Epochs: {len(scores[0])} and {len(scores[1])}.")
    if len(rates) == 1:
        stays, grows = (
            rows[rates[0]][-1]["at"] - rows[rates[0]][0]["at"] for rows in (fixed, grown)
        )
        print(f"  From its first report: {stays:.0f} s and {grows:.0f} s: {stays / grows:.2f}x.")
    pauses = []
    for lr, rows in grown.items():
        for before, after in itertools.pairwise(rows):
            if after["workers"] != before["workers"]:
                steps = after["step"] - before["step"]
                trained = steps * -(-BATCH // after["workers"]) * EPOCH_S / SAMPLES
                decided = min(
                    t for its, n, t in elastic.decisions if its == lr and n > before["workers"]
                )
                pauses.append(after["at"] - before["at"] - trained)
                print(
                    f"  {before['workers']} to {after['workers']} workers: the next step came "
                    f"{before['at'] + pauses[-1] - decided:.1f} s after the decision, and training "
                    f"stood still for {pauses[-1]:.1f} s"
                )
    print(f"  The median pause was {statistics.median(pauses):.1f} s.", flush=True)


def main():
    compare("One long trial", [0.01])
    rates = [0.02 * 0.8 ** (number * 7 % TRIALS) for number in range(TRIALS)]
    compare("ASHA", rates, ASHAScheduler(max_t=EPOCHS, reduction_factor=4))


if __name__ == "__main__":
    main()
