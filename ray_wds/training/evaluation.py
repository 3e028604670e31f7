"""Validation: every sample once over all ranks, by rank 0's model."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ray_wds.data.loader.loader import Loader
from ray_wds.training.group import Group
from ray_wds.training.metrics.tally import Tally
from ray_wds.training.step.objective import Objective
from ray_wds.training.stopping import UntilSigterm


def evaluate(
    model: nn.Module, objective: Objective, loader: Loader | None, group: Group
) -> dict[str, float] | None:
    """Return the `val_` metrics, or None on every rank if SIGTERM cuts the validation short.

    A rank without a loader only joins the sums.
    """
    group.copy_from_first(model.buffers())  # BatchNorm's statistics differ between ranks
    tally, samples = Tally(group.device), 0
    if loader is not None:
        loader.set_epoch(0)  # the same samples and random draws each time
    batches = UntilSigterm(() if loader is None else loader, group)
    with _in_eval_mode(model), torch.no_grad():
        for batch in batches:
            if loader is not None and not loader.is_stand_in:
                tally.add(objective(model, batch, loader.batch_info.samples))
                samples += loader.batch_info.samples
    if batches.was_cut_short:
        return None
    means = tally.over_ranks(group).means("val")
    return means | {"val_samples": int(group.sum_by_name({"samples": samples})["samples"])}


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    yield
    for module, training in modes:
        module.training = training
