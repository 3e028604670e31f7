"""Sets what the config says about torch's devices and process group, and names them."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

from ray_wds.training.config import TrainConfig


@contextlib.contextmanager
def torch_settings(config: TrainConfig) -> Iterator[None]:
    """Apply `tf32` and `cudnn_benchmark`, and put them back, since the next trial may not say."""
    wanted = [
        (torch.backends.cuda.matmul, "allow_tf32", config.tf32),
        (torch.backends.cudnn, "allow_tf32", config.tf32),
        (torch.backends.cudnn, "benchmark", config.cudnn_benchmark),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in wanted:
            if value is not None:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


def set_group_timeout(seconds: float | None) -> None:
    """Change the time-out of a process group that someone else may have made."""
    group = dist.group.WORLD if dist.is_initialized() else None
    if seconds is not None and group is not None:
        group.set_timeout(timedelta(seconds=seconds))
        group.get_group_store().set_timeout(timedelta(seconds=seconds))


def describe_ranks(device: torch.device, ranks: int) -> str:
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    where = f"{device} ({kind})" if device.type == "cuda" else f"the {kind}"
    if ranks == 1:
        return f"{where} with 1 rank"
    return f"{where} with {ranks} ranks over {dist.get_backend()}"
