"""The keys that build the model and its optimizer, and what is kept of both."""

import functools
import os

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision import models

from ray_wds import ConfigError, TrainConfig, build_model, train_loop
from tests.support.processes import on_ranks
from tests.support.runs import checkpoints, load
from tests.training.keys.toy import EPOCH, Spy, by_hand, collated, sgd


@pytest.fixture
def on_images(images, tmp_path):
    def run(name="run", **keys):
        train_loop(images | {"storage_path": tmp_path, "name": name, "max_steps": 2} | keys)
        return load(tmp_path / name)

    return run


@pytest.mark.keys("model_args")
def test_model_args_reach_the_factory_the_checkpoint_and_the_trackers(train, on_images):
    told = []

    class Tracker:
        log_params, log_metrics = staticmethod(told.append), staticmethod(lambda *_: None)

    def factory(width, token):
        return Spy(width)

    args = {"model_args": {"token": "hush"}, "model_args.width": 7}
    run = train(model=factory, trackers=[Tracker()], **args)
    run.assert_weights_of(by_hand(model=Spy(7)))
    assert run.saved["config"]["model_args"] == told[0]["model_args"] == {"width": 7}
    saved = on_images("narrow", model="mobilenet_v2", model_args={"width_mult": 0.25})
    assert len(saved["model"]["features.0.0.weight"]) == 8


@pytest.mark.parametrize("key", ["model_args", "loss_args", "optimizer_args", "transform_args"])
def test_a_keyword_that_nothing_takes_is_refused(on_images, key):
    with pytest.raises(ConfigError, match=f"Unknown entry of {key} 'nope'"):
        on_images(**{key: {"nope": 1}})


