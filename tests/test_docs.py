"""The manual's worked examples give what it says."""

import re
from pathlib import Path

import torch
from torch import nn

from ray_wds import Loader
from tests.support.isolation import ROOT
from tests.support.processes import on_ranks
from tests.support.shards import ranks, write_shards, write_tar

ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_tree_lists_every_folder():
    tree = re.search(r"```\nray_wds/\n(.*?)```", ARCHITECTURE, re.DOTALL)[1]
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


def test_the_loop_of_your_own_has_the_global_batchs_gradient(tmp_path):
    page = (ROOT / "docs/data.md").read_text()
    (code,) = [
        b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "micro_batches" in b
    ]
    source = write_shards(tmp_path, [100, 1])

    def pair(number):
        return torch.tensor([number / 100]), torch.tensor([number % 7.0])

    def new_model():
        torch.manual_seed(0)
        return nn.Linear(1, 1)

    def run():
        model = nn.parallel.DistributedDataParallel(new_model())
        names = {"Loader": Loader, "source": source, "model": model, "loss": nn.MSELoss()}
        names["transform"] = lambda sample: pair(int(sample["__key__"]))
        exec(code, names | {"optimizer": torch.optim.SGD(model.parameters(), 1)})
        return model.module.weight.detach()

    model = new_model()
    inputs, targets = torch.utils.data.default_collate(list(map(pair, range(101))))
    nn.MSELoss()(model(inputs), targets).backward()
    torch.testing.assert_close(on_ranks(2, run)[1], (model.weight - model.weight.grad).detach())
