"""`ray-wds bench`: times each stage in one process, and the whole loader by worker count."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray_wds.cli.flags import find_modules_here, parse
from ray_wds.cli.output import say, table
from ray_wds.cli.shard_options import BatchOptions, PresetOptions

if TYPE_CHECKING:
    from ray_wds.loader.loader import Loader

_READ, _TRANSFORM, _FINISH = "fetch and read", "transform and collate", "finish"


@dataclass(frozen=True, kw_only=True)
class Options(BatchOptions, PresetOptions):
    """Measure the loader on your shards, by stage and by worker count."""

    transform: str | None = None
    """A module:function to use instead of the preset."""
    raw: bool = False
    """Only read the samples."""
    loader_workers: tuple[int, ...] = ()
    """Worker counts to try; by default up to the cores."""
    seconds: float = 3
    """How long each measurement lasts."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "bench", arguments)
    from ray_wds.base.fork_pool import usable_cores
    from ray_wds.loader.loader import Loader
    from ray_wds.vision import Images
    from ray_wds.vision.native import route

    find_modules_here()
    source, cores = options.source(), usable_cores()
    transform = None if options.raw else options.made_transform(options.transform)
    if isinstance(transform, Images):
        say(f"JPEGs are decoded by {route()}.")
        say()

    def loader(**more: Any) -> Loader:
        size, blocks = options.batch_size_for(source), options.block_size
        return Loader(source, size, shuffle=True, block_size=blocks, world_size=1, **more)

    loader(transform=transform).peek()  # pays for imports, and refuses a cache that is too small
    stages, unit = _time_stages(loader(collate_fn=list), transform, options.seconds)
    total = sum(stages.values())
    rows = [(stage, micros, f"{micros / total:.0%}") for stage, micros in stages.items()]
    table(["stage", f"µs per {unit}", "share"], rows)
    say()
    powers_of_two = [1 << i for i in range(cores.bit_length())]
    rates = {
        workers: _throughput(loader(transform=transform, num_workers=workers), options.seconds)
        for workers in options.loader_workers or sorted({0, *powers_of_two, cores})
    }
    table(["loader workers", f"{unit}s/s"], rates.items())
    say()
    enough = min(workers for workers, rate in rates.items() if rate >= 0.95 * max(rates.values()))
    say(f"Here, loader_workers={enough} is enough.")


def _time_stages(raw: "Loader", transform: Any, seconds: float) -> tuple[dict[str, float], str]:
    """Return each stage's wall microseconds per item, and whether that is a sample or a group."""
    from ray_wds.base.permutation import derive
    from ray_wds.loader.batching import Batcher

    spent = dict.fromkeys((_READ, _TRANSFORM, _FINISH), 0.0)

    def timed(stage: str, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        start, own, all_threads = time.perf_counter(), time.thread_time(), time.process_time()
        result = call(*arguments, **keywords)
        wall, own = time.perf_counter() - start, time.thread_time() - own
        # While the threads that fetch hold the GIL, this one waits for them.
        waited = max(0.0, min(wall - own, time.process_time() - all_threads - own))
        spent[stage] += wall - waited
        spent[_READ] += waited
        return result

    is_grouped = isinstance(raw.peek()[0], list)
    batcher, batches = Batcher(transform, grouped=is_grouped), iter(raw)
    count, deadline = 0, time.perf_counter() + seconds
    while items := timed(_READ, next, batches, None):
        samples = list(itertools.chain.from_iterable(items)) if is_grouped else items
        sizes = list(map(len, items)) if is_grouped else None
        seeds = [derive(count, row) for row in range(len(samples))]
        collated = timed(_TRANSFORM, batcher.make, samples, seeds, derive(count), groups=sizes)
        timed(_FINISH, batcher.finish, collated.batches[0])
        count += len(items)
        if time.perf_counter() >= deadline:
            break
    raw.close()
    micros = {stage: 1e6 * total / count for stage, total in spent.items()}
    return micros, "group" if is_grouped else "sample"


def _throughput(loader: "Loader", seconds: float) -> float:
    """Return samples or groups per second, over epochs if need be, after the first batch."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    samples, start = 0, time.perf_counter()
    for _ in batches:
        samples += loader.batch_info.samples
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            break
    loader.close()
    return samples / elapsed
