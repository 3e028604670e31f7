"""`ray-wds tune`."""

from dataclasses import dataclass
from typing import Literal

from ray_wds.base.errors import tidy
from ray_wds.base.sigterm import Preempted
from ray_wds.cli.flags import parse_with_config
from ray_wds.cli.output import say, table
from ray_wds.launch.driver.cluster_options import ClusterOptions


@dataclass(frozen=True, kw_only=True)
class Options(ClusterOptions):
    """Sweep training settings. Running again under the same --name continues the sweep."""

    search: tuple[str, ...] = ()
    """What to vary: KEY=LOW:HIGH, KEY=log:LOW:HIGH, KEY=A,B,C or KEY=grid:A,B,C."""
    trials: int = 8
    """Random draws; each is repeated for every point of a grid."""
    scheduler: Literal["random", "asha", "pbt"] = "random"
    """random runs every trial to its end, asha stops weak ones, pbt clones strong ones."""
    metric: str = "val_acc"
    """What to rank by. A loss is minimised, and anything else maximised."""
    time_budget_s: float | None = None
    """Stop the sweep after this many seconds."""


def main(arguments: list[str]) -> int:
    options, config = parse_with_config(Options, "tune", arguments)
    from ray_wds.launch.driver.jobs import how_to_continue
    from ray_wds.launch.driver.sweeps import Sweep

    own = {name: getattr(options, name) for name in Options.__annotations__}
    try:
        trials = Sweep(config=config, cluster=options, **own).run()
    except KeyboardInterrupt:
        say(f"Interrupted. {how_to_continue(config)}")
        raise
    except Preempted:
        say(f"Stopped by SIGTERM. {how_to_continue(config)}")
        raise
    keys = list(trials[0].values) if trials else []
    rows = [(t.name, t.score, t.epochs, *t.values.values()) for t in trials]
    table(["trial", f"best {options.metric}", "epochs", *keys], rows)
    for trial in trials:
        if trial.error:
            say(f"Trial {trial.name} failed: {tidy(trial.error)}")
    if not trials or trials[0].checkpoint is None:
        say("No trial reached a score.")
        return 1
    say(f"Best checkpoint: {trials[0].checkpoint}")
    return 0
