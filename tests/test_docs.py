"""Runs each code block of the manual, page by page, on small data, and checks what the page says.

A page's blocks run in order, in an empty folder. Python blocks share their names. A YAML block is
written to the file that its first line names, for the commands that follow.
"""

import functools
import gzip
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from ruamel.yaml import YAML
from torch import nn

import ray_wds
import ray_wds.media
import ray_wds.vision
from ray_wds import DataSource, Loader, pack, train_loop
from ray_wds.cli.main import main
from ray_wds.cli.settings import TrainOptions, parse_with_config
from tests.support.isolation import ROOT
from tests.support.jpegs import jpeg_of, picture
from tests.support.processes import on_ranks
from tests.support.runs import load
from tests.support.shards import keys, ranks, write_images, write_shards, write_tar
from tests.support.views import facts, write_scored

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
ARCHITECTURE = PAGES["architecture"].read_text()


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # It is slow to start.


@pytest.fixture
def laptop(cluster, monkeypatch):
    """Leave two of the shared cluster's CPUs, so that trials take turns on the same workers."""
    from ray.util import placement_group, remove_placement_group

    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    taken = placement_group([{"CPU": 2}])
    assert taken.wait(60)
    yield
    remove_placement_group(taken)


@pytest.fixture
def data():
    """The shards that the tutorial packs, which the guides use."""
    write_images("data/train", [20, 3], side=32)
    write_images("data/val", [5], side=32)


def blocks_of(page):
    """List a page's code as (language, text). Blocks of plain text are output or drawings."""
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", PAGES[page].read_text(), re.M | re.DOTALL)
    return [(language, text) for language, text in found if language not in ("", "text")]


def run_page(page, **names):
    """Run a page's blocks, given the names that it leaves to the reader. Return its names."""
    for block in blocks_of(page):
        run_block(*block, names)
    return names


def run_block(language, text, names=None):
    if language == "python":
        exec(text, names)
    elif language == "yaml":
        Path(re.match(r"# (\S+)\n", text)[1]).write_text(text)
    else:
        assert language == "sh"
        run_shell(text)


def run_shell(text):
    """Run a script in bash. A list of plain commands gets processes that start sooner."""
    if "&" in text:
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        subprocess.run(["bash", "-ec", text], env=os.environ | {"PATH": path}, check=True)
        return
    for line in text.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        checks = [check for start, check in ONLY_PARSED.items() if line.startswith(start)]
        if checks:
            checks[0](words)
        else:
            assert words[0] == "ray-wds"
            assert on_ranks(1, functools.partial(main, words[1:])) == [0], line


def parse_make(words):
    subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)


def parse_pip(words):
    subprocess.run([sys.executable, "-m", *words, "--help"], check=True, capture_output=True)


def parse_torchrun(words):
    from torch.distributed.run import parse_args

    launch = parse_args(words[1:])
    assert (launch.module, launch.training_script) == (True, "ray_wds")
    parse_train(["ray-wds", *launch.training_script_args])


def parse_train(words):
    """Run the command as far as connecting to Ray, by when it has checked its flags and data."""

    class WouldConnect(BaseException):
        pass

    with (
        mock.patch.dict(os.environ),
        mock.patch("ray.init", side_effect=WouldConnect),
        pytest.raises(WouldConnect),
    ):
        main(words[1:])


# The commands that install something, or need a real cluster or GPUs.
ONLY_PARSED = {
    "make demo": parse_make,
    "make test": parse_make,
    "pip install .": parse_pip,
    "ray-wds train --address HEAD:6379 --use-gpu": parse_train,
    "torchrun --nproc-per-node 8": parse_torchrun,
}


def test_each_page_with_code_has_a_test():
    tests = {f"test_{page.lower().replace('-', '_')}" for page in PAGES if blocks_of(page)}
    assert tests <= globals().keys()


