"""The keys of a modern recipe: mixing, parameter groups, the schedule's ends and the image size."""

import math

import pytest
import timm
import torch
import transformers
from timm.optim import param_groups_layer_decay
from torch import nn

from ray_wds import ConfigError, build_model
from tests.support.processes import on_ranks
from tests.support.runs import load
from tests.support.small_runs import AfterStep
from tests.training.keys.towers import CONTRASTIVE, Towers

TINY_VIT = {"patch_size": 4, "embed_dim": 8, "depth": 3, "num_heads": 1}


def groups_of(train, **keys):
    """Return the rate and the decay that each parameter has in the first step."""
    found = {}

    def look(run):
        names = {parameter: name for name, parameter in run.model.named_parameters()}
        for group in run.optimizer.param_groups:
            for parameter in group["params"]:
                name = names.get(parameter, f"loss {parameter.ndim}")
                found[name] = pytest.approx(group["lr"]), group["weight_decay"]

    train(**{"lr": 1e-3, "weight_decay": 0.1} | keys, max_steps=1, callbacks=[AfterStep(look)])
    return found


def rates_of(train, **keys):
    rates = []
    note = AfterStep(lambda run: rates.append(run.optimizer.param_groups[0]["lr"]))
    train(**keys, callbacks=[note])
    return pytest.approx(rates)


@pytest.mark.keys("mixup", "cutmix")
@pytest.mark.parametrize("keys", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 1, "cutmix": 1}])
def test_mixing_changes_images_and_labels_alike_in_training_only(train, val_shards, keys):
    def filled(sample):
        label = int(sample["__key__"]) % 3
        return torch.full((1, 16, 16), float(label)), label

    def loss(output, target):
        targets.append(target)
        return nn.functional.cross_entropy(output, target)

    targets = []
    run = train(**keys, transform=filled, loss=loss, val_shards=val_shards, epochs=2)
    mixed = [target for target in targets if target.is_floating_point()]
    assert len(mixed) == len(run.model.trained_on) == 12
    for images, target in zip(run.model.trained_on, mixed, strict=True):
        torch.testing.assert_close(images.mean((1, 2, 3)), target @ torch.arange(3.0))
    kinds = {"cutmix" if torch.equal(x, x.round()) else "mixup" for x in run.model.trained_on}
    assert kinds == keys.keys()
    assert all(images.std((1, 2, 3)).max() == 0 for images in run.model.validated_on)


@pytest.mark.keys("no_decay")
def test_no_decay_takes_words_and_patterns(train):
    def exempt(*words, **keys):
        groups = groups_of(train, **{"model": Towers} | keys, name="+".join(words), no_decay=words)
        return {name for name, (_, decay) in groups.items() if decay == 0}

    names = dict(Towers().named_parameters())
    assert exempt("bias", "norm") == {n for n in names if "bias" in n or "norm" in n}
    assert exempt("embedding", "scale") == {"text.weight", "scale"}
    assert exempt("blocks.*.up") == {n for n in names if ".up." in n}
    assert "loss 0" in exempt("bias", **CONTRASTIVE)
    assert train(**CONTRASTIVE, name="bias", no_decay="bias", max_steps=2).metrics["step"] == 2
    with pytest.raises(ConfigError, match="'biases', which is no part of a parameter's name"):
        exempt("biases")
    with pytest.raises(ConfigError, match="takes the model and makes its own groups"):
        train(no_decay="bias", optimizer=lambda model, lr: torch.optim.SGD(model.parameters(), lr))


@pytest.mark.keys("layer_decay")
def test_layer_decay_is_timms(train, images):
    keys = images | {
        "model": "timm/vit_tiny_patch16_224",
        "model_args": TINY_VIT,
        "transform": None,
    }
    keys |= {"image_size": 8, "layer_decay": 0.5, "no_decay": "bias,norm,pos_embed,cls_token"}
    model = timm.create_model("vit_tiny_patch16_224", img_size=8, **TINY_VIT)
    names = {parameter: name for name, parameter in model.named_parameters()}
    theirs = param_groups_layer_decay(model, 0.1, model.no_weight_decay(), layer_decay=0.5)
    assert groups_of(train, **keys) == {
        names[parameter]: (0.01 * group["lr_scale"], group["weight_decay"])
        for group in theirs
        for parameter in group["params"]
    }
    assert load("storage/run")["metrics"]["lr"] == pytest.approx(0.01)


def test_layer_decay_follows_any_models_blocks(train):
    rates = {n: rate for n, (rate, _) in groups_of(train, model=Towers, layer_decay=0.1).items()}
    layers = ["stem", "blocks.0.up", "blocks.1.up", "gate"]
    assert [rates[f"{layer}.weight"] for layer in layers] == [1e-6, 1e-5, 1e-4, 1e-3]
    with pytest.raises(ConfigError, match="or one stack of layers; this has none"):
        train(name="flat", layer_decay=0.5)
    with pytest.raises(ConfigError, match=r"this has a\.blocks.* b\.blocks"):
        two = {"a": Towers(), "b": Towers()}
        train(name="two", layer_decay=0.5, model=lambda: nn.ModuleDict(two))


