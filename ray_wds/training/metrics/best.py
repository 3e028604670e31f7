"""Follows the best value of one metric, for keeping its checkpoint and for stopping early."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ray_wds.base.errors import ConfigError, unknown

_LOWER_IS_BETTER = re.compile(
    r"loss|^data_wait$|^skipped_samples$|"
    r"(^|_)(err(or)?|mae|mape|r?mse|l1|l2|nll|ppl|perplexity|[wc]er|fid|ece|bp[bcd])(\d*|_.*)$",
    re.IGNORECASE,
)


def mode_of(name: str, metrics: Mapping[str, Any] | None = None) -> str:
    """Return "min" or "max": as the config's torchmetrics object says, or else by the name."""
    own = (metrics or {}).get(name.removeprefix("val_").removeprefix("ema_"))
    higher_is_better = getattr(own, "higher_is_better", None)
    if higher_is_better is None:
        higher_is_better = not _LOWER_IS_BETTER.search(name)
    return "max" if higher_is_better else "min"


class Best:
    """The best validation so far. With no `metric`, it follows nothing."""

    def __init__(self, metric: str | None, mode: str, patience: int | None) -> None:
        self.metric, self.mode, self._patience = metric, mode, patience or math.inf
        self.value: float | None = None
        self.step: int | None = None
        self.waited = 0  # validations since

    @property
    def is_out_of_patience(self) -> bool:
        return self.waited >= self._patience

    def update(self, metrics: Mapping[str, Any]) -> None:
        if self.metric is None or self.metric not in metrics:
            return
        value = float(metrics[self.metric])
        sign = 1 if self.mode == "max" else -1
        if not math.isnan(value) and (self.value is None or sign * value > sign * self.value):
            self.value, self.step, self.waited = value, metrics["step"], 0
        else:
            self.waited += 1

    def check_reported(self, metrics: Mapping[str, Any]) -> None:
        if self.metric is not None and self.metric not in metrics:
            error = unknown("best_metric", self.metric, metrics)
            raise ConfigError(f"{error} This step has a checkpoint, so correct it and run again.")

    def state_dict(self) -> dict[str, Any]:
        names = ("metric", "mode", "value", "step", "waited")
        return {name: getattr(self, name) for name in names} if self.metric else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Under another metric, the record starts afresh."""
        if (state.get("metric"), state.get("mode")) == (self.metric, self.mode):
            self.value, self.step, self.waited = state["value"], state["step"], state["waited"]
