"""Patterns, remote stores, their failures, and their secrets."""

import gzip
import json
import logging
import os
import pickle
import traceback

import fsspec
import pytest
import webdataset as wds

from ray_wds import ConfigError, DataSource, Loader, ShardError
from ray_wds.data.storage.locations import redact
from tests.support.shard_cases import blocks, files, labelled
from tests.support.shards import flat, global_batches, numbers, padded, ranks, write_shards

FAULTS = ["cut", 503, "stall", None, "cut", "cut", 503, 500]


def keys(source):
    return [int(sample["__key__"]) for sample in source]


def test_every_way_to_name_local_shards(tmp_path, monkeypatch):
    folder = tmp_path / "my data [1]"
    write_shards(folder, [2, 3, 1])
    (folder / "README.md").touch()
    (folder / "._shard-000.tar").write_bytes(b"macOS")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WDS_DATA", str(folder))
    spellings = [
        folder,
        "my data [1]/shard-{000..002}.tar",
        "~/my data [1]/",
        "my*/*",
        "**/shard-00?.tar",
        "${DATA}/shard-000.tar::${DATA}/shard-00{1,2}.tar",
        folder.as_uri(),
        sorted(folder.glob("shard*")),
    ]
    pickles = [pickle.dumps(DataSource(spelling)) for spelling in spellings]
    monkeypatch.chdir("/")
    for pickled in pickles:
        assert keys(pickle.loads(pickled)) == list(range(6))


@pytest.mark.parametrize(
    "pattern",
    [
        *(f"http://h/{{{ends}}}.tar" for ends in ("008..101", "0..9", "98..99", "9..11", "12..08")),
        "http://h/a-{000000..00009}.tar",
        "http://h/{a,b{1..3}}-{08..12..2}.tar::http://h/c.tar",
    ],
)
def test_braces_expand_as_in_webdataset(pattern):
    assert DataSource(pattern)._catalog.urls == wds.shardlists.expand_urls(pattern)


def test_colons_in_addresses_and_chains_do_not_split():
    urls = ["http://[::1]:80/a.tar", "simplecache::memory://b.tar"]
    assert DataSource("::".join(urls))._catalog.urls == urls


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("none-*.tar", ShardError, r"none-\*.tar matches nothing"),
        ("none-{0..3}.tar", ShardError, "matches nothing"),
        ("shard-{000..002}.tar", ShardError, r"shard-002.tar does not exist \(1 of the 3"),
        ("{0..99999}/{0..99999}.tar", ConfigError, "10,000,000,000 shards, over the limit"),
        ("{a,b}" * 40, ConfigError, "over the limit"),
        ("shard-{000..001.tar", ConfigError, "brace"),
        ("${NOT_SET}.tar", ConfigError, "WDS_NOT_SET"),
    ],
)
def test_bad_patterns_say_what_is_wrong(tmp_path, pattern, error, message):
    write_shards(tmp_path, [1, 1])
    with pytest.raises(error, match=message):
        len(DataSource(f"{tmp_path}/{pattern}"))


def test_other_schemes_go_through_fsspec(tmp_path):
    write_shards(tmp_path, [2, 3])
    fsspec.filesystem("memory").put(str(tmp_path), "/set", recursive=True)
    for pattern in ("memory://set", "memory://set/*.tar", "memory://set/shard-00{0,1}.tar"):
        assert keys(DataSource(pattern)) == list(range(5))
    with pytest.raises(ShardError, match="fsspec cannot open nope"):
        len(DataSource("nope://a.tar"))


@pytest.mark.parametrize("store", ["http", "s3"])
@pytest.mark.parametrize("workers", [0, 2])
def test_every_sample_survives_cuts_503s_and_stalls(store, workers, request):
    server = request.getfixturevalue(store)
    local = write_shards(server.root, [9, 4, 12, 7], padded(3000))
    (server.root / "sizes.json").write_text('{"shard-000.tar": 9, "shard-002.tar": 12}')
    server.faults = list(FAULTS)
    source = DataSource(server.remote(local), timeout_s=1)
    loader = Loader(source, 5, shuffle=True, num_workers=workers, collate_fn=list)
    got = {sample["__key__"]: sample["bin"] for sample in flat(loader)}
    assert got == {sample["__key__"]: sample["bin"] for sample in DataSource(local)}
    assert not server.faults


