"""The shuffle of shards that have no offsets, with a cache of any size or with none."""

import gzip
import itertools
import json
import os
import signal

import numpy as np
import psutil
import pytest
import torch

from ray_wds import ConfigError, DataSource, Loader, Mix
from tests.support.processes import on_ranks
from tests.support.ranges import publish, sent, stored_bytes
from tests.support.shards import flat, global_batches, numbers, padded, ranks, write_shards

EACH, SHARD_BYTES = 10, 53_000  # with its offsets
ORDER = {"global_batch_size": 20, "shuffle": True}


def serve(http, shards, counted=True, pack=bytes):
    pattern = write_shards(http.root, [EACH] * shards, padded(4000))
    for path in http.root.glob("*.tar"):
        path.write_bytes(pack(path.read_bytes()))
    if counted:
        sizes = {path.name: EACH for path in http.root.glob("*.tar")}
        (http.root / "sizes.json").write_text(json.dumps(sizes))
    return http.remote(pattern)


def shards_in(batch):
    return len({number // EACH for number in batch})


def test_small_data_is_shuffled_as_on_a_disk(http, tmp_path, caplog):
    source = DataSource(serve(http, 30), tmp_path / "cache")
    expected = global_batches(ranks(DataSource(http.root), 2, **ORDER))
    assert global_batches(ranks(source, 2, **ORDER)) == expected
    assert len(http.fetched()) == 30 and not caplog.messages


@pytest.mark.parametrize("workers", [0, 1])
def test_windows_grow_to_what_the_cache_holds(http, tmp_path, workers):
    source = DataSource(serve(http, 100), tmp_path / "cache", 40 * SHARD_BYTES)
    loader = Loader(source, num_workers=workers, **ORDER)
    steps, states = [], []
    for batch in loader:
        steps.append(numbers(batch))
        states.append(loader.state_dict())
    assert sorted(flat(steps)) == list(range(1000))
    assert sent(http) < 1.02 * stored_bytes(http.root)
    assert shards_in(flat(steps[:2])) == 4  # all that the first batch waits for
    assert np.mean(list(map(shards_in, steps[-20:]))) > 10

    resumed = ranks(DataSource(http.root), 2, json.loads(json.dumps(states[6])), **ORDER)
    assert list(map(sorted, global_batches(resumed))) == list(map(sorted, steps[7:]))


def test_a_mixtures_sources_keep_their_windows(http, tmp_path):
    web = DataSource(serve(http, 60), tmp_path / "cache", 40 * SHARD_BYTES)
    local = write_shards(tmp_path / "local", [EACH] * 12, padded(4000))
    loader = Loader(Mix({"web": web, "local": local}), **ORDER)
    state, expected = loader.state_dict(), list(map(numbers, loader))
    resumed = Loader(Mix({"web": http.root, "local": local}), **ORDER)
    resumed.load_state_dict(state)
    assert state["format"] == 3 and list(map(numbers, resumed)) == expected


def test_ranks_choose_one_order_whatever_their_disks(http, tmp_path):
    url = serve(http, 100)

    def order():
        import shutil

        rank, usage = torch.distributed.get_rank(), shutil.disk_usage("/")
        shutil.disk_usage = lambda _: usage._replace(free=(80 << 2 * rank) * SHARD_BYTES)
        return Loader(DataSource(url, tmp_path / str(rank)), **ORDER).state_dict()

    first, second = on_ranks(2, order)
    assert first == second


def test_a_scan_leaves_offsets_that_all_nodes_read_by(http, tmp_path):
    url = serve(http, 40, counted=False)

    def epoch():
        cache = tmp_path / str(torch.distributed.get_rank())
        loader = Loader(DataSource(url, cache, 5 * SHARD_BYTES), **ORDER)
        return list(map(numbers, loader))

    steps = [one + other for one, other in zip(*on_ranks(2, epoch), strict=True)]
    assert sorted(flat(steps)) == list(range(400))
    assert np.mean(list(map(shards_in, steps))) > 14
    assert sent(http) < 2.05 * stored_bytes(http.root)  # once to count, and once to read


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["plain", "gzip", "uncounted", "pipe", "resampled"])
def test_every_source_works_without_a_cache(http, tmp_path, kind, workers):
    url = serve(http, 30, kind != "uncounted", gzip.compress if kind == "gzip" else bytes)
    url = f"pipe:curl -sf {url}" if kind == "pipe" else url
    drawn = {"resampled": True, "steps_per_epoch": 15} if kind == "resampled" else {}
    source = DataSource(url, tmp_path / "cache", 0)
    loader = Loader(source, fetch_memory=10 * SHARD_BYTES, num_workers=workers, **ORDER, **drawn)
    stored = {sample["__key__"]: sample["bin"] for sample in DataSource(http.root)}
    others, seen = set(psutil.Process().children()), []
    for batch in loader:
        assert batch["bin"] == [stored[key] for key in batch["__key__"]]
        assert held_in_memory(set(psutil.Process().children()) - others) <= 10
        seen.append(numbers(batch))
    assert len(flat(seen)) == 300 and (drawn or sorted(flat(seen)) == list(range(300)))
    assert np.mean(list(map(shards_in, seen))) > 3 and not (tmp_path / "cache").exists()


def held_in_memory(processes):
    """Count the open files that have no name, and a shard's size."""
    held = 0
    for path in flat(map(open_files, processes)):
        try:
            status = os.stat(path)
        except OSError:
            continue
        held += status.st_nlink == 0 and 51_200 < status.st_size < SHARD_BYTES
    return held


def open_files(process):
    return [f"/proc/{process.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{process.pid}/fd")]


