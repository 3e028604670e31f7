"""Sums metrics by name: on the device for each rank, and then over all ranks."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from ray_wds.training.group import Group
from ray_wds.training.step.objective import BatchResult, Count


@dataclass
class Totals:
    """Each metric's sum, and the count that it is over."""

    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, other: "Totals") -> None:
        for name, count in other.counts.items():
            self.sums[name] = self.sums.get(name, 0.0) + other.sums[name]
            self.counts[name] = self.counts.get(name, 0.0) + count

    def means(self, prefix: str) -> dict[str, float]:
        """Return the means, named PREFIX_NAME. There is always a loss, if only NaN."""
        means = {f"{prefix}_loss": float("nan")}
        for name, count in self.counts.items():
            if count:
                means[f"{prefix}_{name}"] = self.sums[name] / count
        return means


class Tally:
    """One rank's running sums. They stay on its device, so that adding to them never waits."""

    def __init__(self, device: torch.device) -> None:
        self._sums: defaultdict[str, torch.Tensor] = defaultdict(
            lambda: torch.zeros((), dtype=torch.float64, device=device)
        )
        self._counts: defaultdict[str, Count] = defaultdict(float)

    @property
    def loss_sum(self) -> torch.Tensor:
        return self._sums["loss"]

    def add(self, result: BatchResult) -> None:
        counted = result.counted
        if isinstance(counted, torch.Tensor):
            self._sums["loss"].add_(result.loss.detach() * counted)
        elif counted:
            self._sums["loss"].add_(result.loss.detach(), alpha=counted)
        else:  # its means are over nothing, and may well be NaN
            return
        self._counts["loss"] += counted
        for name, (total, over) in result.sums.items():
            self._sums[name].add_(total)
            self._counts[name] += over

    def over_ranks(self, group: Group) -> Totals:
        """Return the totals of all ranks. Each must call this, and it waits for the device."""
        sums = {name: self._sums[name].item() for name in self._counts}
        counts = {name: float(count) for name, count in self._counts.items()}
        return Totals(group.sum_by_name(sums), group.sum_by_name(counts))
