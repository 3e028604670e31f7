"""FSDP, recomputed activations and the meta device change what ranks hold, and no result."""

import functools
import gc

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy

from ray_wds import CheckpointError, ConfigError, predict
from tests.support.processes import on_ranks
from tests.support.runs import assert_same_weights, load
from tests.support.shards import write_shards
from tests.support.small_runs import AfterStep
from tests.training.keys.towers import CONTRASTIVE, STEPS, Block, Towers, batch_of, by_hand
from tests.training.keys.toy import numbered
from tests.training.test_hugging_face import language_model, padded, tokens

KEYS = {"model": Towers, "strategy": "fsdp", "global_batch_size": 11}
ADAMW = {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1}


def assert_close(one, other, tolerance=1e-6):
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


def sharded(module):
    return {name for name, p in module.named_parameters() if hasattr(p, "device_mesh")}


@pytest.mark.keys("strategy")
@pytest.mark.parametrize(
    ("ranks", "passes", "more"),
    [(2, 1, {}), (3, 4, {}), (2, 2, {"foreach": True}), (2, 1, {"fused": True})],
)
def test_fsdp_trains_and_scores_as_plain_pytorch(train, val_shards, tmp_path, ranks, passes, more):
    class Look:
        def after_validation(self, run):
            parameters = list(run.model.parameters())
            own = sum(p.to_local().numel() for p in parameters if p.ndim)
            run.metrics["share"] = own / sum(p.numel() for p in parameters)
            run.metrics["called"] = run.model(torch.ones(1)).sum().item()
            assert len(sharded(run.model)) == len(parameters) - 1

    keys = (
        KEYS | ADAMW | {"grad_accum_steps": passes, "clip_grad": 0.2, "ema_decay": 0.5, "epochs": 2}
    )
    f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    keys |= {"val_shards": val_shards, "metrics": {"f1": f1}, "callbacks": [Look()]}
    metrics, *_ = on_ranks(ranks, lambda: train(**keys, optimizer_args=more).metrics)

    adamw = functools.partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    model, _, (average, *history) = by_hand(STEPS * 2, optimizer=adamw, clip=0.2)
    for weights in history:
        average = {name: (value + weights[name]) / 2 for name, value in average.items()}
    saved = load(tmp_path / "storage/run")
    assert_close(saved["model"], model.state_dict())
    assert_close(dict(saved["ema"]), average)
    assert saved["model"]["head.weight"].data_ptr() == saved["model"]["text.weight"].data_ptr()
    assert metrics["share"] < 1.3 / ranks
    assert metrics["called"] == pytest.approx(model(torch.ones(1)).sum().item(), abs=1e-5)
    numbers, labels = batch_of(range(10))
    assert metrics["val_f1"] == pytest.approx(f1(model(numbers), labels).item())
    assert metrics["val_loss"] == pytest.approx(cross_entropy(model(numbers), labels).item())
    model.load_state_dict(average)
    assert metrics["val_ema_loss"] == pytest.approx(cross_entropy(model(numbers), labels).item())


def test_each_strategy_and_world_size_resumes_any_other(train, tmp_path):
    keys = KEYS | CONTRASTIVE | ADAMW | {"ema_decay": 0.5, "optimizer_args": {"eps": 0.01}}
    unbroken = train(**keys, name="unbroken", max_steps=9).saved
    stages = [(2, "fsdp", 2), (3, "ddp", 4), (3, "fsdp", 5), (2, "fsdp", 7), (1, "fsdp", 9)]
    for ranks, strategy, steps in stages:
        stage = keys | {"strategy": strategy, "max_steps": steps}
        on_ranks(ranks, lambda stage=stage: train(**stage).metrics)
    saved = load(tmp_path / "storage/run")
    for part in ("model", "ema", "loss"):
        assert_close(saved[part], unbroken[part], 2e-6)
    assert_close(saved["optimizer"]["state"], unbroken["optimizer"]["state"])


