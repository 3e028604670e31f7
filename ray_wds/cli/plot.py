"""`ray-wds plot`. The drawing is in plots.py, so that `--help` loads no matplotlib."""

from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from ray_wds.base.errors import ConfigError
from ray_wds.cli.flags import parse
from ray_wds.cli.output import say
from ray_wds.training.config_keys import as_location


@dataclass(frozen=True, kw_only=True)
class Options:
    """Draw the curves of a run or a sweep."""

    folder: Positional[str]
    """Its path or URL."""
    output: str | None = None
    """The PNG to write; by default plot.png in that folder."""
    metric: str | None = None
    """What to draw; by default a run's scores, or what ranks a sweep."""
    mode: Literal["min", "max"] | None = None
    """Whether min or max is a sweep's best."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "plot", arguments)
    from ray_wds.cli import plots
    from ray_wds.training.storage_path import StoragePath

    folder = StoragePath.at(as_location("FOLDER", options.folder))
    output = folder / plots.FILE_NAME
    if options.output is not None:
        output = StoragePath.at(as_location("output", options.output))
    if not output.name.lower().endswith(".png"):
        raise ConfigError(f"plot writes a PNG, so {output.name} would mislead. End it in .png.")
    plots.plot(folder, output, options.metric, options.mode)
    say(f"Wrote {output}")
