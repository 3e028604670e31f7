"""Runs every example on small data."""

import os
import site
import subprocess
import venv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from ray_wds import DataSource, Loader, decode, pack
from ray_wds.vision import ImageClassification
from tests.support.hub import use_downloaded
from tests.support.isolation import ROOT
from tests.support.nodes import started_nodes, write_ray_command
from tests.support.processes import flags, free_port, on_ranks, python
from tests.support.runs import load
from tests.support.shard_cases import encode
from tests.support.shards import flat, write_images, write_shards
from tests.support.views import names

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # It is slow to start.


def test_pbt(cluster, images):
    from examples import tune_pbt

    best = tune_pbt.main(images["train_shards"], images["val_shards"], trials=1, epochs=2)
    assert load(best.checkpoint)["metrics"]["epoch"] == 2


def test_the_old_style_function(cluster):
    from examples import tune_old_style

    analysis = tune_old_style.main()
    assert analysis.best_config == {"lr": 0.3}
    assert os.listdir(analysis.best_checkpoint.path) == ["checkpoint"]


def test_imagenet_over_http(cluster, http, tmp_path):
    from ray.train import ScalingConfig

    from examples import imagenet_over_http

    train, val = (http.remote(write_images(http.root / part, [3, 2])) for part in ("train", "val"))
    http.faults = ["cut", 503]
    small = {"max_steps": 1, "global_batch_size": 4, "image_size": 32, "loader_workers": 1}
    small["model"] = "small_cnn"
    result = imagenet_over_http.main(train, val, str(tmp_path), ScalingConfig(), **small)
    assert result.metrics["val_samples"] == 5
    assert len(http.fetched()) == 4 + 2


def test_cifar10_under_torchrun(images):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [ROOT / "examples/cifar10_torchrun.py", images["val_shards"], images["val_shards"], 1]
    done = python(*launch, f"--master-port={free_port()}", *script)
    assert done.stdout.count("best val_acc so far") == done.stderr.count("sync_bn is skipped") == 1
    assert load("runs/cifar10")["metrics"]["samples_seen"] == 23