@pytest.mark.keys("warmup_steps", "min_lr")
def test_warm_up_in_steps_and_a_floor(train):
    cosine = [0.02 + 0.08 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    keys = {"warmup_steps": 2, "min_lr": 0.02}
    assert rates_of(train, **keys, lr_schedule="cosine") == [0.05, 0.1, *cosine]
    steps = rates_of(train, **keys, name="steps", lr_schedule="multistep")
    assert steps == [0.05, 0.1, 0.1, 0.02, 0.02, 0.02]
    short = rates_of(
        train, name="short", warmup_steps=3, global_batch_size=10, epochs=2, lr_schedule="linear"
    )
    assert short == [0.1 / 3, 0.2 / 3, 0.1, 0.1, 0.1 * 14 / 24, 0.1 * 7 / 24]
    with pytest.raises(ConfigError, match=r"min_lr is 1, which is above the lr of 0\.1"):
        train(name="high", min_lr=1)
    with pytest.raises(ConfigError, match="Give warmup_epochs or warmup_steps, not both"):
        train(warmup_steps=1, warmup_epochs=1)


@pytest.mark.keys("cooldown")
def test_wsd_holds_and_then_decays(train):
    keys = {"lr_schedule": "wsd", "max_steps": 10}
    assert rates_of(train, **keys) == [0.1] * 9 + [0.05]
    cooled = rates_of(train, **keys, name="half", cooldown=0.5, warmup_steps=2)
    assert cooled == [0.05, *[0.1] * 5, 0.08, 0.06, 0.04, 0.02]


def tiny_hub_model(folder, kind="ViTForImageClassification"):
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=4, num_labels=7)
    model = getattr(transformers, kind)(config).eval()
    model.to(torch.bfloat16).save_pretrained(folder)
    transformers.ViTImageProcessor(image_mean=[0.1] * 3, image_std=[0.2] * 3).save_pretrained(
        folder
    )
    return model.float()


@pytest.mark.parametrize("kind", ["ViTForImageClassification", "ViTModel"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_transformers_model_gets_the_classes_the_size_and_its_normalising(
    train, images, tmp_path, kind, strategy
):
    published = tiny_hub_model(tmp_path / "hub", kind).base_model
    keys = images | {"model": f"hf/{tmp_path}/hub", "pretrained": True, "image_size": 8, "lr": 0}
    keys |= {"transform": None, "strategy": strategy}
    on_ranks(2, lambda: [train(**keys, epochs=epochs).metrics for epochs in (1, 2)])
    saved = load("storage/run")
    assert saved["data"]["normalising"] == {"mean": [0.1] * 3, "std": [0.2] * 3}
    model = build_model(keys["model"], 3, image_size=8).eval()
    model.load_state_dict(saved["model"])
    pixels = torch.rand(2, 3, 8, 8)
    assert model(pixels).logits.shape == (2, 3)
    resized = published(pixels, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(model.base_model(pixels).last_hidden_state, resized)


def test_model_args_reach_the_transformers_config_or_are_refused(tmp_path):
    tiny_hub_model(tmp_path)
    name = f"hf/{tmp_path}"
    model = build_model(name, 7, True, {"hidden_dropout_prob": 0.3, "dtype": "bfloat16"})
    assert (model.config.hidden_dropout_prob, model.dtype) == (0.3, torch.bfloat16)
    assert type(build_model(name, 7, True, {"architecture": "ViTModel"})).__name__ == "ViTModel"
    with pytest.raises(ConfigError, match=r"'hidden_dropout'.*'hidden_dropout_prob'"):
        build_model(name, 7, model_args={"hidden_dropout": 0.3})
    with pytest.raises(ConfigError, match="'trust_remote_code'"):
        build_model(name, 7, model_args={"trust_remote_code": True})
    with pytest.raises(ConfigError, match="transformers has no model class pipeline"):
        build_model(name, 7, model_args={"architecture": "pipeline"})
    with pytest.raises(ConfigError, match="Cannot load the model hf/"):
        build_model(f"{name}/missing", 7)


@pytest.mark.parametrize("name", ["vit_b_32", "timm/vit_tiny_patch16_224"])
def test_image_size_reaches_a_vit(name):
    assert build_model(name, 3, image_size=64)(torch.rand(1, 3, 64, 64)).shape == (1, 3)


def test_layer_decay_finds_a_timm_backbone_under_a_head(train, images):
    def factory():
        backbone = timm.create_model("vit_tiny_patch16_224", img_size=8, num_classes=0, **TINY_VIT)
        return nn.Sequential(backbone, nn.Linear(8, 3))

    groups = groups_of(train, **images | {"model": factory, "transform": None}, layer_decay=0.5)
    rates = [groups[name][0] for name in ("0.pos_embed", "0.blocks.1.norm1.weight", "1.weight")]
    assert rates[0].expected < rates[1].expected < rates[2].expected == 0.01


def test_a_timm_model_that_takes_any_size_keeps_its_shapes():
    resized, usual = (build_model("timm/test_vit", 3, image_size=size) for size in (64, None))
    assert resized.pos_embed.shape == usual.pos_embed.shape


def test_a_backbone_with_a_mask_token_trains_under_ddp_and_decays_by_stage(train, images, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, patch_size=4)).save_pretrained(
        "dino"
    )
    keys = images | {"model": f"hf/{tmp_path}/dino", "transform": None, "image_size": 8}
    assert on_ranks(2, lambda: train(**keys).metrics["step"]) == [8, 8]

    sizes = {"embedding_size": 4, "hidden_sizes": [4, 4, 4], "depths": [2, 2, 2]}
    transformers.ResNetModel(transformers.ResNetConfig(**sizes)).save_pretrained("resnet")
    groups = groups_of(train, **keys | {"model": "hf/resnet"}, name="resnet", layer_decay=0.5)
    assert min(rate.expected for rate, _ in groups.values()) == 0.01 / 2**4
    with pytest.raises(ConfigError, match="write hf/facebook/dinov2-small"):
        train(model="facebook/dinov2-small")
