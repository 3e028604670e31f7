"""`ray-wds bench`."""

from dataclasses import dataclass

from ray_wds.cli.flags import find_modules_here, parse
from ray_wds.cli.output import say, table
from ray_wds.cli.shard_options import ImageOptions


@dataclass(frozen=True, kw_only=True)
class Options(ImageOptions):
    """Measure the loader on your shards, by stage and by worker count."""

    transform: str | None = None
    """A transform of your own, as module:function, instead of the preset."""
    raw: bool = False
    """Only read the samples."""
    batch_size: int = 64
    """Samples per batch."""
    loader_workers: tuple[int, ...] = ()
    """Worker counts to try; by default 0, 1, 2, 4 and on, up to the cores."""
    seconds: float = 3
    """How long each measurement lasts."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "bench", arguments)
    from ray_wds.base.fork_pool import usable_cores
    from ray_wds.data.loader.loader import Loader
    from ray_wds.tools import profiling
    from ray_wds.training.named import resolve

    find_modules_here()
    source, cores = options.source(), usable_cores()
    transform = resolve("transform", options.transform) if options.transform else options.images()

    def loader(workers: int) -> Loader:
        return Loader(
            source,
            options.batch_size,
            shuffle=True,
            transform=None if options.raw else transform,
            num_workers=workers,
            world_size=1,
        )

    stages = profiling.time_stages(loader(0), options.seconds)
    total = sum(stages.values())
    table(
        ["stage", "µs per sample", "share"], [(s, t, f"{t / total:.0%}") for s, t in stages.items()]
    )
    say()
    counts = options.loader_workers or sorted(
        {0, cores, *(1 << i for i in range(cores.bit_length()))}
    )
    rates = {workers: profiling.throughput(loader(workers), options.seconds) for workers in counts}
    table(["loader workers", "samples/s"], rates.items())
    say()
    say(profiling.advice(stages, rates))
