"""An exported folder gives the run's outputs in its own library; `predict` needs no checkpoint."""

import json
from pathlib import Path

import numpy as np
import peft
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from ray_wds import ConfigError, DataSource, build_model, decode, export, pack, predict, train_loop
from ray_wds.vision import ImageClassification
from tests.support.runs import load
from tests.support.shards import write_shards
from tests.training.keys.test_recipe import TINY_VIT, tiny_hub_model
from tests.training.test_hugging_face import language_model, padded, tokens

CLASSES = ["ant", "bee", "café"]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Return the config of a run on smooth pictures that are not square."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    pictures = (Image.fromarray(rng.integers(0, 255, (3, 4, 3), np.uint8)) for _ in range(12))
    samples = [{"png": each.resize((64, 48), 3), "cls": n % 3} for n, each in enumerate(pictures)]
    pack(samples, "data", classes=CLASSES)
    small = {"num_classes": 3, "batch_size": 4, "loader_workers": 0, "trackers": [], "lr": 0.01}
    return small | {"train_shards": "data", "val_shards": "data", "name": "run"}


def assert_predicts_alike(model, preprocess, **options):
    predict("runs/run", "data", "rows.parquet", **options)
    images = [decode(sample)["png"] for sample in DataSource("data")]
    output = model.eval()(torch.stack(list(map(preprocess, images))))
    probabilities = getattr(output, "logits", output).softmax(1).amax(1)
    expected = pq.read_table("rows.parquet")["probability"].to_pylist()
    assert probabilities.tolist() == pytest.approx(expected, abs=np.ptp(expected) / 30)


@pytest.mark.parametrize("preset", ["imagenet", "plain"])
def test_timm_loads_it_with_labels_and_preprocessing(photos, preset):
    photos |= {"model": "timm/vit_tiny_patch16_224", "model_args": TINY_VIT, "preset": preset}
    photos |= {"transform_args": {"mean": 0.3, "std": 0.1}, "image_size": 16, "ema_decay": 0.8}
    train_loop(photos | {"best_metric": "val_ema_loss", "lr": 0.1})
    assert export("runs/run", "out") == "timm"
    model = timm.create_model("local-dir:out", pretrained=True)
    assert model.pretrained_cfg["label_names"] == CLASSES
    torch.testing.assert_close(model.state_dict(), load("runs/run/best")["ema"], rtol=0, atol=0)
    settings = timm.data.resolve_model_data_config(model)
    assert_predicts_alike(model, timm.data.create_transform(**settings))
    named = {"model": "timm/local-dir:out", "pretrained": True, "image_size": 16, "preset": preset}
    assert predict(None, "data", None, **named) == pytest.approx(predict("runs/run", "data", None))
    metrics = train_loop(photos | named | {"name": "next"})
    with pytest.raises(ConfigError, match="Pass model= yourself"):
        predict("runs/next", "data", None)
    assert predict("runs/next", "data", None, trust=True)["val_loss"] == metrics["val_loss"]


@pytest.mark.parametrize("preset", ["imagenet", "plain"])
def test_transformers_loads_it_with_labels_and_preprocessing(photos, tmp_path, run, preset):
    tiny_hub_model("hub")
    photos |= {"model": f"hf/{tmp_path}/hub", "pretrained": True, "preset": preset}
    train_loop(photos | {"image_size": 16, "lr": 0.1, "epochs": 2})
    assert "Load it with from_pretrained('out')" in run("export", "runs/run", "out")
    model = transformers.AutoModelForImageClassification.from_pretrained("out")
    assert list(model.config.id2label.values()) == CLASSES
    processor = transformers.AutoImageProcessor.from_pretrained("out")
    assert_predicts_alike(
        model, lambda image: processor(image, return_tensors="pt").pixel_values[0]
    )


def with_another_head(num_classes):
    model = timm.create_model("test_resnet")
    model.fc = nn.Sequential(nn.Linear(model.fc.in_features, num_classes))
    return model


@pytest.mark.parametrize("model", ["trivial", "small_cnn", with_another_head])
def test_any_other_model_is_plain_safetensors(photos, model):
    train_loop(photos | {"model": model, "image_size": 28})
    assert export("runs/run", "a/b") == "safetensors"
    assert sorted(path.name for path in Path("a").rglob("*")) == [
        "b",
        "model.safetensors",
        "ray_wds.json",
    ]
    weights = safetensors.torch.load_file("a/b/model.safetensors")
    torch.testing.assert_close(weights, dict(load("runs/run")["model"]), rtol=0, atol=0)
    about = json.loads(Path("a/b/ray_wds.json").read_text())
    assert (about["labels"], about["step"]) == (CLASSES, 3)
    assert about["preprocessing"] == {
        "resize": 32,
        "interpolation": "bilinear",
        "crop": [28, 28],
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    }


def test_a_folder_in_a_bucket_and_what_is_refused(photos, s3):
    train_loop(photos | {"model": lambda num_classes: build_model("small_cnn", num_classes)})
    with pytest.raises(ConfigError, match="Pass model="):
        export("runs/run", "out")
    export("runs/run", f"{s3.bucket}/out", model="small_cnn")
    assert s3.objects().keys() == {"out/model.safetensors", "out/ray_wds.json"}
    for folder in (f"{s3.bucket}/out", "data"):
        with pytest.raises(ConfigError, match="is not empty"):
            export("runs/run", folder, model="small_cnn")
    with pytest.raises(ConfigError, match="key of export 'lr'"):
        export("runs/run", "out", lr=1)
    with pytest.raises(ConfigError, match="no averaged weights"):
        export("runs/run", "out", model="small_cnn", ema=True)
    assert not Path("out").exists()


