"""Data that may not be what it seems is refused, and each refusal has a way out."""

import dataclasses
import gzip
import json
import os
import pickle
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from ray_wds import ConfigError, DataSource, Loader, Mix, ShardError, pack
from tests.support.processes import python
from tests.support.shards import flat, keys, numbers, ranks, write_shards, write_tar


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unclosed(http):
    """Two shards, of which the second ends after 12 of its 20 samples."""
    pattern = write_shards(http.root, [5, 20])
    os.truncate(http.root / "shard-001.tar", 12 * 1024)
    return pattern


USES = {
    "len": len,
    "iteration": lambda source: next(iter(source)),
    "loader": lambda source: next(iter(Loader(source, 2))),
    "state": lambda source: Loader(source, 2).state_dict(),
    "view": lambda source: len(source.select("size(txt) > 0")),
    "file": lambda source: source.split(0.5)[0].save("half.view"),
    "mixture": lambda source: next(iter(Loader(Mix({"a": source}), 2))),
    "resampled": lambda source: list(Loader(source, 9, resampled=True, steps_per_epoch=9)),
}


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_tar_without_end_blocks_needs_a_count(unclosed, use, is_remote, http):
    pattern = http.remote(unclosed) if is_remote else unclosed
    with pytest.raises(ShardError, match=r"shard-001.tar has no end blocks.*counts="):
        USES[use](DataSource(pattern))
    USES[use](DataSource(pattern, counts={"shard-001.tar": 12}))


def test_a_state_or_an_index_vouches_for_a_tar_without_end_blocks(unclosed, run, http):
    first = Loader(DataSource(unclosed, counts={"shard-001.tar": 12}), 2)
    next(iter(first))
    resumed = Loader(unclosed, 2, num_workers=1)
    resumed.load_state_dict(first.state_dict())
    for loader in (pickle.loads(pickle.dumps(resumed)), resumed):
        assert flat(map(numbers, loader)) == list(range(2, 17))
    with pytest.warns(UserWarning, match="no end blocks"):
        run("index", unclosed, "--output", http.root / "index.json")
    assert len(DataSource(unclosed)) == 17


@pytest.mark.parametrize(
    ("names", "fields", "pattern"),
    [
        (["d/images-0.tar", "d/labels-0.tar"], ["jpg", "cls"], "d"),
        (["d/images.tar", "d/labels.tar"], ["jpg", "cls"], "d/*.tar"),
        (["d/images/0.tar", "d/labels/0.tar"], ["jpg", "cls"], "d/*/*.tar"),
        (["d/recording.000000.tar", "d/target.000000.tar"], ["flac", "flac"], "d"),
    ],
)
def test_a_tar_for_each_field(names, fields, pattern):
    for name, field, order in zip(names, fields, ["012", "201"], strict=True):
        write_tar(name, [(key, {field: b"1"}) for key in order])
    Path("d/cuts.000000.jsonl.gz").write_bytes(gzip.compress(b""))
    with pytest.raises(ShardError, match=r"hold the same keys.*give a list"):
        len(DataSource(pattern))
    assert (len(DataSource(names[0])), len(DataSource(names))) == (3, 6)


def test_series_of_whole_samples_may_share_a_folder_and_their_keys():
    for name in ("en-0.tar", "de-0.tar"):
        write_tar(f"d/{name}", [(key, {"txt": b""}) for key in "012"])
    write_tar("d/fr-0.tar", [(key, {"png": b""}) for key in "345"])
    assert len(DataSource("d")) == 9


@pytest.mark.parametrize("place", ["local", "indexed", "scanned", "mixture"])
def test_a_state_notices_any_shard_of_another_size(place, http, run):
    def source():
        if place == "indexed":
            run("index", pattern)
        remote = http.remote(pattern)
        return {"local": pattern, "mixture": {"a": pattern}}.get(place, remote)

    pattern = write_shards(http.root, [2] * 10)
    state = Loader(source(), 2).state_dict()
    Loader(source(), 2).load_state_dict(state)
    write_tar(http.root / "shard-001.tar", [(key, {"txt": bytes(20_000)}) for key in "23"])
    with pytest.raises(ConfigError, match=r"has another size.*allow_changed_data"):
        Loader(source(), 2).load_state_dict(state)


def test_a_state_has_the_sizes_of_its_own_epoch():
    loader = Loader(write_shards("d", [2] * 10), 2)
    list(loader), loader.state_dict()
    write_tar("d/shard-001.tar", [(key, {"txt": bytes(20_000)}) for key in "23"])
    next(iter(loader))
    Loader("d", 2).load_state_dict(loader.state_dict())


def test_a_fetched_shard_is_on_the_disk_before_it_has_its_name(http, tmp_path, monkeypatch):
    source, synced = DataSource(http.remote(write_shards(http.root, [3])), tmp_path / "cache"), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    assert keys(source) == [0, 1, 2]
    (entry,) = tmp_path.glob("cache/shards/*.tar")
    assert synced == [str(entry.with_suffix(".tar.part"))]