def test_links_lead_somewhere():
    for page in [*PAGES.values(), ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                prose = re.sub(r"```.*?```", "", path.read_text().lower(), flags=re.DOTALL)
                headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in anchors, (page, target, anchor)


def test_the_readme_links_to_each_page():
    linked = re.findall(r"\(docs/([\w-]+)\.md\)", PAGES["README"].read_text())
    assert {"README", *linked} == PAGES.keys()


def test_the_pages_that_the_code_names_exist():
    for path in [*ROOT.glob("ray_wds/**/*.py"), *ROOT.glob("examples/*.*")]:
        assert set(re.findall(r"docs/([\w-]+)\.md", path.read_text())) <= PAGES.keys(), path


def test_each_public_name_is_shown():
    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in PAGES.values())))
    assert {*ray_wds.__all__, *ray_wds.vision.__all__, *ray_wds.media.__all__} <= words


def test_the_tree_lists_every_folder():
    tree = re.search(r"```text\nray_wds/\n(.*?)```", ARCHITECTURE, re.DOTALL)[1]
    folders = [path.parent.name for path in Path(ROOT, "ray_wds").glob("*/**/__init__.py")]
    assert sorted(re.findall(r"^ +(\w+)/", tree, re.MULTILINE)) == sorted(folders)


def test_from_position_to_batch(tmp_path):
    for shard, count in {"a": 4, "b": 3, "c": 3}.items():
        write_tar(tmp_path / f"{shard}.tar", [(f"{shard}{i}", {"txt": b""}) for i in range(count)])
    arguments = re.search(r"with `(global_batch_size=.*?)`", ARCHITECTURE)[1]
    options = eval(f"dict({arguments})")
    rows = re.findall(r"^\| \d \| \d to \d \| (.*) \| (.*) \|$", ARCHITECTURE, re.MULTILINE)
    loaders = ranks(tmp_path, 2, **options)
    steps = zip(*loaders, strict=True)
    assert [tuple(" ".join(batch["__key__"]) for batch in step) for step in steps] == rows

    first, alone = Loader(tmp_path, rank=0, world_size=2, **options), Loader(tmp_path, 6)
    next(iter(first))
    assert first.state_dict()["position"] == 4
    alone.load_state_dict(first.state_dict())
    assert sorted(alone.peek()["__key__"]) == sorted(" ".join(rows[1]).split())


def test_readme(cluster, data):
    left = run_page("README")
    assert load(left["result"].checkpoint)["metrics"]["val_samples"] == 5
    assert left["images"].shape[1:] == (3, 224, 224)


def test_tutorial(laptop):
    rng = np.random.default_rng(0)
    for part, count in {"train": 100, "val": 4}.items():
        for channel, name in enumerate(["red", "green", "blue"]):
            os.makedirs(f"photos/{part}/{name}")
            for number in range(count):
                pixels = rng.integers(0, 128, (*rng.integers(40, 60, 2), 3), np.uint8)
                pixels[..., channel] += 100
                Image.fromarray(pixels).save(f"photos/{part}/{name}/{number}.jpg")

    *blocks, resume = blocks_of("tutorial")
    for block in blocks:
        run_block(*block)
    killed_at = load("runs/second")["metrics"]["step"]
    run_block(*resume)

    first, second = load("runs/first"), load("runs/second")
    assert 0 < killed_at < first["metrics"]["step"] == second["metrics"]["step"]
    torch.testing.assert_close(second["model"], first["model"], rtol=0, atol=0)
    assert first["metrics"]["val_acc"] > 0.9
    assert pq.read_table("predictions.parquet").num_rows == 12
    for picture_file in ("sheet.png", "runs/first/plot.png", "runs/sweep/plot.png"):
        Image.open(picture_file).verify()


@pytest.mark.slow
def test_data():
    write_shards("sounds", [3], lambda number: {"pcm": np.full(20_000, 8192, np.int16).tobytes()})
    left = run_page("data")
    torch.testing.assert_close(left["sounds"], torch.full((3, 16_000), 0.25))
    assert (len(left["source"]), left["epoch"]) == (1000, 1)

    own_loop = blocks_of("data")[1]
    given = {name: left[name] for name in ("torch", "Loader", "source", "transform")}

    def run_own_loop():
        torch.manual_seed(0)
        run_block(*own_loop, given)
        return given["model"].module.weight.detach()

    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in Loader(left["source"], 256, transform=left["transform"]):
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(on_ranks(3, run_own_loop)[1], model.weight.detach())


