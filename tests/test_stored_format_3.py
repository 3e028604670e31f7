"""What version 0.3 stores must mean the same in every later one. Never regenerate these files."""

import json
import pickle
import pickletools
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from ray_wds import DataSource, ElasticScheduler, Mix, export, map_shards, predict, train_loop
from ray_wds.media import Audio, AudioClassification, Video, VideoClassification
from ray_wds.vision import Images
from tests.support.runs import load
from tests.support.shards import ranks, write_shards
from tests.test_stored import with_a_draw
from tests.test_stored_format_2 import COUNTS, sample, two_epochs
from tests.training.keys.towers import Contrastive, Towers, encode

STORED = Path(__file__).parent / "stored" / "format-3"
HERE = "/proc/self/cwd"  # so that what is stored finds its files anywhere
SHARDS = HERE + "/shard-{000..004}.tar"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(".", COUNTS, sample)
    write_shards("side", COUNTS, lambda number: {"note": b"%d" % -number})
    rows = (f"{number},{number * number % 11}\n" for number in range(sum(COUNTS)) if number % 9)
    Path("scores.csv").write_text("key,score\n" + "".join(rows))


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text())


def joined(source):
    both = source.join(f"{HERE}/side").join(f"{HERE}/scores.csv", missing="drop")
    return both.select("score > 2").only("txt", "note", "score")


VIEWS = {
    "joined": joined,
    "repeated": lambda source: source.repeat("n % 3"),
    "spans": lambda source: source.pack_sequences(16, "size(txt)", too_long="split"),
    "by-value": lambda source: source.batch_by("cls"),
    "by-length": lambda source: source.batch_by_length("size(txt) / 2", budget=40.5),
    "by-shape": lambda source: source.batch_by_shape([(8, 8), (4, 16)], ratio="1 + n % 4"),
}


def one_per_step(source):
    parts = {"few": source.select("cls == 0"), "many": source.batch_by("cls")}
    return Mix(parts, {"few": 1, "many": 3}, one_per_step=True)


SOURCES = VIEWS | {"one-per-step": one_per_step}


def loaders_of(source, state=None, transform=with_a_draw, **more):
    return ranks(
        source, 2, state, global_batch_size=7, transform=transform, collate_fn=list, **more
    )


def described(item):
    if isinstance(item, list):
        return list(map(described, item))
    extras = ("__part__", "__parts__", "__span__", "__bucket__", "note", "score")
    return " ".join([item["__key__"], *(repr(item[name]) for name in extras if name in item)])


def items_of(source):
    loader, _ = loaders_of(source, transform=None, shuffle=True)
    return described(list(loader))


@pytest.mark.parametrize("name", SOURCES)
def test_a_loader_state_gives_the_same_batches(name):
    expected, source = stored(f"loader-{name}"), SOURCES[name](DataSource(SHARDS))
    assert list(map(two_epochs, loaders_of(source, expected["state"]))) == expected["batches"]


def test_a_state_whose_windows_grow(http):
    expected = stored("loader-growing")
    loaders = loaders_of(remote_source(http), expected["state"])
    assert expected["state"]["first_window"]
    assert list(map(two_epochs, loaders)) == expected["batches"]


def remote_source(http):
    shards = http.remote(write_shards(http.root, [3] * 40, sample))
    return DataSource(shards, counts={f"shard-{n:03d}.tar": 3 for n in range(40)})


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_file_gives_the_same_items(name):
    shutil.copy(STORED / f"{name}.view", ".")
    assert items_of(DataSource(f"{name}.view")) == stored("after")["items"][name]


def test_pickled_sources_give_the_same_items():
    sources = pickle.loads((STORED / "sources.pickle").read_bytes())
    assert {name: items_of(each) for name, each in sources.items()} == stored("after")["items"]


def transforms():
    views = [{"size": 8, "n": 2}, {"size": 4, "scale": (0.1, 0.3)}]
    return [
        Images("clip", train=True, views=views, fields=["txt"]),
        Images(train=True, masks=["mask.png"], boxes=["json.boxes"], flip=False),
        Audio(8000, seconds=2, train=True, fields=["txt"]),
        AudioClassification(8000, seconds=1, clips=3),
        Video(frames=4, fps=2, size=32, train=True),
        VideoClassification(frames=4, stride=2, size=32, clips=3),
    ]


def test_pickled_transforms_and_a_scheduler():
    *found, scheduler = pickle.loads((STORED / "objects.pickle").read_bytes())
    assert [(type(each), each.options) for each in found] == [
        (type(each), each.options) for each in transforms()
    ]
    assert isinstance(scheduler, ElasticScheduler)
    assert (scheduler.max_workers, scheduler.least_gain_s) == (8, 3)


def test_pickles_name_only_public_modules():
    sources = [make(DataSource(SHARDS)) for make in SOURCES.values()]
    pickled = pickle.dumps([sources, transforms(), ElasticScheduler(max_workers=2)])
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    ours = {text for text in texts if text.startswith("ray_wds")}
    assert ours == {"ray_wds", "ray_wds.media", "ray_wds.vision"}


def number_and_label(raw):
    return torch.tensor(float(raw["__key__"])), int(raw["cls"])


def partly_frozen(num_classes):
    model = Towers(num_classes)
    model.stem.requires_grad_(False)
    return model


CONFIG = {
    "train_shards": SHARDS,
    "val_shards": {"first": f"{HERE}/shard-000.tar", "last": f"{HERE}/shard-004.tar"},
    "transform": number_and_label,
    "model": partly_frozen,
    "encode": encode,
    "global_loss": Contrastive,
    "num_classes": 3,
    "global_batch_size": 20,
    "epochs": 2,
    "optimizer": "adamw",
    "lr": 0.01,
    "lr_schedule": "wsd",
    "warmup_steps": 3,
    "no_decay": ["bias", "norm"],
    "ema_decay": 0.9,
    "save_frozen": False,
    "best_metric": "val_first_loss",
    "loader_workers": 0,
    "trackers": [],
    "name": "run",
}


def last_embedding():
    predict(STORED, SHARDS, "rows.parquet")
    return pq.read_table("rows.parquet")["output"][-1].as_py()["0"]


def test_a_checkpoint_of_fsdp_without_frozen_weights_continues_predicts_and_exports():
    expected = stored("after")
    assert set(load(STORED)["frozen"]) == {"stem.weight", "stem.bias"}
    result = train_loop(CONFIG | {"resume_from": STORED})
    assert {name: result[name] for name in expected["metrics"]} == pytest.approx(
        expected["metrics"], rel=1e-3
    )
    for part in ("model", "ema"):
        found = load("runs/run")[part]["blocks.0.up.weight"]
        torch.testing.assert_close(found, torch.tensor(expected[part]), rtol=0, atol=1e-4)
    assert last_embedding() == pytest.approx(expected["predicted"], abs=1e-4)
    export(STORED, "exported")
    assert json.loads(Path("exported/ray_wds.json").read_text())["step"] == 5


def doubled(raw):
    return {"txt": raw["txt"] * 2}


def test_unfinished_shards_are_completed():
    shutil.copytree(STORED / "mapped", "mapped")
    (finished,) = Path("mapped").glob("*000.tar")
    written = finished.stat().st_mtime_ns
    made = map_shards(SHARDS, doubled, "mapped", allow_changed_function=True)
    assert [raw["txt"] for raw in made] == [sample(n)["txt"] * 2 for n in range(sum(COUNTS))]
    assert finished.stat().st_mtime_ns == written