def test_no_rank_but_the_first_holds_a_whole_state(train):
    def wide():
        return nn.Sequential(
            nn.Unflatten(0, (-1, 1)), nn.Linear(1, 301), *(nn.Linear(301, 301) for _ in range(4))
        )

    def whole_tensors():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return sum(t.shape == (301, 301) and t.untyped_storage().nbytes() > 0 for t in tensors)

    def run():
        counts, broadcast = [], dist.broadcast
        keys = KEYS | ADAMW | {"model": wide, "ema_decay": 0.5}
        train(**keys, max_steps=1)

        def counting(tensor, *arguments):
            if tensor.shape == (301, 301):
                counts.append(whole_tensors())
            return broadcast(tensor, *arguments)

        dist.broadcast = counting
        train(**keys, max_steps=2)
        return max(counts[4:]), whole_tensors()  # The first four are of building the model.

    (on_first, _), (on_second, afterwards) = on_ranks(2, run)
    assert on_first >= 16  # weights, two moments and the average, of four layers
    assert (on_second, afterwards) == (1, 0)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_amp_is_as_under_ddp(train, tmp_path, amp):
    class Overflow:
        """Makes the gradient infinite in one row, which only one rank holds."""

        def __call__(self, model, batch):
            loss = cross_entropy(model(batch[0]), batch[1])
            has_overflow = amp == "fp16" and 12 in batch[0]
            return loss + (model.stem.weight[-1, 0] * 1e38 * 0.0001 if has_overflow else 0)

    keys = KEYS | {"amp": amp, "compute_loss": Overflow(), "clip_grad": 1, "epochs": 2}
    on_ranks(
        2, lambda: [train(**keys | {"strategy": s, "name": s}).metrics for s in ("ddp", "fsdp")]
    )
    ddp, fsdp = (load(tmp_path / "storage" / name) for name in ("ddp", "fsdp"))
    assert_close(fsdp["model"], ddp["model"], 1e-5)
    assert fsdp["scaler"] == ddp["scaler"]
    assert amp == "bf16" or fsdp["scaler"]["scale"] < 2**16


def test_ranks_without_targets_or_validation_samples_keep_step(train, tmp_path):
    def loss(model, batch):
        counts = batch[0] > 4  # The first rank has none in the first step, so its mean is NaN.
        losses = cross_entropy(model(batch[0]), batch[1], reduction="none")
        return {"loss": (losses * counts).sum() / counts.sum(), "count": counts.sum()}

    keys = KEYS | {"compute_loss": loss, "val_shards": write_shards(tmp_path / "two", [2])}
    metrics, *_ = on_ranks(3, lambda: train(**keys).metrics)
    model, *_ = by_hand([[number for number in step if number > 4] for step in STEPS])
    assert_close(load(tmp_path / "storage/run")["model"], model.state_dict())
    assert metrics["val_samples"] == 2


def test_a_convolutional_model_with_batch_norm_is_as_under_ddp(images, train, tmp_path):
    keys = images | {"model": "small_cnn", "transform": None, "channels_last": True}
    on_ranks(2, lambda: [train(**keys, strategy=s, name=s).metrics for s in ("ddp", "fsdp")])
    assert_same_weights(tmp_path / "storage/ddp", tmp_path / "storage/fsdp", 1e-5)


def test_a_layers_output_may_be_changed_in_place(train, tmp_path):
    def layers():
        torch.manual_seed(0)
        first = nn.Unflatten(0, (-1, 1, 1)), nn.Linear(1, 4), nn.ReLU(inplace=True)
        return nn.Sequential(
            *first, nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 3), nn.Flatten()
        )

    on_ranks(2, lambda: train(**KEYS | {"model": layers}, lr=0.001).metrics)
    sgd = functools.partial(torch.optim.SGD, lr=0.001, momentum=0.9)
    model, *_ = by_hand(STEPS, optimizer=sgd, model=layers())
    assert_close(load(tmp_path / "storage/run")["model"], model.state_dict())