def test_damaged_offsets_of_a_fetched_shard_are_not_believed(http, tmp_path):
    url = http.remote(write_shards(http.root, [3]))
    right = list(DataSource(url, tmp_path / "cache"))
    (entry,) = tmp_path.glob("cache/shards/*.tar")
    data = entry.read_bytes()
    for at in range(10_240, len(data), 5):
        entry.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert list(DataSource(url, tmp_path / "cache")) == right


def test_one_pack_at_a_time_and_none_leaves_anything_behind():
    has_begun, may_end = threading.Event(), threading.Event()

    def slowly():
        has_begun.set()
        may_end.wait(60)
        yield {"txt": "first"}

    dying = "import os, ray_wds; ray_wds.pack((os._exit(9) for _ in 'a'), 'out')"
    assert python("-c", dying, check=False).returncode == 9
    first = threading.Thread(target=pack, args=(slowly(), "out"))
    first.start()
    assert has_begun.wait(60)
    with pytest.raises(ConfigError, match="Another pack is writing"):
        pack([{"txt": "second"}], "out", prefix="other")
    may_end.set()
    first.join()
    assert sorted(os.listdir("out")) == ["index.json", "index.offsets", "shard-000000.tar"]
    assert [sample["txt"] for sample in DataSource("out")] == [b"first"]


@pytest.mark.parametrize("key", ["filesize", "format"])
def test_an_index_with_an_infinite_number(key):
    pack([{"txt": "a"}], "d")
    index = json.loads(Path("d/index.json").read_text())
    index["offsets"][key] = float("inf")
    Path("d/index.json").write_text(json.dumps(index))
    with pytest.raises(ShardError, match="is not a wids index"):
        len(DataSource("d/index.json"))


def test_many_samples_whose_members_are_far_apart():
    members = [(str(n), {field: b"%d" % n}) for field in ("a", "b") for n in range(17_000)]
    source = DataSource(write_tar("0.tar", members))
    assert len(source) == 17_000
    for n in (0, 9_999, 16_999):
        assert [source[n][name] for name in ("__key__", "a", "b")] == [str(n), *[b"%d" % n] * 2]


def test_verify_vouches_only_for_what_it_decoded(run):
    pack([{kind: b"junk", "json": {}} for kind in ("avi", "avi", "mpg")], "speech")
    said = run("inspect", "speech", "--verify")
    assert "Every sample decodes" not in said and "leaves them as bytes: avi, mpg" in said


@pytest.fixture
def mix():
    common, rare = write_shards("common", [900]), write_shards("rare", [50, 50])
    return Mix({"common": common, "rare": rare}, weights={"common": 0.95, "rare": 0.05})


@pytest.mark.parametrize("options", [{}, {"streams": 4}, {"block_size": "4KB"}], ids=str)
@pytest.mark.parametrize(("world_size", "batch"), [(8, 8), (4, 5), (3, 2)])
def test_every_rank_gets_its_part_of_a_rare_source(mix, world_size, batch, options):
    steps = 2400 // batch
    loaders = ranks(
        mix, world_size, batch_size=batch, shuffle=True, steps_per_epoch=steps, **options
    )
    rare = [sum(each["__source__"].count("rare") for each in loader) for loader in loaders]
    assert rare == pytest.approx([120] * world_size, rel=0.4)


@pytest.mark.parametrize("way", ["state", "pickle"])
def test_a_mixture_that_moves_into_a_job_repeats_nothing(mix, way, monkeypatch):
    def take(loader, steps):
        batches = (batch for _, batch in zip(range(steps), loader, strict=False))
        return flat(zip(batch["__source__"], batch["__key__"], strict=True) for batch in batches)

    first = Loader(mix, 4, shuffle=True)
    seen, copies = take(first, 41), [pickle.loads(pickle.dumps(first)) for _ in range(3)]
    for copy in copies if way == "state" else ():
        copy.load_state_dict(first.state_dict())
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, copy in enumerate(copies):
        monkeypatch.setenv("RANK", str(rank))
        seen += take(copy, 20)
    assert len(set(seen)) == len(seen) == sum(each.samples for each in copy.drawn.values())


def test_with_workers_a_transform_never_runs_in_the_parent():
    def transform(sample):
        assert os.getpid() != parent
        if int(sample["__key__"]) < 2:
            raise ValueError("bad")
        return int(sample["__key__"])

    parent = os.getpid()
    options = {"transform": transform, "on_error": "skip", "num_workers": 1}
    loader = Loader(write_shards("d", [4]), 2, **options)
    assert loader.peek().tolist() == [2]  # a stand-in
    assert [batch.tolist() for batch in loader] == [[2], [2, 3]]


@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: torch.Tensor
    packed: object


@pytest.mark.parametrize("workers", [0, 1])
def test_dataclasses_and_packed_sequences_reach_the_device(workers):
    def collate(_):
        return Batch(torch.ones(2), pack_sequence([torch.ones(3), torch.ones(2)]))

    options = {"collate_fn": collate, "device": "meta", "num_workers": workers}
    batch = next(iter(Loader(write_shards("d", [2]), 2, **options)))
    assert batch.tokens.is_meta and batch.packed.data.is_meta
    assert batch.packed.batch_sizes.tolist() == [2, 2, 1]
