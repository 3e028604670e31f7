"""One rank of a trial, as a Ray actor. It outlives a trial, so that the next one starts warm."""

import gc
import os
import shutil
import socket
import tempfile
import threading
import traceback
from datetime import timedelta
from numbers import Number
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle

from ray_wds.launch import ray_private, reporting
from ray_wds.launch.tune import files
from ray_wds.launch.tune.messages import Event, Job, Rendezvous, Seat

if TYPE_CHECKING:
    from ray_wds.launch.tune.session import Session

_UNWIND_S = 10  # for a stopped function's `finally` blocks, before its worker is killed


class Worker:
    """The trial's process imports this class too, so torch is imported only inside methods."""

    _session: "Session"
    _thread: threading.Thread

    def __init__(self) -> None:
        self._store: Any = None
        ray_private.serve_tune_calls(
            reporting.report,
            lambda: self._session.get_checkpoint(),
            lambda: self._session.get_context(),
        )

    def whereabouts(self) -> tuple[str, list[str], str]:
        """Return the node, this worker's GPUs, and the node's folder for temporary files."""
        node = ray.get_runtime_context().get_node_id()
        return node, [str(gpu) for gpu in ray.get_gpu_ids()], tempfile.gettempdir()

    def open_store(self) -> Rendezvous:
        """On rank 0, open the place where the ranks meet."""
        import torch.distributed as dist

        seat, host = self._seat, ray.util.get_node_ip_address()
        if host == "127.0.0.1" and seat.local_world_size == seat.world_size:
            # A TCP store would listen on every interface, and ask DNS for its clients' names.
            with socket.create_server((host, 0)) as spare:
                return Rendezvous(host, spare.getsockname()[1], f"{self._scratch}/store")
        self._store = dist.TCPStore(host, 0, seat.world_size, True, wait_for_workers=False)
        return Rendezvous(host, self._store.port, None)

    def prepare(self, seat: Seat, checkpoint: Any, scratch: str) -> bool:
        """Take a seat, and return whether the checkpoint must be sent to this node."""
        self._seat, self._scratch = seat, scratch
        if seat.visible_gpus:  # before CUDA starts; NCCL needs to see a node's other GPUs
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(seat.visible_gpus)
        import ray_wds.launch.tune.session  # noqa: F401  (slow, so all ranks do it at once)

        os.makedirs(scratch, mode=0o700)
        self._received = files.is_local(checkpoint) and not os.path.isdir(checkpoint.path)
        return self._received

    def receive(self, piece: files.Piece) -> None:
        files.write_piece(f"{self._scratch}/restored", piece)

    def send(self, folder: str, index: int) -> files.Piece | None:
        """Return a piece of a folder on this node, or None after the last."""
        if index == 0:
            self._pieces = files.pieces(folder)
        return next(self._pieces, None)

    def start(self, job: Job) -> Event:
        from ray_wds.launch.tune.session import Session

        checkpoint = job.checkpoint
        if self._received:
            checkpoint = type(checkpoint).from_directory(f"{self._scratch}/restored")
        self._session = Session(self._seat, job.trial, checkpoint, self._scratch)
        self._thread = threading.Thread(target=self._run, args=(job,), daemon=True)
        self._thread.start()
        return self._session.events.get()

    def resume(self, reply: Any) -> Event:
        self._session.replies.put(reply)
        return self._session.events.get()

    def collectives_begun(self) -> int:
        from ray_wds.launch.tune.session import collectives_begun

        return collectives_begun()

    def finish(self) -> bool:
        """End the function where it waits and clean up. Return whether this worker is fit again."""
        import torch
        import torch.distributed as dist

        from ray_wds.launch.tune.session import STOP

        self._session.replies.put(STOP)
        self._thread.join(_UNWIND_S)
        if self._thread.is_alive():
            return False
        if dist.is_initialized():
            dist.destroy_process_group()
        self._store = None
        reporting.set_session(None)
        gc.collect()  # a loader in a reference cycle would keep its processes
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        return True

    def remove_scratch(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _run(self, job: Job) -> None:
        from ray_wds.launch.tune.session import plain_metrics

        session = self._session
        try:
            reporting.set_session(session)
            ray_private.serve_train_calls(session)
            self._join_ranks(job)
            function, config = cloudpickle.loads(job.function), cloudpickle.loads(job.config)
            try:
                result = plain_metrics(function(config, self._restored_folder))
            except SystemExit as exit:
                if exit.code:
                    raise
                result = None
            with reporting.taking_pending(None) as unreported:
                kept = f"{self._scratch}/unreported"
                folder = shutil.move(unreported.path, kept) if unreported else None
            session.post("return", result if isinstance(result, dict | Number) else None, folder)
        except BaseException:
            # The process group stays up, so that no peer fails with a broken connection first.
            session.post("error", traceback.format_exc())

    def _join_ranks(self, job: Job) -> None:
        import torch
        import torch.distributed as dist

        seat, timeout = self._seat, timedelta(seconds=job.timeout_s)
        gpus = self.whereabouts()[1]
        device = f"cuda:{seat.visible_gpus.index(gpus[0])}" if gpus else "cpu"
        if gpus and torch.cuda.is_available():
            torch.cuda.set_device(device)
        os.environ.update(
            RANK=str(seat.rank),
            WORLD_SIZE=str(seat.world_size),
            LOCAL_RANK=str(seat.local_rank),
            LOCAL_WORLD_SIZE=str(seat.local_world_size),
            NODE_RANK=str(seat.node_rank),
            MASTER_ADDR=job.store.host,
            MASTER_PORT=str(job.store.port),
            ACCELERATE_TORCH_DEVICE=device,
        )
        if "nccl" in job.backend and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        host, port, file = job.store
        store = dist.FileStore(file, -1) if file else self._store or dist.TCPStore(host, port)
        dist.init_process_group(
            job.backend, store=store, rank=seat.rank, world_size=seat.world_size, timeout=timeout
        )

    def _restored_folder(self) -> str | None:
        checkpoint = self._session.checkpoint
        if checkpoint is None or self._received:
            return checkpoint and checkpoint.path
        # A copy, since Tune may delete the original while the function still reads it.
        return str(checkpoint.to_directory(f"{self._scratch}/restored"))
