"""What a trial reserves: from a ScalingConfig or the old keywords, and then the trial's config."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray import tune

from ray_wds.base.errors import ConfigError, check_count

_ACCELERATOR = "accelerator_type:"
Labels = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Reservation:
    num_workers: int
    bundle: dict[str, float]  # one worker's resources
    strategy: str = "PACK"
    labels: Labels | list[Labels] | None = None

    @classmethod
    def from_scaling_config(cls, scaling: Any) -> "Reservation":
        if not isinstance(scaling.num_workers, int):
            raise ConfigError(
                f"A trial reserves all its workers at once, so num_workers cannot be the elastic "
                f"range {scaling.num_workers}. Give one number."
            )
        if getattr(scaling, "use_tpu", False):
            raise ConfigError("A trial cannot reserve TPUs; the adapter runs on CPUs and GPUs.")
        given = scaling.resources_per_worker
        bundle = {"GPU" if scaling.use_gpu else "CPU": 1} if given is None else dict(given)
        if scaling.use_gpu:
            bundle.setdefault("GPU", 1)
        if scaling.accelerator_type:
            bundle.setdefault(_ACCELERATOR + scaling.accelerator_type, 0.001)
        return cls(
            num_workers=scaling.num_workers,
            bundle=bundle,
            strategy=scaling.placement_strategy,
            labels=getattr(scaling, "label_selector", None),
        ).changed_by({})

    def changed_by(self, config: Mapping[str, Any]) -> "Reservation":
        """Apply the keys `num_workers`, `num_cpus_per_worker` and `use_gpu`, where given."""
        bundle, count = dict(self.bundle), config.get("num_workers")
        count = self.num_workers if count is None else count
        count = int(count) if isinstance(count, float) and count.is_integer() else count
        check_count("num_workers", count)
        if (cpus := config.get("num_cpus_per_worker")) is not None:
            if isinstance(cpus, str) or cpus < 0:
                raise ConfigError(f"num_cpus_per_worker must be 0 or more, not {cpus!r}.")
            bundle["CPU"] = float(cpus)
        if config.get("use_gpu"):
            bundle["GPU"] = bundle.get("GPU") or 1
        elif config.get("use_gpu") is not None:
            bundle = {k: v for k, v in bundle.items() if not k.startswith(("GPU", _ACCELERATOR))}
            bundle = bundle or {"CPU": 1}
        bundle = {name: amount for name, amount in bundle.items() if amount}
        if not bundle:
            raise ConfigError("Each worker must reserve something: give it a CPU, or part of one.")
        if isinstance(self.labels, list) and len(self.labels) != count:
            raise ConfigError(f"label_selector has {len(self.labels)} entries for {count} workers.")
        return dataclasses.replace(self, num_workers=int(count), bundle=bundle)

    def factory(self) -> tune.PlacementGroupFactory:
        # The empty first bundle puts the trial's own process beside rank 0, at no cost.
        bundles = [{}, *(dict(self.bundle) for _ in range(self.num_workers))]
        labels = [self.labels] * self.num_workers if isinstance(self.labels, dict) else self.labels
        options = {"bundle_label_selector": labels} if labels else {}
        return tune.PlacementGroupFactory(bundles, self.strategy, **options)