def test_a_window_that_memory_cannot_hold_is_refused(http):
    source = DataSource(serve(http, 30), cache_size=0)
    with pytest.raises(ConfigError, match=r"20 shards in memory.*fetch_memory"):
        list(Loader(source, shuffle_window=20, fetch_memory=10 * SHARD_BYTES, **ORDER))
    assert len(flat(map(numbers, Loader(source, fetch_memory=1000, **ORDER)))) == 300


@pytest.mark.parametrize("has_offsets", [False, True])
def test_the_training_process_fetches_nothing(http, tmp_path, has_offsets):
    url = publish(http, [EACH] * 6) if has_offsets else serve(http, 6)
    loader = Loader(DataSource(url, tmp_path / "cache"), **ORDER)

    def own_connections():
        """Those to other servers may have the same local port as one of the child's."""
        to_server = (each for each in psutil.Process().net_connections() if each.raddr)
        return {each.laddr for each in to_server if http.url.endswith(f":{each.raddr.port}")}

    before = own_connections()
    http.connections.clear()
    assert len(flat(map(numbers, itertools.chain(loader, loader)))) == 120
    ours = own_connections() | before
    assert http.connections and not http.connections & ours


def test_a_fetch_process_that_dies_is_an_error_and_a_closed_loader_leaves_none(http):
    loader = Loader(DataSource(publish(http, [100] * 3), cache_size=0), **ORDER)
    others = set(psutil.Process().children())
    batches = iter(loader)
    next(batches)
    (child,) = set(psutil.Process().children()) - others
    child.send_signal(signal.SIGKILL)
    with pytest.raises(RuntimeError, match="It was fetching"):
        list(batches)
    assert len(flat(map(numbers, loader))) == 300
    loader.close()
    assert set(psutil.Process().children()) <= others


def test_what_the_fetch_process_logs_reaches_the_users_handlers(http, caplog):
    loader = Loader(DataSource(publish(http, [20]), cache_size=0, timeout_s=0.2), **ORDER)
    http.faults = ["stall"]
    assert len(flat(map(numbers, loader))) == 20
    assert "has failed for" in caplog.text
