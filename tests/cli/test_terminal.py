"""What the commands draw in a real terminal, and that only their results stay on it."""

import os
import re
import time

import pytest
import torch
from PIL import Image

from tests.support.processes import flags, in_terminal

RAY_WDS = ("-m", "ray_wds")


@pytest.mark.slow
def test_long_work_shows_a_bar(images, tmp_path):
    (tmp_path / "photos/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(tmp_path / "photos/cat/only.png")
    env = os.environ | {"RANK": "0", "WORLD_SIZE": "1"}
    for words, bar, result in [
        (["pack", "photos", "packed"], r"Packing .* 1 of 1 images", "Wrote 1 sample "),
        (["index", images["train_shards"]], r"Indexing .* 5 of 5 shards", "Wrote index.json"),
        (["train", *flags(images), "--name", "r"], r"Training .* epoch 1 of 1", "Finished at"),
        (["predict", "runs/r", images["val_shards"]], r"Predicting .* 23 of 23", "Wrote 23"),
    ]:
        drawn, left = in_terminal(*RAY_WDS, *words, cwd=tmp_path, env=env)
        assert re.search(bar, drawn), drawn
        assert re.search(f"^{result}", left, re.MULTILINE), left
        assert not re.search(r"━|\d%", left), left


def slow_model(num_classes, token, pause, **others):
    """Shows what reached the worker, and takes a while over each step."""
    assert (token, os.environ["MLFLOW_EXPERIMENT_NAME"]) == ("hush-1", "from the shell")
    assert os.environ["AZURE_STORAGE_ACCOUNT"] == "ours"
    assert "AZURE_CLIENT_ID" not in os.environ  # It would replace the node's own identity.
    assert not os.environ.keys() & {"WANDB_API_KEY", "AZURE_STORAGE_CONNECTION_STRING"}
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, num_classes))
    model.register_forward_hook(lambda *_: time.sleep(pause))
    return model


SHELL = {"MLFLOW_EXPERIMENT_NAME": "from the shell", "WANDB_API_KEY": "hush-2"}
SHELL |= {"AZURE_STORAGE_ACCOUNT": "ours", "AZURE_STORAGE_CONNECTION_STRING": "AccountKey=hush-4"}
SHELL |= {"AZURE_CLIENT_ID": "of the shell"}
SLOW_AND_SECRET = {
    "model": f"{__name__}:slow_model",
    "model_args.pause": 0.15,
    "model_args.token": "hush-1",
    "model_args.store": '{"secretKey": "hush-3"}',
    "epochs": 2,
    "trackers": ["jsonl"],
}


def assert_no_secret(output, folder):
    assert re.search(r"will not get this shell's.*WANDB_API_KEY", output)
    assert "hush" not in output
    stored = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in stored if b"hush" in path.read_bytes()] == []


def test_on_a_cluster_progress_comes_back_and_settings_go_out(cluster, images, tmp_path):
    words = ["train", "--no-use-gpu", *flags(images | SLOW_AND_SECRET)]
    env = os.environ | SHELL | {"RAY_ADDRESS": cluster.address}
    drawn, left = in_terminal(*RAY_WDS, *words, cwd=tmp_path, env=env)
    assert re.search(r"Training .* \d\d% .*epoch \d of 2, step \d", drawn)
    assert "━" not in left, left
    assert_no_secret(drawn, tmp_path)