@pytest.mark.slow
def test_mapping(data, cluster):
    Path("encoders.py").write_text("def encode(sample): return {'size.cls': len(sample['png'])}")
    left = run_page("mapping")
    assert keys(left["features"]) == keys(DataSource("data/sizes")) == [*range(23)]
    assert ray_wds.decode(left["features"][0])["features.npy"].shape == (16,)


@pytest.mark.slow
def test_images():
    sample = {"jpg": jpeg_of(picture(30, 40), "420"), "txt": b"A cat"}
    write_shards("data/captioned", [5], lambda number: sample)
    scene = {"jpg": sample["jpg"], "target.jpg": sample["jpg"], "json": {"boxes": [[1, 2, 3, 4]]}}
    pack([scene | {"mask.png": Image.new("L", (40, 30), 5)}] * 2, "data/scenes")
    left = run_page("images")
    assert [crop.shape[2] for crop in left["crops"]] == [224] * 2 + [96] * 8
    assert (left["scene"]["mask.png"] == 5).all() and left["scene"]["__crop__"].shape == (2, 7)
    assert left["patches"].shape == (5, 3, 24, 24)
    configured = ray_wds.vision.Images(**YAML().load(Path("masks.yaml"))["transform_args"])
    assert Loader("data/scenes", 2, transform=configured).peek()["mask.png"].shape == (2, 224, 224)
    batch = left["batch"]
    assert (batch["image"].shape, batch["txt"]) == ((5, 3, 224, 224), ["a cat"] * 5)
    assert sorted(batch["__key__"]) == list("01234")


@pytest.mark.slow
def test_audio_and_video():
    from examples import speech_recognition, video_classification

    pack(map(speech_recognition.spoken, range(5)), "speech")
    for split in ("train", "val"):
        pack(map(video_classification.filmed, range(2)), f"videos/{split}")
    left = run_page("audio-and-video")
    utterances = left["utterances"]
    assert utterances["audio"].shape == (len(utterances["txt"]), utterances["lengths"].max())
    assert left["clips"]["video"].shape == (2, 3, 16, 224, 224)
    config = YAML(typ="safe").load(Path("video.yaml"))
    assert train_loop(config | {"trackers": [], "loader_workers": 0})["val_samples"] == 2


@pytest.mark.slow
def test_remote(s3):
    write_shards(s3.root / "train", [0, 70, 29, 1])
    for path in list(s3.root.glob("train/*")):
        path.rename(path.with_name(path.name.removeprefix("shard-")))
    loader = run_page("remote")["loader"]
    assert sorted(int(key) for batch in loader for key in batch["__key__"]) == [*range(100)]


@pytest.mark.slow
def test_batching():
    sizes = [(70, 70), (100, 60), (50, 90)]
    pack(({"jpg": Image.new("RGB", sizes[n % 3])} for n in range(24)), "photos")
    write_scored("texts", [30, 30], tables=False)
    left = run_page("batching")
    shapes = [batch["image"].shape for batch in left["by_shape"]]
    assert sorted(shapes) == sorted([(4, 3, 64, 64), (4, 3, 48, 80), (4, 3, 80, 48)] * 2)
    for batch in left["by_length"]:
        lengths = [json.loads(each)["tokens"] for each in batch["json"]]
        assert max(lengths) <= batch["__bucket__"][0] <= 40 / len(lengths)
    assert all(len(set(batch["__bucket__"])) == 1 for batch in left["by_language"])
    steps = [set(batch["__source__"]) for batch in Loader(left["both"], 4, steps_per_epoch=40)]
    assert abs(steps.count({"photos"}) - 30) <= 2 and set(map(len, steps)) == {1}
    assert list(DataSource("photos.view")) == list(left["photos"])
    assert list(DataSource("texts.view")) == list(left["by_length"].source)
    assert len(left["clips"]) == 180
    rows = [row for batch in left["packed"] for row in batch]
    assert b"".join(rows) == b"".join(sample["txt"] for sample in left["texts"])
    assert sum(len(row) != 64 for row in rows) == 2


