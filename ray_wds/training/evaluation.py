"""Validation: every sample once over all ranks, by rank 0's model."""

import torch

from ray_wds.data.loader.loader import Loader
from ray_wds.training.group import Group
from ray_wds.training.step.learner import Learner
from ray_wds.training.step.objective import Tally, means


def evaluate(learner: Learner, loader: Loader | None, group: Group) -> dict[str, float]:
    """Return the `val_` metrics. A rank without a loader only joins the sums."""
    model, tally = learner.model, Tally(group.device)
    group.copy_from_first(model.buffers())  # BatchNorm's statistics differ between ranks
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    if loader is not None:
        loader.set_epoch(0)  # the same samples and random draws each time
        with torch.no_grad():
            for batch in loader:
                if not loader.is_stand_in:
                    tally.add(*learner.objective(model, batch), samples=loader._latest[0])
    for module, training in modes:
        module.training = training
    totals = group.totals(tally.sums, tally.samples, tally.classified)
    return means("val", *totals) | {"val_samples": int(totals[2])}
