"""Starts torch's process group, wherever this package is the one to do that."""

import os
from datetime import timedelta

import torch.distributed as dist

DEFAULT_TIMEOUT_S = 1800


def start_process_group(
    backend: str, store: dist.Store, rank: int, world_size: int, timeout_s: float | None
) -> None:
    timeout = timedelta(seconds=timeout_s or DEFAULT_TIMEOUT_S)
    # torch leaves a store that it is given at five minutes. NCCL's first collective waits on the
    # store, and may come long after this, as when rank 0 scans or downloads first.
    store.set_timeout(timeout)
    if "nccl" in backend and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
