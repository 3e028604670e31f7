"""A stopped run goes on exactly, and a checkpoint that does not fit is refused."""

import os
import random
import shutil
import time

import numpy as np
import psutil
import pytest
import torch

from ray_wds import CheckpointError, build_model, train_loop
from ray_wds.training import group
from ray_wds.training.group import Group
from tests.support.processes import Ranks, on_ranks, wait_until
from tests.support.runs import AwaitCheckpoint, assert_same_weights, checkpoints, load
from tests.support.shards import write_images

RANDOM = {"model": "small_cnn", "preset": "cifar", "image_size": 8, "lr_schedule": "cosine"}


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.slow
def test_kills_at_random_moments_leave_the_weights_bit_identical(config, tmp_path, world_size):
    config |= RANDOM | {"epochs": 6, "loader_workers": 1}
    unbroken = on_ranks(world_size, lambda: train_loop(config | {"name": "unbroken"}))[0]
    config["checkpoint_every_steps"] = 3
    rng = random.Random(world_size)
    for victim in ("rank", "loader worker", "all"):
        before = len(checkpoints(tmp_path / "run"))
        job = Ranks(world_size, lambda: train_loop(config))
        wait_until(lambda before=before: len(checkpoints(tmp_path / "run")) > before)
        time.sleep(rng.uniform(0, 0.05))
        rank = psutil.Process(rng.choice(job.processes).pid)
        if victim != "all":
            (rank if victim == "rank" else rank.children()[0]).kill()
            wait_until(lambda job=job: not job.running)
        job.kill()
    resumed = on_ranks(world_size, lambda: train_loop(config))[0]
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")
    assert resumed["train_loss"] == pytest.approx(unbroken["train_loss"], abs=1e-12)


def test_a_kill_inside_a_checkpoint_write_leaves_no_half_checkpoint(config, tmp_path):
    def killed_while_storing():
        flushes = iter([True, False])
        os.fsync = lambda _: next(flushes) or os.kill(os.getpid(), 9)
        train_loop(config)

    config["epochs"] = 3
    with pytest.raises(AssertionError, match="a rank died"):
        on_ranks(1, killed_while_storing)
    assert len(checkpoints(tmp_path / "run")) == 1
    train_loop(config), train_loop(config | {"name": "unbroken"})
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")
    assert sorted(os.listdir(tmp_path / "run")) == sorted(os.listdir(tmp_path / "unbroken"))


def test_three_ranks_stop_and_two_go_on_at_the_same_global_batch(config, tmp_path):
    config |= {"global_batch_size": None, "batch_size": 5, "max_steps": 30}
    on_ranks(3, lambda: train_loop(config | {"name": "unbroken"}))
    on_ranks(3, lambda: train_loop(config | {"max_steps": 11}))
    on_ranks(2, lambda: train_loop(config))
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run", 1e-6)
    assert load(tmp_path / "run")["loader"] == load(tmp_path / "unbroken")["loader"]


def test_ranks_agree_on_timed_checkpoints_and_need_no_shared_disk(config, tmp_path):
    def run(**more):
        folder = tmp_path / f"node{torch.distributed.get_rank()}"
        timed = {"checkpoint_every_s": 1e-9, "callbacks": [AwaitCheckpoint()]}
        return train_loop(config | {"storage_path": folder} | timed | more)

    on_ranks(2, lambda: run(max_steps=5))
    assert [result["step"] for result in on_ranks(2, run)] == [8, 8]
    assert [load(c)["progress"]["step"] for c in checkpoints(tmp_path / "node0/run")] == [
        *range(1, 9)
    ]
    assert not (tmp_path / "node1").exists()


def test_only_validated_checkpoints_have_scores_and_old_ones_can_go(config, tmp_path):
    train_loop(config | {"checkpoint_every_steps": 2, "val_every_steps": 3, "keep_checkpoints": 4})
    stored = [load(path)["metrics"] for path in checkpoints(tmp_path / "run")]
    assert [(m["step"], "val_acc" in m) for m in stored] == [
        (3, True),
        (4, False),
        (6, True),
        (8, True),
    ]


def test_a_finished_run_says_so_and_more_epochs_continue_it(config, tmp_path, caplog):
    result = train_loop(config)
    written = checkpoints(tmp_path / "run")[0].stat().st_mtime_ns
    assert train_loop(config) == result
    assert "already finished" in caplog.text
    assert checkpoints(tmp_path / "run")[0].stat().st_mtime_ns == written
    train_loop(config | {"epochs": 3}), train_loop(config | {"epochs": 3, "name": "unbroken"})
    assert_same_weights(tmp_path / "unbroken", tmp_path / "run")


def test_resume_from_takes_a_file_a_checkpoint_or_a_run_and_yields_to_the_runs_own(
    config, tmp_path
):
    config |= RANDOM | {"epochs": 2, "amp": "fp16", "optimizer": "adamw"}
    expected = train_loop(config | {"checkpoint_every_steps": 5})
    first = checkpoints(tmp_path / "run")[0]
    for name, start in {"a": first, "b": first.parent, "c": tmp_path / "run"}.items():
        assert (
            train_loop(config | {"name": name, "resume_from": start})["val_loss"]
            == expected["val_loss"]
        )
        assert_same_weights(tmp_path / name, tmp_path / "run")
    assert train_loop(config | {"resume_from": tmp_path / "gone"})["step"] == 16


