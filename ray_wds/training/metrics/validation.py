"""Validation: every sample once over all ranks, by rank 0's model."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ray_wds.data.loader.loader import Loader
from ray_wds.training.group import Group
from ray_wds.training.metrics.scorer import Scorer
from ray_wds.training.step import modes
from ray_wds.training.step.objective import BatchResult, Objective
from ray_wds.training.step.seeds import seed_validation
from ray_wds.training.stopping import UntilSigterm

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Validation:
    """Scores models on the validation set.

    Attributes:
        loader: None on a rank that has no sample, which then only joins the sums.
        models: By the prefix of their metrics: "val", and perhaps "val_ema".
        fears_mixing: Whether the samples have class labels, and training's `collate_fn` joins them.
    """

    loader: Loader | None
    models: Mapping[str, nn.Module]
    objective: Objective
    metrics: Mapping[str, Any]
    group: Group
    seed: int
    fears_mixing: bool

    def run(self, tell_progress: Callable[[str], None]) -> dict[str, float] | None:
        """Return the metrics, or None on every rank if SIGTERM cuts the validation short."""
        group, loader, loss = self.group, self.loader, self.objective.loss
        for model in self.models.values():  # BatchNorm's statistics differ between ranks
            group.copy_from_first(model.buffers())
        group.copy_from_first(loss.buffers())
        seed_validation(self.seed, group.rank, group.device)
        if loader is not None:
            loader.set_epoch(0)  # the same samples and random draws each time
        scorers = {prefix: Scorer(self.metrics, group) for prefix in self.models}
        steps, samples = UntilSigterm(() if loader is None else loader, group), 0
        with modes.evaluating(loss.module, *self.models.values()):
            for number, batches in enumerate(steps, 1):
                assert loader is not None
                tell_progress(f"validating {number:,} of {len(loader):,}")
                samples += loader.batch_info.samples
                for batch, size in zip(batches, loader.batch_info.micro_batch_samples, strict=True):
                    if size:
                        self._score(batch, size, scorers)
        if steps.was_cut_short:
            return None
        scores: dict[str, float] = {}
        for prefix, scorer in scorers.items():
            scores |= scorer.over_ranks(prefix)
        return scores | {"val_samples": int(group.sum_by_name({"samples": samples})["samples"])}

    def _score(self, batch: Any, samples: int, scorers: dict[str, Scorer]) -> None:
        for prefix, scorer in scorers.items():
            # `compute_loss` may take entries out of a dict, and the next model needs them too.
            own = dict(batch) if type(batch) is dict else batch
            result = self.objective.examine(self.models[prefix], own, samples, scorer.wants_output)
            self._warn_of_mixing(result)
            scorer.add(result)

    def _warn_of_mixing(self, result: BatchResult) -> None:
        target = result.target
        are_labels = hasattr(target, "is_floating_point") and not target.is_floating_point()
        if self.fears_mixing and not are_labels:
            self.fears_mixing = False
            log.warning(
                "collate_fn also runs in validation, where it has turned the labels into something "
                "else, as MixUp does. So val_loss is of mixed samples, and val_acc is missing. Mix "
                "in batch_transform, which only training sees, or give val_collate_fn."
            )