@pytest.mark.keys("pretrained")
def test_torchvisions_weights_with_a_fresh_head(on_images, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = models.shufflenet_v2_x0_5().state_dict()
    file = (
        tmp_path / "hub/checkpoints" / models.ShuffleNet_V2_X0_5_Weights.DEFAULT.url.split("/")[-1]
    )
    file.parent.mkdir(parents=True)
    torch.save(published, file)
    keys = {"model": "shufflenet_v2_x0_5", "pretrained": True, "lr": 0}
    saved = on_ranks(2, lambda: on_images(**keys))[0]["model"]
    assert saved["conv1.0.weight"].equal(published["conv1.0.weight"])
    assert saved["fc.weight"].shape == (3, 1024)
    whole = build_model("shufflenet_v2_x0_5", 1000, pretrained=True)
    assert whole.fc.weight.equal(published["fc.weight"])
    file.write_bytes(b"damaged")
    assert on_images(**keys | {"max_steps": 3})["progress"]["step"] == 3  # which needs no weights
    with pytest.raises(ConfigError, match="pretrained needs a published model"):
        on_images("other", pretrained=True)


def test_a_timm_model(on_images):
    saved = on_images(model="timm/resnet10t", model_args={"channels": [8, 8, 8, 16]})
    assert saved["model"]["fc.weight"].shape == (3, 16)
    with pytest.raises(ConfigError, match="Did you mean 'resnet18'"):
        on_images(model="timm/resnet81")


def test_frozen_parts_stay_in_eval_mode_and_the_rest_trains(train, val_shards):
    modes = set()

    class Mixed(Spy):
        def __init__(self, num_classes):
            super().__init__(num_classes)
            self.frozen = nn.Sequential(nn.LazyBatchNorm1d(), nn.Dropout(0))
            self.frozen(torch.ones(2, 3))
            self.frozen.requires_grad_(False)
            self.dropout, self.lazy = nn.Dropout(0), nn.LazyLinear(3)
            self.eval()  # as a pretrained model arrives

        def forward(self, inputs):
            if torch.is_grad_enabled():
                modes.add((self.frozen[0].training, self.frozen[1].training, self.dropout.training))
            return self.lazy(self.frozen(super().forward(inputs)))

    train(Mixed, epochs=2, val_shards=val_shards)
    assert modes == {(False, False, True)}


def settings_of(run):
    group = run.saved["optimizer"]["param_groups"][0]
    return group["lr"], group["momentum"], group["weight_decay"]


def test_a_factorys_own_settings_outrank_our_defaults_but_not_the_users(train):
    bound = functools.partial(torch.optim.SGD, lr=0.02, weight_decay=0.05)
    assert settings_of(train(optimizer=bound)) == (0.02, 0.9, 0.05)
    given = {"lr": 0.1, "weight_decay": 0.0}  # the same as our defaults
    assert settings_of(train(optimizer=bound, name="given", **given)) == (0.1, 0.9, 0)
    assert TrainConfig(train_shards="/data", **given).to_dict() == given | {"train_shards": "/data"}

    def with_kwargs(parameters, **keywords):
        return torch.optim.SGD(parameters, **{"momentum": 0.5, "weight_decay": 0.3} | keywords)

    assert settings_of(train(optimizer=with_kwargs, name="a")) == (0.1, 0.5, 0.3)
    assert settings_of(train(optimizer=with_kwargs, name="b", momentum=0.9)) == (0.1, 0.9, 0.3)


@pytest.mark.keys("optimizer_args")
def test_optimizer_args(train, caplog):
    expected = by_hand(
        optimizer=functools.partial(torch.optim.AdamW, lr=0.1, eps=0.1, weight_decay=0)
    )
    train(optimizer="adamw", optimizer_args={"eps": "1e-1"}, momentum=0.5).assert_weights_of(
        expected
    )
    assert "The optimizer takes no momentum" in caplog.text
    with pytest.raises(ConfigError, match="not both"):
        train(lr=1, optimizer_args={"lr": 2})


@pytest.mark.parametrize(
    "factory", [lambda model, lr: sgd([model.bias], lr), lambda _, model: sgd([model.bias])]
)
def test_a_factory_that_names_the_model_is_given_it(train, factory):
    train(optimizer=factory).assert_weights_of(by_hand(optimizer=lambda p: sgd(list(p)[1:])))


@pytest.mark.keys("lr_schedule")
def test_a_linear_schedule_and_ones_own(train):
    rates = [0.1 * (1 - step / 6) for step in range(6)]
    train(lr_schedule="linear").assert_weights_of(by_hand(rates=rates))
    own = train(name="own", lr_schedule=lambda progress: 1 + progress, warmup_epochs=1 / 3)
    own.assert_weights_of(by_hand(rates=[0.05, 0.1, 0.1, 0.125, 0.15, 0.175]))
    with pytest.raises(ConfigError, match="What lr_schedule returns for 0 must be a number"):
        train(name="bad", lr_schedule=lambda progress: None)


class WithIndexes(Spy):
    def __init__(self, num_classes=3):
        super().__init__(num_classes)
        self.register_buffer("positions", torch.arange(100))
        self.register_buffer("mask", torch.tensor(-torch.inf))


@pytest.mark.keys("ema_decay")
def test_ema_is_torchs_average_and_is_validated(train, val_shards):
    average = AveragedModel(Spy(), multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for steps in range(1, 7):
        average.update_parameters(by_hand(EPOCH[:steps]))
    run = on_ranks(2, lambda: train(WithIndexes, ema_decay=0.7, val_shards=val_shards))[0]
    assert list(run.saved["ema"]) == list(run.saved["model"])
    torch.testing.assert_close(
        run.saved["ema"], WithIndexes().state_dict() | average.module.state_dict()
    )
    inputs, targets = collated(range(10))
    loss = nn.functional.cross_entropy(average(inputs), targets).item()
    assert run.metrics["val_ema_loss"] == pytest.approx(loss) != run.metrics["val_loss"]
    assert run.metrics["val_ema_acc"] == (average(inputs).argmax(1) == targets).sum().item() / 10


@pytest.mark.keys("channels_last")
def test_channels_last_is_in_force_and_checkpoints_stay_bare(on_images):
    orders = set()

    def factory(num_classes):
        def note(layer, inputs):
            orders.update(t.stride(1) for t in (inputs[0], layer.weight))

        model = nn.Sequential(nn.Conv2d(3, num_classes, 8), nn.Flatten())
        model[0].register_forward_pre_hook(note)
        return model

    saved = on_images(model=factory, channels_last=True, ema_decay=0.5)
    assert orders == {1}
    assert saved["model"]["0.weight"].is_contiguous() and saved["ema"]["0.weight"].is_contiguous()
    torch.testing.assert_close(saved["model"], on_images("plain", model=factory)["model"])


def two_layers(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 4), nn.Linear(4, num_classes))


@pytest.mark.keys("compile")
@pytest.mark.slow
def test_compile_is_in_force_and_checkpoints_stay_bare(on_images):
    def compiled():
        graphs = []
        with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(1) or graph):
            return on_images(model=two_layers, compile=True, ema_decay=0.5), len(graphs)

    if torch.__version__ < "2.10":
        with pytest.raises(ConfigError, match="would leave a plain Sequential uncompiled"):
            on_ranks(2, compiled)
        return
    saved, graphs = on_ranks(2, compiled)[0]
    assert graphs and list(saved["ema"]) == list(saved["model"])
    torch.testing.assert_close(saved["model"], on_images("eager", model=two_layers)["model"])


@pytest.mark.slow
def test_a_model_that_arrives_compiled_and_the_first_releases_checkpoints(on_images, tmp_path):
    def compiled(num_classes):
        model = two_layers(num_classes)
        model[1] = torch.compile(model[1], backend="eager")
        return torch.compile(model, backend="eager")

    class Scaled(nn.CrossEntropyLoss):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, output, target):
            return super().forward(output * self.scale, target)

    saved = on_images(model=compiled)
    assert list(saved["model"]) == list(two_layers(3).state_dict())
    prefixed = {f"_orig_mod.{name}": value for name, value in saved["model"].items()}
    saved["meter"] |= {"epoch": [1.0, 1.0, 1.0, 1.0]}
    torch.save(saved | {"format": 1, "model": prefixed}, checkpoints(tmp_path / "run")[-1])
    for name, model in {"compiled": compiled, "eager": two_layers}.items():
        keys = {"model": model, "max_steps": 3, "resume_from": tmp_path / "run"}
        later = on_images(name, loss=Scaled(), **keys)
        assert later["loss"]["scale"] != 1
        torch.testing.assert_close(later["model"], on_images(f"{name}2", **keys)["model"])
    started = on_images("started", model=compiled, init_from=os.fspath(tmp_path / "run"), lr=0)
    torch.testing.assert_close(started["model"], saved["model"])
