"""Patterns and other ways to name shards, and keeping their secrets."""

import json
import logging
import os
import pickle
import traceback

import pytest
import webdataset as wds

from ray_wds import ConfigError, DataSource, Loader, ShardError
from ray_wds.data.storage.locations import redact
from tests.support.shards import keys, write_shards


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
    assert DataSource(pattern).catalog.urls == wds.shardlists.expand_urls(pattern)


def test_colons_in_addresses_and_chains_do_not_split():
    urls = ["http://[::1]:80/a.tar", "simplecache::memory://b.tar"]
    assert DataSource("::".join(urls)).catalog.urls == urls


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
