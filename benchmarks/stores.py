"""What reading from a store costs in CPU time and in requests, with 30 ms added to each request.

python -m benchmarks.stores [cpu] [requests] [hub] [tables] [--shards 4 40] [--rounds 3]

Shards of 1,000 samples of 110 KB are read with `cache_size=0`, unless a row fills a cache, and the
times include start-up. The bare figure is urllib3 fetching the same bytes in ranges of 1 MB. rclone
plays GCS too, and the Hub is a mock.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import urllib3

from benchmarks import DATA
from benchmarks.latency import DELAY_S, served
from ray_wds import DataSource, Loader, pack
from tests.support.processes import on_ranks
from tests.support.ranges import index
from tests.support.servers import HttpServer

ROOT = DATA / "served"
SAMPLES, SAMPLE_BYTES = 1000, 110_000  # in a shard
TABLE_ROWS = 10_000
BARE_RANGE_BYTES = 1_000_000  # as the loader's blocks
RANKS_ON_A_NODE = 4


def copies(name: str, shards: int, write: Callable[[Path], None]) -> Path:
    """Return an indexed folder of so many links to the one shard that `write` makes."""
    original, folder = DATA / name, ROOT / f"{name}-x{shards}"
    if not (folder / "index.json").exists():
        if not original.exists():
            write(original)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for number in range(shards):
            for path in original.glob("shard-000000.*"):
                os.link(path, folder / f"{number:04d}{path.suffix}")
        index(folder)
    return folder


def write_samples(folder: Path) -> None:
    pack(({"bin": os.urandom(SAMPLE_BYTES)} for _ in range(SAMPLES)), folder)


def write_img2dataset(folder: Path) -> None:
    """Write a shard with its table, which has a row group for each 100 rows."""
    rng, keys = random.Random(0), [f"{number:09d}" for number in range(TABLE_ROWS)]
    pack(({"__key__": key, "txt": "x"} for key in keys), folder, shuffle=False)
    columns = {"key": keys, "status": ["success"] * len(keys), "width": range(len(keys))}
    columns["url"] = [rng.randbytes(100).hex() for _ in keys]
    pq.write_table(pa.table(columns), folder / "shard-000000.parquet", row_group_size=100)


def size_of(sample: dict) -> int:
    return len(sample["bin"])


def epoch(location, batch: int = 64, workers: int = 1, **options) -> int:
    """Read a shuffled epoch, and return its samples. Only their sizes leave the transform."""
    source = DataSource(location, **options or {"cache_size": 0})
    loader = Loader(source, batch, shuffle=True, transform=size_of, num_workers=workers)
    return sum(map(len, loader))


def epoch_into_cache(location) -> int:
    with tempfile.TemporaryDirectory() as cache:
        return epoch(location, cache_dir=cache)


def bare_gets(folder: Path, url: str, threads: int = 16) -> int:
    """Fetch the same shards by range with urllib3 alone, and keep nothing."""
    pool = urllib3.PoolManager(maxsize=threads)

    def get(name: str, start: int) -> None:
        headers = {"Range": f"bytes={start}-{start + BARE_RANGE_BYTES - 1}"}
        assert pool.request("GET", f"{url}/{name}", headers=headers).status == 206

    tars = list(folder.glob("*.tar"))
    starts = range(0, tars[0].stat().st_size, BARE_RANGE_BYTES)
    with pool, ThreadPoolExecutor(threads) as executor:
        for call in [executor.submit(get, tar.name, start) for tar in tars for start in starts]:
            call.result()
    return SAMPLES * len(tars)


def cpu_us(work: Callable[[], int]) -> tuple[float, float]:
    """Return the CPU time for a sample: of this process, and with the children that `work` has."""
    servers = psutil.Process().children(recursive=True)

    def seconds() -> tuple[float, float]:
        own, ended = time.process_time(), resource.getrusage(resource.RUSAGE_CHILDREN)
        running = set(psutil.Process().children(recursive=True)) - set(servers)
        others = ended.ru_utime + ended.ru_stime + sum(sum(p.cpu_times()[:4]) for p in running)
        return own, own + others

    before, samples, after = seconds(), work(), seconds()
    return 1e6 * (after[0] - before[0]) / samples, 1e6 * (after[1] - before[1]) / samples


def cpu(folder: Path, rounds: int) -> None:
    for workers in (0, 1):
        epoch(folder, workers=workers)  # for the imports, and the page cache
        own, total = cpu_us(partial(epoch, folder, workers=workers))
        print(
            f"  disk, {workers} workers: {own:.0f} µs in the training process, {total:.0f} in all"
        )
    for kind in ("http", "https"):
        with served(ROOT, kind) as server:
            url = server.remote(folder / "index.json")
            Loader(DataSource(url, cache_size=0), 1).peek()  # for the imports
            works = {
                "bare": partial(bare_gets, folder, server.remote(folder)),
                "0 workers": partial(epoch, url, workers=0),
                "1 worker": partial(epoch, url),
                "1 worker, filling a cache": partial(epoch_into_cache, url),
            }
            turns = [list(map(cpu_us, works.values())) for _ in range(rounds)]
        for name, times in zip(works, zip(*turns, strict=True), strict=True):
            own, total = map(statistics.median, zip(*times, strict=True))
            if name == "bare":
                print(f"  {kind}, a bare GET: {(bare := total):.0f} µs")
            else:
                shares = f"{own:.0f} µs in the training process, {total:.0f} in all"
                print(f"  {kind}, {name}: {shares}, {total / bare:.2f} times bare", flush=True)


def requests(folder: Path, _: int) -> None:
    """Every request counts, also those for the index and the offsets."""
    for kind in ("s3", "gs"):
        with served(ROOT, kind) as server:
            for batch in (64, 256, 512):
                began = time.perf_counter()
                samples = epoch(server.remote(folder / "index.json"), batch)
                rate, made = samples / (time.perf_counter() - began), server.requests()
                ranges = sum(method == "GET" and ".tar" in path for method, path in made)
                print(
                    f"  {kind}, batches of {batch}: {len(made) / ranges:.3f} requests a range, "
                    f"{len(made) / samples:.3f} a sample, {rate:,.0f} samples/s",
                    flush=True,
                )


class Hub(HttpServer):
    """Plays the Hub for one data set. Its resolver redirects to `cdn`."""

    def __init__(self, root: Path, cdn: str) -> None:
        super().__init__(root)
        self.cdn = cdn

    def answer(self, request, name):
        time.sleep(DELAY_S)
        files = {path.name: path.stat().st_size for path in self.root.iterdir()}
        last = name.rpartition("/")[2]
        if "/revision/" in name:
            return 200, {}, json.dumps({"sha": "0" * 40}).encode()
        if "/tree/" in name:
            tree = [{"type": "file", "path": path, "size": size} for path, size in files.items()]
            return 200, {}, json.dumps(tree).encode()
        if last not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 302, {"Location": f"{self.cdn}/{last}?Expires={int(time.time()) + 3600}"}, b""


def hub(folder: Path, _: int) -> None:
    shards = len(list(folder.glob("*.tar")))
    with served(ROOT, "http") as cdn, Hub(folder, cdn.remote(folder)) as server:
        os.environ["HF_ENDPOINT"] = server.url
        for name, size in {"a cache": "10GB", "no cache": 0}.items():
            with tempfile.TemporaryDirectory() as cache:
                unseen = f"hf://datasets/owner/{uuid.uuid4().hex}"  # A node remembers addresses.
                read = partial(epoch, unseen, cache_dir=cache, cache_size=size)
                assert sum(on_ranks(RANKS_ON_A_NODE, read)) == SAMPLES * shards
            paths, server.requests = [path for _, path, *_ in server.requests], []
            resolved = [path for path in paths if "/resolve/" in path]
            of_shards = sum(path.endswith(".tar") for path in resolved)
            print(
                f"  {RANKS_ON_A_NODE} ranks with {name}: {of_shards / shards:.2f} requests to the "
                f"resolver a shard, {len(resolved) - of_shards} for other files, and "
                f"{len(paths) - len(resolved)} to the API",
                flush=True,
            )


def tables(folder: Path, _: int) -> None:
    shards = len(list(folder.glob("*.tar")))
    with served(ROOT, "s3") as server, tempfile.TemporaryDirectory() as cache:
        source = DataSource(server.remote(folder / "index.json"), cache_dir=cache)
        assert len(source.select("width >= 1000")) == (TABLE_ROWS - 1000) * shards
        made = sum(".parquet" in path for _, path in server.requests())
    print(f"  {made / shards:.2f} requests a table of {TABLE_ROWS:,} rows")


def main() -> None:
    parts = {each.__name__: each for each in (cpu, requests, hub, tables)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--shards", nargs="+", type=int, default=[4, 40])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["RAY_WDS_LOG"] = "WARNING"
    torch.set_num_threads(1)
    for part in arguments.parts:
        data = ("img2dataset", write_img2dataset) if part == "tables" else ("110k", write_samples)
        for shards in arguments.shards:
            print(f"{part}, {shards} shards", flush=True)
            parts[part](copies(data[0], shards, data[1]), arguments.rounds)


if __name__ == "__main__":
    main()
