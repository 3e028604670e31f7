"""Reads what a run left behind, and parts of configs that workers must be able to import."""

import os
import signal
import threading
from pathlib import Path

import torch
from torch import nn

from ray_wds import build_model


def checkpoints(folder):
    return sorted(Path(folder).glob("checkpoint_*/checkpoint.pt"))


def load(path):
    """Load a checkpoint file, a checkpoint folder, or a run's latest."""
    path = Path(getattr(path, "path", path))
    file = next(p for p in [path, path / "checkpoint.pt", *checkpoints(path)[-1:]] if p.is_file())
    return torch.load(file, weights_only=True)


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(load(one)["model"], load(other)["model"], rtol=0, atol=tolerance)


def model_of(path, name, num_classes):
    model = build_model(name, num_classes)
    model.load_state_dict(load(path)["model"])
    return model.eval()


class KillOnce:
    """Cross-entropy that kills the last rank at its nth call, unless `mark` shows that it has."""

    def __init__(self, mark, calls):
        self.mark, self.calls = Path(mark), calls

    def __call__(self, output, target):
        self.calls -= 1
        is_last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if self.calls == 0 and is_last and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.cross_entropy(output, target)


def loss_that_signs_in(output, target):
    """Cross-entropy that leaves `~/rank-RANK-PID`, so that a benchmark can find the ranks."""
    if not _signed_in:
        _signed_in.append(Path.home() / f"rank-{torch.distributed.get_rank()}-{os.getpid()}")
        _signed_in[0].touch()
    return nn.functional.cross_entropy(output, target)


_signed_in = []


class AwaitCheckpoint:
    """A callback that makes each step as slow as a checkpoint in the background."""

    def after_step(self, run):
        for thread in threading.enumerate():
            if thread.name == "ray_wds-checkpoint":
                thread.join()
