"""The loader keeps its promises inside other people's training loops."""

import os

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

from ray_wds import Loader
from tests.support.processes import on_ranks
from tests.support.shards import flat, write_shards

pytestmark = pytest.mark.filterwarnings("ignore")


def number(sample):
    return torch.tensor([float(sample["__key__"])])


@pytest.fixture
def make_loader(tmp_path):
    pattern = write_shards(tmp_path, [17, 2, 9, 1])
    return lambda: Loader(pattern, 4, shuffle=True, transform=number, num_workers=1)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_ddp_loop_by_hand_and_with_accelerate(make_loader, accelerated):
    def train():
        model, loader, seen = nn.Linear(1, 1), make_loader(), []
        if accelerated:
            from accelerate import Accelerator

            os.environ.update(
                RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2"
            )
            os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            accelerator = Accelerator(cpu=True)
            model, loader = accelerator.prepare(model, loader)
            accelerator.register_for_checkpointing(loader)
        else:
            model = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            for batch in loader:
                model(batch).sum().backward()
                seen += batch.flatten().tolist()
        return seen, model.module.weight.grad.item()

    results = on_ranks(2, train)
    assert sorted(flat(seen for seen, _ in results)) == sorted([*range(29)] * 2)
    assert [gradient for _, gradient in results] == [sum(range(29))] * 2


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(batch.flatten().tolist())
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_lightning_resumes_from_each_of_its_own_checkpoints(make_loader, tmp_path):
    def fit(start=None, callbacks=()):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=2,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
        trainer.fit(model := Recorder(), make_loader(), ckpt_path=start)
        return model.seen

    saver = L.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    batches = fit(callbacks=[saver])
    assert sorted(flat(batches[:8])) == sorted(flat(batches[8:])) == list(range(29))
    assert batches[:8] != batches[8:]
    for step in range(1, 16):
        assert fit(tmp_path / f"step={step}.ckpt") == batches[step:], step
