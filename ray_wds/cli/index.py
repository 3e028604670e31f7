"""`ray-wds index`."""

import os
import shlex
from dataclasses import dataclass

from ray_wds.base.errors import ConfigError
from ray_wds.base.values import as_path, format_count
from ray_wds.cli.flags import parse
from ray_wds.cli.output import say
from ray_wds.cli.shard_options import ShardOptions
from ray_wds.source import index_writer
from ray_wds.source.count_files import INDEX_NAME
from ray_wds.source.count_formats import OFFSETS
from ray_wds.storage.locations import redact
from ray_wds.storage.patterns import absolute


@dataclass(frozen=True, kw_only=True)
class Options(ShardOptions):
    """Write the shards' counts and offsets, which are used if put beside them."""

    output: str = "index.json"
    """Path or URL of the index. The offsets go beside it."""
    address: str | None = None
    """Ray cluster to run on, such as auto or HEAD:6379."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "index", arguments)
    source, path = options.source(counts=False), absolute(as_path("--output", options.output))
    if not source.shard_list.is_whole:
        raise ConfigError("A view's file holds its counts already. Index the shards themselves.")
    executor, (part,) = None, source.parts
    if options.address:
        from ray_wds.launch.indexing import OnRay

        executor = OnRay(options.address, part.options)
    index = index_writer.write_index_of(part.listing, path, executor)
    samples = sum(each["nsamples"] for each in index["shardlist"])
    shards = format_count(len(index["shardlist"]), "shard")
    say(f"Wrote {redact(options.output)}: {samples:,} samples in {shards}")
    if OFFSETS in index:
        offsets = redact(index_writer.offsets_beside(options.output))
        say(f"Wrote {offsets}. With both files beside them, remote shards are read by range.")
    _say_if_it_cannot_move(part.listing.urls, path)


def _say_if_it_cannot_move(shards: list[str], index: str) -> None:
    folder, *others = {os.path.dirname(shard) for shard in shards}
    if os.path.isabs(folder) and not others and folder != os.path.dirname(index):
        beside = os.path.join(os.path.relpath(folder), INDEX_NAME)
        say(
            "This index names the shards by their path from its own folder, so it cannot be moved "
            f"to them. For one that lies beside them, pass --output {shlex.quote(beside)}"
        )
