"""`ray-wds index`."""

from dataclasses import dataclass

from ray_wds.cli.flags import parse
from ray_wds.cli.output import say
from ray_wds.cli.shard_options import ShardOptions


@dataclass(frozen=True, kw_only=True)
class Options(ShardOptions):
    """Count the samples in shards and write a wids index, which is used if put beside them."""

    output: str = "index.json"
    """The file to write."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "index", arguments)
    catalog = options.source(counts=False)._catalog
    catalog.write_index(options.output)
    say(f"Wrote {options.output}: {catalog.ends[-1]:,} samples in {len(catalog.urls):,} shards")
