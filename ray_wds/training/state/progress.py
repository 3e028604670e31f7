"""How far a run is."""

import dataclasses
import uuid
from dataclasses import dataclass, field
from typing import Any


def new_run_id() -> str:
    return uuid.uuid4().hex


@dataclass(kw_only=True)
class RunProgress:
    """The run's counters. With the config, they are all the state that the schedule has."""

    global_batch: int
    batch_keys: list[int | None]  # the config's values that `global_batch` came from
    step: int = 0
    samples_seen: int = 0
    lr: float = 0.0  # of the latest step
    iteration: int = 0  # scheduled validations, which Tune's schedulers count
    scores: dict[str, Any] = field(default_factory=dict)  # of the latest validation
    scored_step: int = 0
    owes_validation: bool = False  # whether SIGTERM cut this step's scheduled validation short
    judged_step: int = -1  # the latest whose validation the callbacks and `Best` have seen
    was_stopped: bool = False  # by a callback
    run_id: str = field(default_factory=new_run_id)

    @property
    def is_scored(self) -> bool:
        """Whether `scores` describes the weights of this very step."""
        return self.scored_step == self.step

    @property
    def lacks_fair_score(self) -> bool:
        """Until its first scheduled validation, a trial is scored each time its steps double."""
        return not self.scores or (self.iteration == 0 and self.step >= 2 * self.scored_step)

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The global batch stays what it was at any world size, unless the config changes it."""
        if state["batch_keys"] != self.batch_keys:
            state = state | {"global_batch": self.global_batch, "batch_keys": self.batch_keys}
        for name, value in state.items():
            setattr(self, name, value)
