import pytest

from tests.support.shards import write_shards
from tests.training.keys import toy


@pytest.fixture(scope="session")
def train_shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("train"), toy.TRAIN_COUNTS)


@pytest.fixture(scope="session")
def val_shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("val"), toy.VAL_COUNTS)


@pytest.fixture
def train(train_shards, tmp_path, monkeypatch):
    """Return `train(**keys)`, which runs the toy task unshuffled. A key of None has its default."""
    monkeypatch.chdir(tmp_path)
    config = {
        "train_shards": train_shards,
        "transform": toy.numbered,
        "num_classes": 3,
        "global_batch_size": 4,
        "shuffle": False,
        "loader_workers": 0,
        "use_gpu": False,
        "trackers": [],
        "storage_path": tmp_path / "storage",
        "name": "run",
    }
    return lambda model_class=toy.Spy, **keys: toy.run(config | keys, model_class)