def test_joins():
    write_scored("laion", [6] * 4)
    for shard in range(4):
        own = [f"{n:05d}" for n in range(6 * shard, 6 * shard + 6)]
        samples = [(key, {"jpg": b"image", "txt": b"old"}) for key in own]
        write_tar(f"laion/{shard:05d}.tar", samples)
        write_tar(f"latents/{shard:05d}.tar", [(key, {"latent.npy": key.encode()}) for key in own])
        Path("recaptions").mkdir(exist_ok=True)
        table = pa.table({"key": own, "long": [f"new {key}" for key in own]})
        pq.write_table(table, f"recaptions/{shard:05d}.parquet")
    Path("scores.csv").write_text("key,aesthetic\n00003,4.5\n00020,6\n")
    for n in range(2):
        write_tar(f"nemo/audio_{n}.tar", [(f"_a_{n}", {"wav": b""})])
    lines = (
        '{"audio_filepath": "_a_0.wav", "text": "a"}\n{"audio_filepath": "_a_1.wav", "text": "b"}'
    )
    Path("nemo/tarred_audio_manifest.json").write_text(lines)
    write_tar("shar/recording.000000.tar", [("cut", {"flac": b"", "json": b"{}"})])
    Path("shar/cuts.000000.jsonl.gz").write_bytes(gzip.compress(b'{"id": "cut", "duration": 2}'))

    left = run_page("joins")
    (sample,) = left["small"]
    assert list(sample.items())[2:] == [("latent.npy", b"00020"), ("txt", "new 00020")]
    assert (left["speech"][1]["text"], left["cuts"][0]["duration"]) == ("b", 2)
    assert DataSource("recaptioned.view")[7]["txt"] == "new 00007"


def test_views():
    write_scored("laion", [60] * 4)
    for path in Path("laion").glob("*.parquet"):
        table = pq.read_table(path)
        similarity = pa.array([int(key[1:]) % 4 / 8 for key in table["key"].to_pylist()])
        pq.write_table(table.append_column("similarity", similarity), path)
    write_scored("curated", [60], tables=False, first=1000)
    good = [n for n in range(240) if n % 4 == 3 and facts(n)["width"] >= 256]

    left = run_page("views")
    assert sorted(keys(left["train"] + left["val"])) == good
    assert keys(DataSource(["train.view", "val.view"])) == keys(left["train"] + left["val"])
    batch = Loader(left["mix"], global_batch_size=10, shuffle=True).peek()
    assert sorted(batch["__source__"]) == ["curated"] * 3 + ["web"] * 7

    def transform(sample):
        assert json.loads(sample["json"])["width"] >= 256
        return torch.ones(1), int(sample["cls"])

    small = {"model": lambda: nn.Linear(1, 5), "transform": transform, "batch_size": 10}
    metrics = train_loop(left["config"] | small | {"loader_workers": 0, "trackers": []})
    assert metrics["mix_samples_web"] * 3 == metrics["mix_samples_curated"] * 7 > 0
    assert 0 < metrics["val_samples"] < 15


@pytest.mark.slow
def test_training(data):
    left = run_page("training")
    metrics, scores = left["metrics"], left["scores"]
    assert (metrics["epoch"], metrics["samples_seen"], metrics["val_samples"]) == (2, 46, 5)
    assert (scores["val_samples"], scores["val_seen_samples"]) == (5, 23)
    assert scores["val_held_out_acc"] == scores["val_acc"]
    _, recipe = parse_with_config(TrainOptions, "train", ["--config", "recipe.yaml"])
    metrics = train_loop(recipe.to_dict() | {"loader_workers": 0})
    assert (metrics["lr"], "train_acc" in metrics) == (pytest.approx(1e-5), False)


