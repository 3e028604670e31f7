"""A task so small that a test can name every batch, and the same task in plain PyTorch."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from ray_wds import train_loop
from tests.support.runs import checkpoints, load

TRAIN_COUNTS, VAL_COUNTS = [7, 5, 8, 4], [6, 4]


def in_batches(numbers, size):
    numbers = list(numbers)
    return [numbers[first : first + size] for first in range(0, len(numbers), size)]


EPOCH = in_batches(range(24), 4)  # the six steps of an unshuffled epoch


def pair(number):
    return torch.tensor(float(number)), number % 3


def numbered(sample):
    """Make a sample's number its input, so that the model can tell which samples it is given."""
    return pair(int(sample["__key__"]))


def unreadable(*bad):
    """Return a transform like `numbered` that fails on the given samples."""

    def transform(sample):
        if int(sample["__key__"]) in bad:
            raise OSError("unreadable")
        return numbered(sample)

    return transform


class Spy(nn.Linear):
    """A linear model with fixed first weights, which takes any input and remembers it."""

    def __init__(self, num_classes=3):
        super().__init__(4, num_classes)
        self.trained_on, self.validated_on = [], []
        with torch.no_grad():
            self.weight.copy_(torch.linspace(-0.5, 0.5, 4 * num_classes).view(-1, 4))
            self.bias.zero_()

    def forward(self, inputs):
        (self.trained_on if self.training else self.validated_on).append(inputs.clone())
        means = inputs.reshape(len(inputs), -1).mean(1, keepdim=True)
        return super().forward(torch.sin(means * torch.arange(1, 5)))


@dataclass
class Run:
    """What one call of `train_loop` returned, gave its model, and left in its folder."""

    metrics: dict
    model: nn.Module
    folder: Path

    @property
    def batches(self):
        return [inputs.tolist() for inputs in self.model.trained_on]

    @property
    def val_batches(self):
        return [inputs.tolist() for inputs in self.model.validated_on]

    @property
    def saved(self):
        return load(self.folder)

    @property
    def saved_steps(self):
        return [load(path)["metrics"]["step"] for path in checkpoints(self.folder)]

    def assert_weights_of(self, model):
        torch.testing.assert_close(self.saved["model"], model.state_dict(), rtol=0, atol=1e-6)


def run(config, model_class=Spy):
    """Train a `model_class`, unless the config names a model."""
    built = [None]

    def factory(num_classes):
        built.append(model_class(num_classes))
        return built[-1]

    metrics = train_loop({"model": factory} | config)
    return Run(metrics, built[-1], Path(config["storage_path"], config["name"]))


def collated(numbers):
    return default_collate([pair(number) for number in numbers])


def sgd(parameters, lr=0.1, momentum=0.9, **options):
    """Make the optimizer that a config has by default."""
    return torch.optim.SGD(parameters, lr=lr, momentum=momentum, **options)


def by_hand(batches=EPOCH, *, model=None, optimizer=sgd, loss=cross_entropy, clip=None, rates=None):
    """Train in plain PyTorch, and return the model. `rates` has a learning rate for each step."""
    model = model or Spy()
    optimizer = optimizer(model.parameters())
    for step, numbers in enumerate(batches):
        if rates:
            optimizer.param_groups[0]["lr"] = rates[step]
        inputs, targets = collated(numbers)
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model