@pytest.mark.keys("activation_checkpointing")
@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "fsdp")])
def test_recomputing_runs_each_block_again_and_changes_nothing(train, tmp_path, ranks, strategy):
    def run(recompute):
        calls = []

        def factory():
            model = Towers(dropout=0.5)
            for block in model.blocks:
                block.norm = nn.BatchNorm1d(5)
                block.up.register_forward_hook(lambda *_: calls.append(None))
            return model

        keys = KEYS | {"model": factory, "strategy": strategy, "name": str(recompute)}
        train(**keys, activation_checkpointing=recompute)
        return len(calls)

    (plain, recomputed), *_ = on_ranks(ranks, lambda: (run(False), run(True)))
    assert recomputed == 2 * plain
    assert_same_weights(tmp_path / "storage/False", tmp_path / "storage/True")


@pytest.mark.keys("shard_modules")
def test_blocks_are_those_named_or_declared_or_repeated(train):
    class Declaring(Towers):
        _no_split_modules = ("LayerNorm",)

    def units(name, **keys):
        found = []

        class Look:
            def after_step(self, run):
                found[:] = [
                    n for n, module in run.model.named_modules() if hasattr(module, "unshard")
                ]

        train(**KEYS | keys, name=name, callbacks=[Look()], max_steps=1)
        return found

    def run():
        return (
            units("a"),
            units("b", model=Declaring),
            units("c", shard_modules="Embedding, Linear"),
        )

    (repeated, declared, named), _ = on_ranks(2, run)
    assert repeated == ["blocks.0", "blocks.1"]
    assert declared == ["blocks.0.norm", "blocks.1.norm"]
    assert named == [
        "stem",
        *(f"blocks.{i}.{n}" for i in "01" for n in ("up", "down")),
        "gate",
    ]  # untied
    with pytest.raises(ConfigError, match=r"'Blok'.*'Block'"):
        train(**KEYS, shard_modules=["Blok"])
    with pytest.raises(ConfigError, match="finds no blocks"):
        train(activation_checkpointing=True)
    with pytest.raises(ConfigError, match="cannot have find_unused_parameters"):
        train(**KEYS, find_unused_parameters=True)


def on_meta():
    with torch.device("meta"):
        return Towers()


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "ddp"), (3, "fsdp")])
def test_a_model_may_be_built_on_the_meta_device(train, val_shards, tmp_path, ranks, strategy):
    keys = KEYS | {"model": on_meta, "strategy": strategy, "val_shards": val_shards}
    results = on_ranks(ranks, lambda: [train(**keys, epochs=epochs).metrics for epochs in (1, 2)])
    assert_close(load(tmp_path / "storage/run")["model"], by_hand(STEPS * 2)[0].state_dict())
    scores = predict(tmp_path / "storage/run", val_shards, None)
    assert scores["val_loss"] == pytest.approx(results[0][1]["val_loss"])


def test_a_meta_tensor_that_nothing_initialises_is_named(train):
    def factory():
        with torch.device("meta"):
            model = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 5), Block(0))
            model[2].register_buffer("positions", torch.arange(3), persistent=False)
        return model

    with pytest.raises(ConfigError, match=r"nothing gives 2\.positions a value"):
        train(model=factory)


def test_a_language_model_with_lora_and_recomputing(train, tmp_path):
    def factory():
        import peft

        options = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(language_model("causal"), options)

    keys = KEYS | {"model": factory, "transform": tokens, "collate_fn": padded, "lr": 1}
    keys |= {"compute_loss": lambda model, batch: model(**batch), "grad_accum_steps": 2}
    plain = train(**keys, name="plain", epochs=2).saved["model"]
    keys |= {"activation_checkpointing": True, "save_frozen": False}
    for ranks, epochs in ((2, 1), (3, 2)):
        on_ranks(ranks, lambda epochs=epochs: train(**keys, epochs=epochs).metrics)
    adapter = {name: value for name, value in plain.items() if "lora" in name}
    assert_close(dict(load(tmp_path / "storage/run")["model"]), adapter)


