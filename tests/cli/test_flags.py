"""The command line: its help, and what bad input gets before anything starts."""

import re

import pytest

from ray_wds import ConfigError, TrainConfig
from ray_wds.cli.main import COMMANDS, main
from ray_wds.launch.sweep import _population, default_metric, ranking_mode
from ray_wds.launch.sweep_space import Dimension, check_space, first_trial, parse_space
from ray_wds.training.config_keys import TOPICS
from tests.support.processes import flags, python
from tests.support.recipe import HERE

PBT = {"scheduler": "pbt", "model": f"{HERE}:network"}


def test_help_loads_neither_torch_nor_ray():
    python(
        "-c",
        "import contextlib, sys\n"
        "from ray_wds.cli.main import main\n"
        f"for command in {[*COMMANDS, '--help']}:\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        main([command, '--help'])\n"
        "assert not {'torch', 'ray'} & set(sys.modules)",
    )


@pytest.mark.parametrize(
    ("command", "change", "message"),
    [
        ("trian", {}, "Did you mean 'train'"),
        ("train", {"model": "resnet81"}, "Did you mean 'resnet18'"),
        ("train", {"train_shards": "none-*.tar"}, "matches nothing"),
        ("train", {"val_shards": "none-{0..1}.tar"}, "matches nothing"),
        ("train", {"num_workers": 14}, "some of the 14 ranks"),
        ("train", {"resume_from": "nowhere"}, "There is no checkpoint.pt"),
        ("tune", {"search": "lrr=1,2"}, "Did you mean 'lr'"),
        ("tune", {"search": "lr=log:0:1"}, "KEY=log:LOW:HIGH"),
        ("tune", {"search": "model=trivial,vgg"}, "Unknown model"),
        ("tune", {"search": "seed=1,2", "scheduler": "pbt"}, "PBT cannot change seed"),
        ("tune", {"search": "model_args=1,2"}, "Search one of its entries"),
        ("tune", {"search": "lr.x=1,2"}, "lr, which is not a dict"),
        ("tune", {"search": "model_args.depth=1,2"}, "Unknown entry of model_args 'depth'"),
        ("tune", {"search": "loss_args.label_smoothing=0.3:0"}, "LOW < HIGH"),
        ("tune", {"metric": "val_f1"}, "Unknown metric 'val_f1'"),
        ("tune", {"metric": "val_ema_acc"}, "needs ema_decay"),
        ("tune", {"val_shards": None}, "needs val_shards or val_split"),
        ("tune", PBT | {"search": "model_args.width=2:8"}, "cannot change model_args.width"),
        ("tune", PBT | {"search": "transform_args.size=8,16"}, "cannot change transform_args"),
    ],
)
def test_bad_input_gets_one_line_before_ray_starts(run, images, command, change, message):
    (line,) = run(command, *flags(images | change), status=1).splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_an_unknown_flag_gets_the_nearest(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--train-shards", "x", "--epoch", "3"])
    assert "--epochs" in capsys.readouterr().err


def test_pbt_stays_inside_the_search_space():
    words = ("momentum=0.8:0.99", "batch-size=128,256", "lr=log:1e-3:1")
    space = parse_space(words, TrainConfig(train_shards="x"))
    mutated = {"lr": 0.5, "momentum": 0.9 * 1.2, "batch_size": 256}
    assert _population(space)._custom_explore_fn(mutated) == mutated | {"momentum": 0.99}
    assert space["batch_size"].mutation() == [128, 256]
    assert 1e-3 <= space["lr"].domain().sample() <= 1


def test_help_is_grouped_by_topic_with_the_first_run_on_top(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")  # A wider terminal gets two columns.
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    groups = re.findall(r"^\W*(\w[\w ]+) options\W*\n. --([\w-]+)", shown, re.MULTILINE)
    assert groups[:2] == [("First run", "train-shards"), ("Train", "address")]
    assert [title for title, _ in groups[2:]] == [topic.__doc__ for topic in TOPICS[1:]]


@pytest.mark.parametrize(
    ("text", "form", "values"),
    [
        ("x=0:0.3", "range", [0.0, 0.3]),
        ("x=-1:4", "range", [-1, 4]),
        ("drop-rate=0:1", "range", [0.0, 1.0]),  # since the config's own is a float
        ("x=log:1e-3:1", "log", [0.001, 1.0]),
        ("x=1,1e-2,relu,true,None,a.b:c", "choice", [1, 0.01, "relu", True, None, "a.b:c"]),
        ("x.y=grid:[0.9,0.99],[0.8,0.9]", "grid", [[0.9, 0.99], [0.8, 0.9]]),
    ],
)
def test_a_search_reaches_into_a_dict(text, form, values):
    config = TrainConfig(train_shards="x", model_args={"drop_rate": 0.1})
    ((key, dimension),) = parse_space((f"model-args.{text}",), config).items()
    assert key == "model_args." + text.partition("=")[0].replace("-", "_")
    assert repr(dimension) == repr(Dimension(form, values))


def test_pbt_takes_only_entries_that_a_checkpoint_would_not_undo(images):
    def check(word, **keys):
        config = TrainConfig(**images | keys)
        check_space(config, parse_space((word,), config), "pbt")

    check("loss_args.label_smoothing=0:0.2")
    check("optimizer_args.dampening=0:0.2")
    check("model_args.drop_rate=0:0.3", model=f"{HERE}:network", model_args={"width": 2})
    with pytest.raises(ConfigError, match=r"cannot change loss_args\.weight"):
        check("loss_args.weight=[1,1,1],[1,2,3]", loss="torch.nn:CrossEntropyLoss")


@pytest.mark.parametrize(
    ("keys", "metric", "ranking"),
    [
        ({}, None, "val_acc max"),
        ({"compute_loss": "a:b"}, None, "val_loss min"),
        ({"best_metric": "val_top", "best_mode": "min"}, None, "val_top min"),
        ({"best_metric": "val_top", "best_mode": "min"}, "val_acc5", "val_acc5 max"),
        ({"metrics": {"gap": "torchmetrics:MeanAbsoluteError"}}, "val_gap", "val_gap min"),
    ],
)
def test_what_a_sweep_ranks_by(keys, metric, ranking):
    config = TrainConfig(train_shards="x", **keys)
    metric = metric or default_metric(config)
    assert f"{metric} {ranking_mode(config, metric)}" == ranking


def test_a_sweep_is_checked_with_its_searched_keys_but_not_its_sizes(images):
    config = TrainConfig(**images, best_metric="val_ema_acc")
    space = parse_space(("ema_decay=0.9,0.99", "global_batch_size=1:64"), config)
    check_space(config, space, "asha")
    checked = first_trial(config, space)
    assert (checked.ema_decay, checked.global_batch_size) == (0.9, 13)


def test_a_search_may_try_a_keys_default_but_no_secret():
    config = TrainConfig(train_shards="x")
    space = parse_space(("augment=null,augmix", "clip_grad=grid:None,1"), config)
    assert [each.values for each in space.values()] == [[None, "augmix"], [None, 1]]
    with pytest.raises(ConfigError, match="looks like a secret"):
        parse_space(("model_args.hf_token=a,b",), config)
