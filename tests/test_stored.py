"""What users stored with a release must mean the same in every later one.

The files in `stored` were written in the formats that they are named for. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from ray_wds import DataSource, Loader, train_loop
from tests.support.runs import load
from tests.support.shards import ranks, write_shards

STORED = Path(__file__).parent / "stored" / "format-1"
COUNTS = [13, 0, 4, 21, 9]
CONFIG = {
    "model": "trivial",
    "num_classes": 3,
    "global_batch_size": 7,
    "epochs": 2,
    "lr_schedule": "cosine",
    "loader_workers": 0,
    "trackers": [],
}


def with_a_draw(sample):
    return [int(sample["__key__"]), int(torch.randint(1000, ()))]


def as_features(sample):
    number, draw = with_a_draw(sample)
    return torch.tensor([number / 50, draw / 1000]), number % 3


def following(shards, state):
    """Return the batches of two ranks, from a state to the end of the next epoch."""
    loaders = ranks(shards, 2, state, global_batch_size=7, transform=with_a_draw, collate_fn=list)
    return [[batch for _ in range(2) for batch in loader] for loader in loaders]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, COUNTS)


@pytest.mark.parametrize("order", ["global", "windowed"])
def test_a_loader_state_gives_the_same_batches(shards, order):
    stored = json.loads((STORED / f"loader-{order}.json").read_text())
    assert following(shards, stored["state"]) == stored["batches"]


def test_a_checkpoint_continues_to_the_same_weights(shards, tmp_path):
    place = {"train_shards": shards, "storage_path": tmp_path, "name": "run"}
    result = train_loop(CONFIG | place | {"transform": as_features, "resume_from": STORED})
    expected = json.loads((STORED / "after-checkpoint.json").read_text())
    assert {name: result[name] for name in expected["metrics"]} == pytest.approx(
        expected["metrics"]
    )
    torch.testing.assert_close(
        load(tmp_path / "run")["model"]["weight"], torch.tensor(expected["weight"])
    )


def test_an_index_gives_the_same_samples(shards, tmp_path):
    shutil.copy(STORED / "index.json", tmp_path)
    assert list(DataSource(tmp_path / "index.json")) == list(DataSource(shards, counts=False))
    assert len(Loader(shards, 1)) == sum(COUNTS)
