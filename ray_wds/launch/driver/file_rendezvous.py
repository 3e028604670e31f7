"""Lets a TorchTrainer's workers on one machine meet through a file.

torch's usual TCP store listens on every interface and asks DNS for its clients' names, and a Ray
that the command line starts must stay on loopback.
"""

import os
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


@dataclass
class FileTorchConfig(TorchConfig):
    folder: str = ""  # which the driver removes

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        path = os.path.join(backend_config.folder, uuid.uuid4().hex)
        options = (size, path, backend_config.backend, backend_config.timeout_s)
        ray.get([worker_group.execute_single_async(i, _join, i, *options) for i in range(size)])


def _join(rank: int, size: int, path: str, backend: str | None, timeout_s: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    dist.init_process_group(
        backend or ("nccl" if ray.get_gpu_ids() else "gloo"),
        store=dist.FileStore(path, -1),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout_s),
    )