def test_layer_drop_is_refused(train):
    def factory():
        model = language_model("causal")
        model.config.layerdrop = 0.1
        return model

    with pytest.raises(ConfigError, match=r"With layerdrop=0\.1, each rank would skip other"):
        on_ranks(2, lambda: train(**KEYS | {"model": factory}))


def lars(parameters, lr):
    from timm.optim import Lars

    return Lars(parameters, lr=lr * 1000, momentum=0.9, weight_decay=0.1)


@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, lars])
def test_other_optimizers_also_one_that_takes_norms(train, tmp_path, optimizer):
    if optimizer is lars and torch.__version__ < "2.10":
        pytest.skip("its norms of sharded tensors are not exact in this torch")
    keys = KEYS | {"optimizer": optimizer, "lr": 0.001}
    train(**keys, name="plain", epochs=2)
    for ranks, epochs in ((2, 1), (3, 2)):
        on_ranks(ranks, lambda epochs=epochs: train(**keys, epochs=epochs).metrics)
    assert_same_weights(tmp_path / "storage/run", tmp_path / "storage/plain", 1e-5)


@pytest.mark.slow
def test_a_compiled_model(train, val_shards, tmp_path):
    keys = KEYS | {"compile": True, "activation_checkpointing": True, "val_shards": val_shards}
    keys |= {
        "global_batch_size": 12,
        "callbacks": [AfterStep(lambda run: run.model(torch.ones(1)))],
    }
    on_ranks(2, lambda: train(**keys).metrics)
    model, *_ = by_hand([range(12), range(12, 24)])
    assert_close(load(tmp_path / "storage/run")["model"], model.state_dict(), 1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_only_rank_0_needs_to_have_the_weights(train, val_shards, tmp_path, strategy):
    def factory():
        with torch.device("meta" if dist.get_rank() else "cpu"):
            model = Towers()
            model.register_buffer("shift", torch.ones(3), persistent=False)
        model.stem.bias.data.fill_(2)
        model.register_forward_hook(lambda model, _, output: output + model.shift.cumsum(0))
        return model

    def run():
        keys = {"model": factory, "transform": numbered, "num_classes": 3}
        metrics = train(**KEYS | keys | {"strategy": strategy}, val_shards=val_shards, lr=0).metrics
        return metrics["val_loss"], predict(None, val_shards, None, **keys)["val_loss"]

    model, (numbers, labels) = Towers(), batch_of(range(10))
    model.stem.bias.data.fill_(2)
    expected = pytest.approx(cross_entropy(model(numbers) + torch.arange(3), labels).item())
    assert on_ranks(2, run) == [(expected, expected)] * 2


def test_an_adapter_on_the_meta_device_is_refused_on_every_rank(train):
    def factory():
        import peft

        options = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(language_model("causal"), options, low_cpu_mem_usage=True)

    def run():
        with pytest.raises(ConfigError, match="The adapter is on the meta device"):
            train(**KEYS | {"model": factory})

    on_ranks(2, run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_tied_weights_may_come_under_one_name_but_not_apart(train, tmp_path, ranks):
    weights = {name: value + 1 for name, value in Towers().state_dict().items()}
    save_file(weights | {"head.weight": weights["head.weight"] * 2}, tmp_path / "apart.safetensors")
    (tmp_path / "folder").mkdir()
    once = {name: value for name, value in weights.items() if name != "head.weight"}
    save_file(once, tmp_path / "folder/model.safetensors")

    def run():
        with pytest.raises(CheckpointError, match=r"text\.weight and head\.weight apart"):
            train(**KEYS, init_from=tmp_path / "apart.safetensors")
        train(**KEYS, init_from=tmp_path / "folder", lr=0)

    on_ranks(ranks, run)
    assert_close(dict(load(tmp_path / "storage/run")["model"]), weights, 0)