def test_image_and_text():
    from examples import image_text

    for folder, count in (("web", 80), ("curated", 16)):
        colours = ["red", "green", "blue", "yellow"] * (count // 4)
        walls = ({"jpg": Image.new("RGB", (40, 40), c), "txt": f"a {c} wall"} for c in colours)
        pack(walls, folder)
    scores = {sample["__key__"]: 0.2 + n % 3 / 10 for n, sample in enumerate(DataSource("web"))}
    table = pa.table({"key": list(scores), "similarity": list(scores.values())})
    pq.write_table(table, next(Path("web").glob("*.tar")).with_suffix(".parquet"))

    train, held_out = (set(names(source)) for source in image_text.sources("web", "curated"))
    good = {f"web{key}" for key, score in scores.items() if score > 0.28}
    assert held_out
    assert not train & held_out
    assert train | held_out == good | {f"curated{key}" for key in names(DataSource("curated"))}
    classes = ["red", "green", "blue", "yellow"]
    pack(({"jpg": Image.new("RGB", (40, 40), c), "cls": n} for n, c in enumerate(classes)), "named")

    def run():
        small = {"epochs": 12, "loader_workers": 0, "trackers": []}
        return image_text.main(*map(str, folders), classes, **small, storage_path=runs)

    *folders, runs = (Path(name).absolute() for name in ("web", "curated", "named", "runs"))
    metrics, _ = on_ranks(2, run)
    assert (metrics["val_zero_shot_acc"], metrics["val_zero_shot_samples"]) == (1, 4)
    assert metrics["val_pairs_samples"] == len(held_out)
    drawn = metrics["mix_samples_web"], metrics["mix_samples_curated"]
    assert drawn[0] / sum(drawn) == pytest.approx(0.7, abs=0.01)


def test_fine_tuning_a_timm_model(images, monkeypatch):
    from safetensors.torch import load_file

    from examples import finetune_timm

    published = load_file(use_downloaded("timm/resnet18.a1_in1k", "model.safetensors", monkeypatch))
    small = {"image_size": 32, "loader_workers": 0, "batch_size": 12, "trackers": []}
    small |= {"ema_decay": 0.5, "patience": 1}
    metrics = finetune_timm.main(images["val_shards"], images["val_shards"], 3, **small)
    best, last = load("runs/finetune/best"), load("runs/finetune")
    assert last["metrics"]["epoch"] == best["metrics"]["epoch"] + 1
    assert "train_acc" not in last["metrics"]  # since MixUp leaves no class numbers
    assert metrics["val_loss"] == pytest.approx(best["metrics"]["val_ema_loss"], rel=1e-4)
    assert pq.read_table("predictions.parquet").num_rows == 23
    first_layers = best["model"]["conv1.weight"], published["conv1.weight"]
    torch.testing.assert_close(*first_layers, rtol=0, atol=0.05)


def test_the_language_model(tmp_path):
    from peft import AutoPeftModelForCausalLM
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    from examples import language_model

    tokenizer = ByT5Tokenizer()  # one token per byte, which needs no download
    sizes = {"vocab_size": len(tokenizer), "n_embd": 16, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1))
    for part in (tokenizer, model):
        part.save_pretrained("tiny")
    texts = ["la " * (1 + number % 9) for number in range(40)] + ["a long one " * 70]
    pack(({"txt": text} for text in texts), "data")

    def run():
        os.chdir(tmp_path)
        os.environ["RANK"] = str(torch.distributed.get_rank())
        return language_model.main("data", "data", "tiny", lr=0.03, loader_workers=0, trackers=[])

    metrics, _ = on_ranks(2, run)
    assert all("lora" in name for name in load("runs/language-model")["model"])
    model = AutoPeftModelForCausalLM.from_pretrained(f"adapter-{metrics['step']}")
    pieces = flat(language_model.packed("data", "tiny"))
    rows = [language_model.tokens_in_row(sample, "tiny")[None] for sample in pieces]
    inputs = tokenizer.decode(torch.cat([row[0, :-1] for row in rows]))
    assert inputs == "".join(sample["txt"].decode() for sample in DataSource("data"))
    logits = torch.cat([model.eval()(row[:, :-1]).logits[0] for row in rows])
    loss = torch.nn.functional.cross_entropy(logits, torch.cat([row[0, 1:] for row in rows]))
    assert metrics["val_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["val_loss"] < 5.85  # It begins at 5.95, and the head is frozen.


def test_latent_diffusion():
    from examples import latent_diffusion

    sizes, colours = [(70, 70), (100, 60), (50, 90)], ["red", "green", "blue", "yellow"]
    walls = (
        {"jpg": Image.new("RGB", sizes[n % 3], colours[n % 4]), "txt": "old"} for n in range(60)
    )
    pack(walls, "images")
    rows = [
        f"{s['__key__']},{decode(s)['jpg'].getpixel((0, 0))[0]} red" for s in DataSource("images")
    ]
    Path("captions.csv").write_text("\n".join(["key,caption", *rows]))
    latent_diffusion.encode("images", "latents")

    data = latent_diffusion.training_data("images", "latents", "captions.csv")
    assert [f"{sample['__key__']},{sample['txt']}" for sample in data] == rows
    for sample in map(decode, data):
        assert "jpg" not in sample
        assert sample["latent.npy"].shape == (12, *(side // 8 for side in sample["__bucket__"]))
    small = {"loader_workers": 0, "trackers": []}
    first, last = (
        latent_diffusion.train("images", "latents", "captions.csv", epochs=epochs, **small)
        for epochs in (1, 10)
    )
    assert last["val_loss"] < 0.7 * first["val_loss"]
    assert last["samples_seen"] / 10 + last["val_samples"] == 60


@pytest.mark.ray
def test_a_job_brings_the_package_to_a_head_and_a_worker(images, tmp_path):
    # An environment with the project's dependencies, but without the project.
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "ray_wds" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    ray = write_ray_command(tmp_path / "env/bin")
    others = [path for path in os.environ["PYTHONPATH"].split(os.pathsep) if path != str(ROOT)]
    env = os.environ | {
        "PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(others),
    }
    assert subprocess.run(
        ["python", "-c", "import ray_wds"], env=env, capture_output=True
    ).returncode

    with started_nodes(ray, env) as dashboard:
        config = images | {"num_workers": 2, "storage_path": tmp_path, "name": "job"}
        command = [ROOT / "examples/cluster_job.sh", dashboard, "--no-use-gpu", *flags(config)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "Finished at epoch 1, step 8" in done.stdout, done.stdout + done.stderr
    assert load(tmp_path / "job")["metrics"]["val_samples"] == 23


def test_fsdp_with_tensor_parallelism_learns_as_one_process_does():
    from examples.fsdp_tensor_parallel import new_model

    shards = write_images("data", [31, 2, 44], side=32)

    def train():
        from examples.fsdp_tensor_parallel import main

        return [each.full_tensor().detach() for each in main(shards).parameters()]

    model, preset = new_model(), ImageClassification("cifar", train=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs, labels in Loader(shards, 32, shuffle=True, transform=preset):
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    shards = os.path.abspath(shards)
    torch.testing.assert_close(on_ranks(4, train)[3], list(model.parameters()))


def test_lightning_on_ray_goes_on_in_mid_epoch_after_a_failure(cluster, tmp_path):
    import lightning

    from examples import lightning_on_ray

    def make(number):  # its one grey level names it
        return {"png": encode(Image.new("L", (32, 32), 100 + number), "PNG"), "cls": b"0"}

    class FailOnce(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, *_):
            if (
                trainer.global_step == 6
                and not (tmp_path / f"failed-{module.global_rank}").exists()
            ):
                (tmp_path / f"failed-{module.global_rank}").touch()
                trainer.strategy.barrier()
                raise OSError("the machine was taken away")
            self.note(f"train-{trainer.current_epoch}", batch)

        def on_validation_batch_start(self, trainer, module, batch, *_):
            if not trainer.sanity_checking:
                self.note(f"val-{trainer.current_epoch}", batch)

        def note(self, name, batch):
            with open(tmp_path / name, "ab") as file:
                file.write(bytes(((batch[0].amax((1, 2, 3)) + 1) * 127.5).round().int().tolist()))

    shards = write_shards(tmp_path / "data", [17, 2, 12], make)
    small = {"global_batch_size": 8, "every_steps": 2, "callbacks": [FailOnce()]}
    assert lightning_on_ray.main(shards, shards, str(tmp_path), **small).metrics["step"] == 8
    assert (tmp_path / "failed-1").exists()
    for name in ("train-0", "train-1", "val-0", "val-1"):
        assert sorted((tmp_path / name).read_bytes()) == list(range(100, 131)), name


def test_speech_recognition():
    from torchmetrics.functional.text import word_error_rate

    from examples import speech_recognition as example

    example.make_data("tones")
    metrics = example.main("tones", loader_workers=0, trackers=[])
    assert metrics["val_wer"] < 0.1 and metrics["val_samples"] == 40
    assert metrics["samples_seen"] == 8 * 400
    pack(
        ({"flac": example.spoken(number)["flac"]} for number in range(6)), "unknown", shuffle=False
    )
    example.transcribe("unknown", "heard.parquet")
    heard = pq.read_table("heard.parquet").sort_by("key")["output"].to_pylist()
    assert word_error_rate(heard, [example.spoken(number)["txt"] for number in range(6)]) < 0.1

    early = example.main(
        "tones", loader_workers=0, trackers=[], name="early", epochs=None, max_steps=14
    )
    model = example.Recogniser().eval()
    model.load_state_dict(load("runs/early")["model"])
    singly = Loader("tones/val", 1, transform=example.Audio(fields=["txt"]))
    results = [example.compute_loss(model, batch) for batch in singly]
    heard, said = ([result[name][0] for result in results] for name in ("output", "target"))
    assert 0 < early["val_wer"] == pytest.approx(word_error_rate(heard, said).item(), abs=0.02)


def test_video_classification():
    from examples import video_classification as example

    example.make_data("drifts")
    metrics = example.main("drifts", loader_workers=0, trackers=[])
    assert metrics["val_acc"] >= 0.9 and metrics["val_samples"] == 20
    assert metrics["val_loss"] == pytest.approx(load("runs/video")["metrics"]["val_loss"], rel=1e-4)
    assert pq.read_table("predictions.parquet").num_rows == 20
