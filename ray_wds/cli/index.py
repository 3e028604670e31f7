"""`ray-wds index`."""

from dataclasses import dataclass

from ray_wds.base.errors import ConfigError
from ray_wds.cli.output import say
from ray_wds.cli.parsing.flags import parse
from ray_wds.cli.parsing.shard_options import ShardOptions
from ray_wds.data.source.writing.index_writer import write_index_of


@dataclass(frozen=True, kw_only=True)
class Options(ShardOptions):
    """Count the samples in shards and write a wids index, which is used if put beside them."""

    output: str = "index.json"
    """The file to write."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "index", arguments)
    source = options.source(counts=False)
    if not source.view.is_whole:
        raise ConfigError("A view's file holds its counts already. Index the shards themselves.")
    write_index_of(source.catalog.parts[0], options.output)
    say(f"Wrote {options.output}: {len(source):,} samples in {len(source.catalog.urls):,} shards")