@pytest.mark.slow
def test_large_models(data, tmp_path):
    def run():
        os.chdir(tmp_path)
        run_page("large-models")

    on_ranks(2, run)
    large, probe = (load(f"runs/{name}")["model"] for name in ("large", "probe"))
    assert {name for name in large if "weight" in name or "bias" in name} & probe.keys() == {
        "fc.weight",
        "fc.bias",
    }


@pytest.mark.slow
def test_predicting(data):
    run_page("training")
    metrics = run_page("predicting")["metrics"]
    assert metrics["val_loss"] == pytest.approx(load("runs/first/best")["metrics"]["val_loss"])
    table = pq.read_table("predictions.parquet")
    assert table.num_rows == 5
    assert all(f"`{name}`" in PAGES["predicting"].read_text() for name in table.column_names)
    assert pq.read_table("texts.parquet")["output"][0].as_py().startswith("class ")
    assert sorted(os.listdir("model-folder")) == ["model.safetensors", "ray_wds.json"]


@pytest.mark.slow
def test_resuming(data):
    run_page("training")
    left = run_page("resuming")
    seen = [key for batch in [left["first"], *left["loader"]] for key in batch["__key__"]]
    assert sorted(map(int, seen)) == [*range(23)]


@pytest.mark.slow
def test_models():
    texts = [b"abcdefgh"[: 2 + number % 7] for number in range(30)]
    for part in ("train", "val"):
        pack(({"txt": text} for text in texts), f"texts/{part}")
    metrics = run_page("models")["metrics"]
    assert metrics["epoch"] < 20
    assert metrics["val_right"] > 0.5

    assert load("runs/contrastive")["metrics"]["val_samples"] == 30
    (folder,) = Path("runs").glob("train*")
    logits = load(folder)["model"]["weight"]
    pairs = torch.tensor([pair for text in texts for pair in itertools.pairwise(text)])
    per_token = nn.functional.cross_entropy(logits[pairs[:, 0]], pairs[:, 1])
    assert metrics["val_loss"] == pytest.approx(float(per_token), abs=1e-5)


@pytest.mark.slow
def test_trackers(data, capsys):
    run_page("trackers")
    assert "train_loss" in capsys.readouterr().out
    assert "train_loss" in Path("runs/tracked/metrics.jsonl").read_text()


def test_tune(laptop, data):
    left = run_page("tune")
    assert load(left["best"].checkpoint)["metrics"]["val_samples"] == 5
    assert len(left["longer"]) == 5 and max(r.metrics["epoch"] for r in left["longer"]) in (4, 6)


@pytest.mark.slow
def test_clusters(data, s3):
    (config_file,) = [block for block in blocks_of("tutorial") if block[0] == "yaml"]
    run_block(*config_file)
    run_page("clusters")


@pytest.mark.slow
def test_moving_over():
    write_shards("data/train", [200, 30, 170])
    run_page("moving-over")


@pytest.mark.slow
def test_performance(data):
    run_page("performance")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_frameworks():
    import lightning

    source, seen = write_shards("data", [20, 12]), []

    def transform(sample):
        return {"x": torch.tensor([float(sample["__key__"])])}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def forward(self, x):
            seen.append(x.flatten().tolist())
            return {"loss": self.layer(x).sin().mean()}

        def training_step(self, batch):
            return self(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    loaders = {
        name: Loader(source, 16, transform=transform) for name in ("train_loader", "val_loader")
    }
    names = {"source": source, "transform": transform, "module": Model(), "model": Model()}
    after = run_page("frameworks", **names, **loaders)
    assert list(map(len, seen)) == [16] * 10 + [8] * 4
    assert seen[-1] == seen[-2]  # the third step, before and after resuming
    trainer = after["trainer"]
    trainer.get_train_dataloader = lambda: Loader(source, 8, seed=5, transform=transform)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    assert seen[-1] == seen[-2]
    for other, size, message in [
        (write_shards("other", [32]), 8, "other data"),
        (source, 4, "were"),
    ]:
        trainer.get_train_dataloader = functools.partial(Loader, other, size, transform=transform)
        with pytest.raises(ValueError, match=message):
            trainer.train(resume_from_checkpoint="out/checkpoint-2")
