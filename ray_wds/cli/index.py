"""`ray-wds index`."""

from dataclasses import dataclass

from ray_wds.cli.flags import parse
from ray_wds.cli.output import say
from ray_wds.cli.shard_options import ShardOptions
from ray_wds.data.source.writing.index_writer import write_index_of


@dataclass(frozen=True, kw_only=True)
class Options(ShardOptions):
    """Count the samples in shards and write a wids index, which is used if put beside them."""

    output: str = "index.json"
    """The file to write."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "index", arguments)
    source = options.source(counts=False)
    write_index_of(source.catalog, options.output)
    say(f"Wrote {options.output}: {len(source):,} samples in {len(source.catalog.urls):,} shards")
