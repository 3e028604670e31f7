"""`ray-wds tune`."""

from ray_wds.base.errors import tidy
from ray_wds.base.system.sigterm import Preempted
from ray_wds.cli.output import say, table
from ray_wds.cli.parsing.options import TuneOptions
from ray_wds.cli.parsing.settings import parse_with_config


def main(arguments: list[str]) -> int:
    options, config = parse_with_config(TuneOptions, "tune", arguments)
    from ray_wds.launch.driver.jobs import how_to_continue
    from ray_wds.launch.driver.sweep_checks import default_metric
    from ray_wds.launch.driver.sweeps import Sweep

    own = {name: getattr(options, name) for name in TuneOptions.__annotations__}
    own["metric"] = options.metric or default_metric(config)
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
    table(["trial", f"best {own['metric']}", "epochs", *keys], rows)
    for trial in trials:
        if trial.error:
            say(f"Trial {trial.name} failed: {tidy(trial.error)}")
    if not trials or trials[0].checkpoint is None:
        say("No trial reached a score.")
        return 1
    say(f"Best checkpoint: {trials[0].checkpoint}")
    return 0
