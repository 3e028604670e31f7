"""`ray-wds map`."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import format_count
from ray_wds.cli.flags import find_modules_here, like_key, parse
from ray_wds.cli.output import say
from ray_wds.cli.shard_options import WhereOptions
from ray_wds.storage.locations import redact
from ray_wds.training.named import is_name


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags that are arguments of `map_shards`."""

    batch_size: int | None = None
    """Give the function lists of this many samples."""
    num_workers: int | None = None
    """By default one per CPU, or with --use-gpu per GPU."""
    use_gpu: bool = False
    """Give each worker a GPU."""
    num_gpus_per_worker: float | None = None
    """A share of a GPU, such as 0.5."""
    num_cpus_per_worker: float = 1
    """CPUs that each reserves."""
    address: str | None = None
    """Ray cluster to run on, such as auto or HEAD:6379."""
    wait_for_nodes: bool = False
    """Wait for nodes to join, instead of refusing a cluster that is too small."""
    overwrite: bool = False
    """Remove an earlier output."""
    allow_changed_function: bool = False
    """Go on with an output that another function began."""
    on_error: Literal["raise", "skip"] = like_key("on_error")
    max_skip_share: float = 0.05
    """Stop if a larger share is skipped."""
    stall_timeout_s: float = 600
    """Stop if one call takes this long; 0 for never."""
    seed: int = 0
    """Seeds the function's random numbers."""


@dataclass(frozen=True, kw_only=True)
class Options(Settings, WhereOptions):
    """Write new shards from a function of each sample. Run it again to resume."""

    # These are one argument, since tyro would give all the words to the first of three.
    shards: Annotated[tuple[str, ...], Positional, arg(metavar="SHARDS ... FUNCTION OUTPUT")]
    """The shards, a module:function or module:Class, and a folder."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "map", arguments)
    if len(options.shards) < 3 or not is_name(options.shards[-2]):
        raise ConfigError(
            "Write ray-wds map SHARDS FUNCTION OUTPUT, where FUNCTION is module:name, as in: "
            "ray-wds map photos encoders:Encoder latents"
        )
    *shards, function, output = options.shards
    options = dataclasses.replace(options, shards=tuple(shards))
    find_modules_here()
    from ray_wds import map_shards

    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    source = options.selected(options.source())
    made = map_shards(source, function, output, **settings)
    samples = format_count(len(made), "sample")
    files = format_count(len(made.shard_list.urls), "shard")
    say(f"Wrote {samples} to {files} in {redact(output)}")
