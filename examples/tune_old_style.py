"""A function written for Ray 1.x's DistributedTrainableCreator. Only its imports have changed.

python examples/tune_old_style.py
"""

import os

import torch
from ray import tune
from torch.nn.parallel import DistributedDataParallel

# Was: from ray.tune.integration.torch import DistributedTrainableCreator, ...
from ray_wds import DistributedTrainableCreator, distributed_checkpoint_dir


def train(config, checkpoint_dir=None):
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    first_epoch = 0
    if checkpoint_dir:
        first_epoch, weights = torch.load(os.path.join(checkpoint_dir, "checkpoint"))
        model.load_state_dict(weights)

    for epoch in range(first_epoch, 10):
        x = torch.randn(64, 1)
        loss = torch.nn.functional.mse_loss(model(x), 2 * x + 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with distributed_checkpoint_dir(step=epoch) as path:
            torch.save((epoch + 1, model.state_dict()), os.path.join(path, "checkpoint"))
        tune.report(mean_loss=loss.item())


def main() -> tune.ExperimentAnalysis:
    return tune.run(
        DistributedTrainableCreator(train, num_workers=2),
        config={"lr": tune.grid_search([0.001, 0.3])},
        metric="mean_loss",
        mode="min",
        storage_path=os.path.abspath("runs"),
    )


if __name__ == "__main__":
    analysis = main()
    print(analysis.best_config, analysis.best_checkpoint.path)