def test_s3_folders_globs_and_errors(s3, monkeypatch):
    write_shards(s3.root / "set", [2, 3])
    gzipped = s3.root / "set/shard-002.tar.gz"  # pyarrow would unzip this by its name
    gzipped.write_bytes(gzip.compress((s3.root / "set/shard-000.tar").read_bytes()))
    for pattern in ("s3://bucket/set", "s3://bucket/set/", "s3://bucket/s*/shard-*"):
        assert keys(DataSource(pattern)) == [0, 1, 2, 3, 4, 0, 1]
    with pytest.raises(ShardError, match=r"s3://bucket/none\.tar: 404"):
        len(DataSource("s3://bucket/none.tar"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ShardError, match="403"):
        len(DataSource("s3://bucket/set/shard-000.tar"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_transfer_goes_on_from_its_byte(http, ranges, caplog):
    local = write_shards(http.root, [20], padded(2000))
    size = (http.root / "shard-000.tar").stat().st_size
    http.faults, http.ranges = ["cut"], ranges
    with caplog.at_level(logging.DEBUG, "ray_wds"):
        assert [s["bin"] for s in DataSource(http.remote(local))] == [
            s["bin"] for s in DataSource(local)
        ]
    assert [sent for _, sent in http.fetched()] == [size // 2, size // 2 if ranges else size]
    assert f"Opening {http.url}/shard-000.tar at byte {size // 2}" in caplog.text


def test_a_refusal_is_final_and_retries_end(http):
    url = http.remote(write_shards(http.root, [2]))
    for faults, message in [
        ([403], "HTTP 403"),
        ([404], "HTTP 404"),
        ([503] * 2, "2 attempts.*503"),
    ]:
        http.faults, http.requests = list(faults), []
        with pytest.raises(ShardError, match=message):
            len(DataSource(url, retries=1))
        assert len(http.fetched()) == len(faults)


def test_an_object_that_changes_in_mid_transfer_is_an_error(http):
    url = http.remote(write_shards(http.root, [4]))

    def change():
        write_shards(http.root, [4], lambda _: {"txt": b"other"})

    http.faults = ["cut", change]
    with pytest.raises(ShardError, match="changed while it was being read"):
        len(DataSource(url))
    assert DataSource(url)[0]["txt"] == b"other"


def test_no_secret_reaches_a_log_an_error_a_sample_or_a_state(http, caplog):
    write_shards(http.root, [4])
    http.head, http.faults = False, [None, "cut"]  # as with a URL signed for GET
    base = http.url.replace("://", "://me:HUSH@")
    with caplog.at_level(logging.DEBUG):
        loader = Loader(f"{base}/shard-000.tar?sig=HUSH", 4)
        shown = [repr(list(loader)), json.dumps(loader.state_dict()), repr(loader.source)]
        for bad in [
            f"{base}/none.tar?sig=HUSH",
            "http://127.0.0.1:1/a.tar?sig=HUSH",
            "pipe:TOKEN=HUSH-HUSH sh -c 'echo $TOKEN >&2; exit 3' -H 'Bearer HUSH-HUSH' a.tar",
        ]:
            with pytest.raises(ShardError) as caught:
                len(DataSource(bad, retries=0))
            shown += traceback.format_exception(caught.value, limit=0)
    assert "HUSH" not in caplog.text + "".join(shown)
    assert http.requests[0][2]["Authorization"] == "Basic bWU6SFVTSA=="


def test_pipes_are_checked_and_retried(tmp_path):
    pattern = write_shards(tmp_path, [3, 4])
    assert keys(DataSource(f"pipe:cat {pattern}")) == list(range(7))
    shard, mark = tmp_path / "shard-000.tar", tmp_path / "mark"
    for trouble in ("exit 1", "sleep 60"):
        flaky = f"if rm {mark}; then head -c 1500 {shard}; {trouble}; else cat {shard}; fi"
        mark.touch()
        assert keys(DataSource(f"pipe:{flaky}", timeout_s=0.5)) == [0, 1, 2]
    with pytest.raises(ShardError, match="exit status 7"):
        len(DataSource(f"pipe:(cat {shard}; exit 7) | cat", retries=0))
    with pytest.raises(ShardError, match="probably truncated"):
        len(DataSource(f"pipe:head -c 2048 {shard} || true"))


def test_a_declared_count_vouches_for_a_pipe_without_end_blocks(tmp_path):
    (tmp_path / "a.tar").write_bytes(blocks(files(labelled("0", "1"))))
    assert keys(DataSource(f"pipe:cat {tmp_path}/a.tar", counts={"a.tar": 2})) == [0, 1]


@pytest.mark.parametrize(
    "entry",
    [
        {"url": "pipe:touch ran"},
        {"url": "/etc/passwd"},
        {"url": "file:///a.tar"},
        {"url": "touch ran", "base": "pipe:true;"},
    ],
)
def test_a_fetched_index_runs_no_command_and_reads_no_local_file(http, entry, monkeypatch):
    monkeypatch.chdir(http.root)
    index = {"base": entry.get("base"), "shardlist": [{"url": entry["url"], "nsamples": 1}]}
    (http.root / "i.json").write_text(json.dumps(index))
    with pytest.raises(ShardError, match="which an index may not do"):
        DataSource(f"{http.url}/i.json")[0]
    assert os.listdir(http.root) == ["i.json"]


def test_a_local_index_runs_no_command_either(tmp_path):
    entry = {"url": f"file://pipe:touch {tmp_path}/ran", "nsamples": 1}
    (tmp_path / "i.json").write_text(json.dumps({"shardlist": [entry]}))
    with pytest.raises(ShardError, match="No such file"):
        DataSource(tmp_path / "i.json")[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me@corp.com:p@ss@host/a@b.tar", "https://host/a@b.tar"),
        ("s3://key:se/cret@bucket/a.tar?region=x", "s3://bucket/a.tar"),
        ("pipe:A='Bearer x' curl -H 'K: y' 'https://h/0.tar?s=z'", "pipe:curl https://h/0.tar"),
    ],
)
def test_how_locations_are_shown(url, shown):
    assert redact(url) == shown


def test_a_relative_command_reads_its_own_folders_shard(tmp_path, monkeypatch):
    for count in (2, 3):
        write_shards(tmp_path / str(count), [count])
        monkeypatch.chdir(tmp_path / str(count))
        assert keys(DataSource("pipe:cat shard-000.tar")) == list(range(count))


def test_a_cut_that_only_the_count_shows_does_not_stay_in_the_cache(tmp_path):
    write_shards(tmp_path, [3])
    (tmp_path / "length").write_text("2048")
    command = f"pipe:head -c $(cat {tmp_path}/length) {tmp_path}/shard-000.tar"
    with pytest.raises(ShardError, match="holds 2 samples"):
        keys(DataSource(command, counts={"shard-000.tar": 3}))
    (tmp_path / "length").write_text("99999")
    assert keys(DataSource(command, counts={"shard-000.tar": 3})) == [0, 1, 2]


def test_fetched_order_survives_another_world_size(http):
    source = DataSource(http.remote(write_shards(http.root, [9, 4, 12, 7, 10, 21])))
    options = {"global_batch_size": 7, "shuffle": True, "shuffle_window": 2}
    expected = global_batches(ranks(source, 3, **options))
    first = ranks(source, 3, **options)[0]
    assert numbers(next(iter(first)))
    assert first.state_dict()["streams"] == 3
    assert global_batches(ranks(source, 2, first.state_dict(), **options)) == expected[1:]