def test_the_configs_settings_win_over_the_checkpoints(config, tmp_path):
    train_loop(config | {"max_steps": 2})
    changes = {"lr": 0.5, "momentum": 0.3, "weight_decay": 0.02}
    result = train_loop(config | changes | {"max_steps": 3, "global_batch_size": 20})
    assert changes.items() <= load(tmp_path / "run")["optimizer"]["param_groups"][0].items()
    assert result["samples_seen"] == 13 + 13 + 20


def test_old_scores_and_numpy_values_do_not_reach_later_checkpoints(config, tmp_path):
    config |= {"lr_schedule": "multistep", "lr_milestones": np.arange(1, 3)}
    train_loop(config | {"epochs": 2})
    assert "val_acc" not in train_loop(config | {"epochs": 3, "val_shards": None})
    assert load(tmp_path / "run")["metrics"]["lr"] == pytest.approx(1e-4)


def test_an_empty_checkpoint_folder_is_not_one_of_those_kept(config, tmp_path):
    (tmp_path / "run/checkpoint_000009999").mkdir(parents=True)
    train_loop(config | {"keep_checkpoints": 1})
    assert len(checkpoints(tmp_path / "run")) == 1


def test_init_from_takes_an_old_bare_state_dict(config, tmp_path):
    weights = build_model("small_cnn", 3).state_dict()
    weights = {name: value for name, value in weights.items() if "num_batches" not in name}
    is_zip = torch.__version__ >= "2.16"  # which no longer loads the older format safely
    torch.save(weights, tmp_path / "old.pth", _use_new_zipfile_serialization=is_zip)
    train_loop(config | {"model": "small_cnn", "init_from": tmp_path / "old.pth", "lr": 0})
    assert torch.equal(load(tmp_path / "run")["model"]["0.weight"], weights["0.weight"])


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(load(path)["model"]["weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("spoil", "change", "message"),
    [
        (lambda path: os.truncate(path, 900), {}, "is damaged"),
        (flip_a_weight, {}, "is damaged.*checksum"),
        (lambda path: torch.save(load(path) | {"format": 3}, path), {}, "format 3.*Upgrade"),
        (None, {"model": "small_cnn"}, "of another model"),
        (None, {"num_classes": 5}, r"weight is \(3, 192\) there and \(5, 192\) here"),
        (None, {"optimizer": "adamw"}, "optimizer is SGD .* AdamW"),
        (None, {"train_shards": "val_shards"}, "101 samples.*23 samples.*init_from"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named_and_kept(config, tmp_path, spoil, change, message):
    train_loop(config)
    (path,) = checkpoints(tmp_path / "run")
    if spoil:
        spoil(path)
    before = path.read_bytes()
    change = {key: config.get(value, value) for key, value in change.items()}
    with pytest.raises(CheckpointError, match=message):
        train_loop(config | change | {"epochs": 2})
    assert [each.read_bytes() for each in checkpoints(tmp_path / "run")] == [before]


def test_every_rank_hears_of_a_missing_checkpoint(config, tmp_path):
    def run():
        with pytest.raises(CheckpointError, match=r"There is no checkpoint\.pt in .*nowhere"):
            train_loop(config | {"resume_from": tmp_path / "nowhere"})
        return True

    assert on_ranks(2, run) == [True, True]


def test_init_from_takes_the_weights_alone(config, tmp_path):
    config["model"] = "small_cnn"
    train_loop(config)
    new = {
        "init_from": tmp_path / "run",
        "train_shards": write_images(tmp_path / "new", [26]),
        "lr": 0,
    }
    assert train_loop(config | new | {"name": "tuned", "num_classes": 7})["step"] == 2
    old, tuned = (load(tmp_path / name)["model"] for name in ("run", "tuned"))
    assert torch.equal(old["0.weight"], tuned["0.weight"])
    with pytest.raises(CheckpointError, match="from another model"):
        train_loop(config | new | {"name": "other", "model": "trivial"})


@pytest.mark.slow
def test_shards_and_checkpoints_on_a_failing_s3(config, tmp_path, s3):
    shutil.copytree(os.path.dirname(config["train_shards"]), s3.root / "data")
    s3.faults = ["cut", 503, None, "stall", "cut"]
    remote = config | {
        "train_shards": "s3://test:not-a-real-secret@bucket/data",
        "storage_path": "s3://bucket/runs",
        "timeout_s": 1,
        "loader_workers": 1,
        "trackers": ["jsonl"],
    }
    train_loop(remote | {"max_steps": 5})
    train_loop(remote | {"epochs": 2})
    train_loop(config | {"name": "local", "epochs": 2, "shuffle_window": 4})
    assert_same_weights(s3.root / "runs/run", tmp_path / "local")
    assert len((s3.root / "runs/run/metrics.jsonl").read_text().splitlines()) == 3
    stored = [path.read_bytes() for path in (s3.root / "runs").rglob("*") if path.is_file()]
    assert not any(b"not-a-real-secret" in data for data in stored)
    assert train_loop(config | {"resume_from": "s3://bucket/runs/run", "epochs": 3})["step"] == 24


def test_all_ranks_get_a_checkpoints_tensors_as_they_were():
    def shared():
        weight = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
        state = {"weight": weight, "tied": weight[0], "half": weight.bfloat16(), "none": weight[:0]}
        state["sparse"] = torch.eye(3).to_sparse()
        group._CHUNK_BYTES = 10
        got = group.loaded_once(Group(torch.device("cpu")), lambda: state)
        torch.testing.assert_close(got, state, rtol=0, atol=0)
        assert got["weight"].stride() == weight.stride()
        assert got["tied"].data_ptr() == got["weight"].data_ptr()
        return got is state

    assert on_ranks(2, shared) == [True, False]
