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

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def number(sample):
    return torch.tensor([float(sample["__key__"])])


@pytest.fixture
def make_loader(tmp_path):
    pattern = write_shards(tmp_path, [17, 2, 9, 1])

    def transform(sample):  # to unpickle `number`, every rank would have to import Lightning
        return torch.tensor([float(sample["__key__"])])

    return lambda: Loader(pattern, 4, shuffle=True, transform=transform, num_workers=1)


def test_a_ddp_loop_by_hand(make_loader):
    def train():
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        loader, seen = make_loader(), []
        for _ in range(2):
            for batch in loader:
                model(batch).sum().backward()
                seen += batch.flatten().tolist()
        return seen, model.module.weight.grad.item()

    results = on_ranks(2, train)
    assert sorted(flat(seen for seen, _ in results)) == sorted([*range(29)] * 2)
    assert [gradient for _, gradient in results] == [sum(range(29))] * 2


def test_accelerate_saves_in_mid_epoch_and_fresh_objects_go_on_from_there(make_loader, tmp_path):
    stops = (2, 4, 5)  # an epoch has four steps

    def fit(start=None):
        from accelerate import Accelerator

        accelerator, model, seen = Accelerator(cpu=True), nn.Linear(1, 1), []
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, make_loader())
        accelerator.register_for_checkpointing(loader)
        if start:
            accelerator.load_state(tmp_path / f"step-{start}")
        for _ in range(loader.epoch, 2):
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(model(batch).sum())
                optimizer.step()
                seen.append(batch.flatten().tolist())
                if not start and len(seen) in stops:
                    accelerator.save_state(tmp_path / f"step-{len(seen)}")
        accelerator.wait_for_everyone()
        return seen, model.module.weight.item()

    def unbroken_and_resumed():
        rank = str(dist.get_rank())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1")
        return fit(), [fit(start) for start in stops]

    results = on_ranks(2, unbroken_and_resumed)
    everything = flat(flat(batches) for (batches, _), _ in results)
    assert sorted(everything) == sorted([*range(29)] * 2)
    for (batches, weight), resumed in results:
        assert (len(batches), weight) == (8, -sum(range(29)))
        assert resumed == [(batches[stop:], weight) for stop in stops]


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
