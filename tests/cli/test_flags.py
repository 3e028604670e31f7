"""The command line: its help, and what bad input gets before anything starts."""

import pytest

from ray_wds import TrainConfig
from ray_wds.cli.main import COMMANDS, main
from ray_wds.launch.driver.search_space import parse_space
from tests.support.processes import flags, python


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
        ("tune", {"search": "seed=1,2", "scheduler": "pbt"}, "PBT searches only"),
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
    assert (space["momentum"].clip(0.9 * 1.2), space["batch_size"].mutation()) == (0.99, [128, 256])
    assert 1e-3 <= space["lr"].domain().sample() <= 1