def with_lora(trains_norms=False):
    options = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), options)
    model.transformer.ln_f.requires_grad_(trains_norms)
    return model


@pytest.mark.parametrize("trains_norms", [False, True])
def test_an_adapter_is_exported_alone_unless_more_was_trained(photos, tmp_path, trains_norms):
    language_model("causal").save_pretrained("base")
    transformers.ByT5Tokenizer().save_pretrained("base")
    keys = {"model": with_lora, "model_args": {"trains_norms": trains_norms}, "save_frozen": False}
    keys |= {"train_shards": write_shards(tmp_path / "texts", [12]), "val_shards": None, "lr": 1}
    keys |= {"transform": tokens, "collate_fn": padded, "compute_loss": lambda m, b: m(**b)}
    train_loop(photos | keys)
    library = export("runs/run", "out")
    assert library == ("transformers" if trains_norms else "peft")
    assert Path("out/adapter_model.safetensors").exists() != trains_norms
    trained, rows = with_lora().eval(), torch.arange(5)[None]
    untrained = trained(rows).logits
    trained.load_state_dict(load("runs/run")["model"], strict=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        "base" if library == "peft" else "out"
    )
    loaded = peft.PeftModel.from_pretrained(loaded, "out") if library == "peft" else loaded
    torch.testing.assert_close(loaded(rows).logits, trained(rows).logits)
    assert not torch.allclose(untrained, trained(rows).logits)
    assert transformers.AutoTokenizer.from_pretrained("out").encode("a") == [100, 1]


def test_predict_runs_published_weights_or_a_file_without_a_checkpoint(photos, tmp_path, run):
    tiny_hub_model("hub")
    train_loop(photos | {"model": f"hf/{tmp_path}/hub", "pretrained": True, "image_size": 16})
    scores = predict("runs/run", "data", "expected.parquet")
    export("runs/run", "out")
    run("predict", "None", "data", "--model", "hf/out", "--pretrained", "--image-size", "16")
    assert pq.read_table("predictions.parquet") == pq.read_table("expected.parquet")

    keys = {"model": f"hf/{tmp_path}/hub", "image_size": 16, "loader_workers": 0}
    assert predict(
        None, "data", None, **keys, init_from="runs/run", num_classes=3
    ) == pytest.approx(scores)
    with pytest.raises(ConfigError, match="would be untrained"):
        predict(None, "data", None, **keys)
    with pytest.raises(ConfigError, match="an untrained last layer"):
        predict(None, "data", None, **keys, pretrained=True, num_classes=3)
    with pytest.raises(ConfigError, match="Without a checkpoint, predict needs model"):
        predict(None, "data")


class Speller(nn.Module):
    def forward(self, numbers):
        return [f"sample {number - number % 2}" for number in numbers.tolist()]


@pytest.mark.parametrize("keys", [{}, {"compute_loss": lambda m, batch: {"output": m(batch[0])}}])
def test_predict_may_return_text_and_score_it(tmp_path, keys):
    def exact(texts, targets):
        return np.mean([text == target for text, target in zip(texts, targets, strict=True)])

    shards, out = write_shards(tmp_path, [3, 2]), tmp_path / "rows.parquet"
    keys = keys | {"model": lambda: Speller(), "metrics": {"exact": exact}, "batch_size": 2}
    scores = predict(
        None, shards, out, **keys, transform=lambda s: (int(s["__key__"]), s["txt"].decode())
    )
    assert scores == {"val_exact": pytest.approx(0.6), "val_samples": 5}
    rows = pq.read_table(out).to_pydict()
    assert rows["output"] == [f"sample {number}" for number in (0, 0, 2, 2, 4)]
    assert rows["label"] == [f"sample {number}" for number in range(5)]


def test_the_crop_settings_are_exported_and_a_second_size_is_refused(photos):
    train_loop(photos | {"preset": "clip", "transform_args": {"size": 18, "crop_share": 0.9}})
    export("runs/run", "out")
    steps = json.loads(Path("out/ray_wds.json").read_text())["preprocessing"]
    assert (steps["resize"], steps["crop"], steps["interpolation"]) == (20, [18, 18], "bicubic")
    with pytest.raises(ConfigError, match="image_size is 48, but the transform's is 18"):
        predict("runs/run", photos["train_shards"], None, image_size=48)


class FirstView(nn.Linear):
    def __init__(self, num_classes):
        super().__init__(3, num_classes)

    def forward(self, views):
        return super().forward(views[0].mean((2, 3)))


def test_a_run_on_views_predicts_without_their_augments_and_exports_no_preprocessing(photos):
    views = [{"size": 8, "augment": lambda image: 255 - image}, {"size": 4}]
    keys = {"transform": ImageClassification(train=True, views=views), "model": FirstView}
    metrics = train_loop(photos | keys | {"val_shards": photos["train_shards"]})
    predicted = predict("runs/run", photos["train_shards"], None)
    assert predicted["val_loss"] == pytest.approx(metrics["val_loss"])
    export("runs/run", "out")
    assert json.loads(Path("out/ray_wds.json").read_text())["preprocessing"] is None
