"""Times the loader on real shards: each stage in one process, and the whole by worker count."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from ray_wds.data.loader.loader import Loader


def time_stages(loader: Loader, seconds: float) -> dict[str, float]:
    """Return each stage's wall microseconds per sample, with nothing running ahead."""
    spent = dict.fromkeys(("plan", "fetch and read", "transform and collate", "finish"), 0.0)
    pipeline, samples, deadline = loader._pipeline, 0, time.perf_counter() + seconds

    def timed(stage: str, call: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments)
        spent[stage] += time.perf_counter() - start
        return result

    loader._peek()  # the first call pays for imports
    steps = loader._steps()
    while (not samples or time.perf_counter() < deadline) and (
        step := timed("plan", next, steps, None)
    ):
        raw = timed("fetch and read", pipeline.reader.read, step.shards, step.samples)
        made = timed(
            "transform and collate", loader._batcher.make, raw, step.seeds, step.collate_seed
        )
        if made[0] is not None:
            timed("finish", loader._deliver, made[0])
        samples += len(raw)
    loader.close()
    return {stage: 1e6 * total / samples for stage, total in spent.items()}


def throughput(loader: Loader, seconds: float) -> float:
    """Return samples per second, over epochs if need be, after the first batch."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    next(batches)
    samples, start = 0, time.perf_counter()
    for _ in batches:
        samples += loader._latest[0]
        if (elapsed := time.perf_counter() - start) >= seconds:
            break
    loader.close()
    return samples / elapsed


def advice(stages: dict[str, float], rates: dict[int, float]) -> str:
    slowest = max(stages, key=lambda stage: stages[stage])
    enough = min(n for n, rate in rates.items() if rate >= 0.95 * max(rates.values()))
    remedy = {
        "plan": "Larger batches spread that cost.",
        "fetch and read": "Storage is the limit: use a faster disk, or a larger cache_size.",
        "transform and collate": "That is CPU work: it scales with cores, or with smaller images.",
        "finish": "That runs in the training process, and moves to the GPU when there is one.",
    }[slowest]
    return f"Most time goes to: {slowest}. {remedy} Here, loader_workers={enough} is enough."
