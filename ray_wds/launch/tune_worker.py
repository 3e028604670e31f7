"""One rank of a trial, as a Ray actor. It outlives a trial, so that the next one starts warm."""

import contextlib
import gc
import importlib
import os
import shutil
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from ray_wds.base.scratch import Scratch, remove_abandoned
from ray_wds.launch import ray_private, reporting
from ray_wds.launch.tune_session import (
    STOP,
    Context,
    Event,
    Session,
    plain_metrics,
    set_current_session,
)
from ray_wds.source import over_cluster

# A stopped function gets this long to run its `finally` blocks before its worker is killed.
_STOP_TIMEOUT_S = 10
_CHUNK_BYTES = 64 << 20


class Placement(NamedTuple):
    """Where Ray has put a worker."""

    node_id: str
    gpus: list[str]
    temp_folder: str  # the node's folder for temporary files


class Rendezvous(NamedTuple):
    """The address of the store through which the ranks set up their process group."""

    host: str
    port: int
    file: str | None  # If this is set, the ranks use a file store instead of the host and port.


@dataclass(frozen=True, kw_only=True)
class TrialSpec:
    """Everything that a worker needs to run one trial. The function and config are pickled."""

    function: bytes
    config: bytes
    backend: str
    timeout_s: float
    rendezvous: Rendezvous


class Chunk(NamedTuple):
    """A part of a file, or a folder to create, on its way to a node that shares no disk."""

    name: str  # relative to the folder that is being copied
    offset: int
    data: bytes | None  # None for a folder


class Worker:
    """Runs a trial's function in a thread, and returns each of its events to the trial's process.

    For every trial, `WorkerGroup` calls `prepare`, `start`, `resume` after each event, `finish`
    and `remove_scratch`. The trial's process imports this class too, so torch is imported only
    inside methods.
    """

    # `prepare` sets these for each trial.
    _context: Context
    _visible_gpus: list[str]  # those of all the trial's workers on this node
    _scratch: Scratch
    _session: Session
    _restored_folder: str  # where this worker's copy of the checkpoint to resume from goes
    _thread: threading.Thread  # `start` sets this.
    _outgoing_chunks: Iterator[Chunk]  # `send_chunk` sets this.

    def __init__(self) -> None:
        self._tcp_store: Any = None  # Only rank 0 holds the store's server.
        over_cluster.share_through(ray_private.ClusterTable())
        ray_private.serve_tune_calls(
            reporting.report,
            lambda: self._session.get_checkpoint(),
            lambda: self._session.get_context(),
        )

    def placement(self) -> Placement:
        return Placement(
            node_id=ray.get_runtime_context().get_node_id(),
            gpus=[str(gpu) for gpu in ray.get_gpu_ids()],
            temp_folder=tempfile.gettempdir(),
        )

    def warm_up(self, config: bytes) -> None:
        """Import what a trial needs while its other ranks still train. CUDA must not start yet."""
        _import_quickly("torch._dynamo", "ray.train.torch", "ray_wds.training.trainer")
        from ray_wds.training.preflight import check_names
        from ray_wds.training.train_config import TrainConfig

        with contextlib.suppress(Exception):  # It may be another function's config.
            check_names(TrainConfig.from_dict(cloudpickle.loads(config)))

    def ask_for_checkpoint(self) -> None:
        if hasattr(self, "_session"):
            self._session.wants_checkpoint = True

    def prepare(
        self, context: Context, visible_gpus: list[str], checkpoint: Any, scratch: str
    ) -> bool:
        """Get ready for a trial, and return whether the checkpoint must be sent to this node."""
        self._context = context
        # NCCL does best if it sees the node's other GPUs. Once CUDA has started, that is fixed.
        if not ("torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()):
            self._visible_gpus = visible_gpus
            os.environ.update(
                {"CUDA_VISIBLE_DEVICES": ",".join(visible_gpus)} if visible_gpus else {}
            )
        # Importing torch is slow. Here all ranks do it at the same time, instead of rank 0 first.
        _import_quickly("torch")

        remove_abandoned(os.path.dirname(scratch))
        os.makedirs(scratch, mode=0o700)
        self._scratch, self._restored_folder = Scratch(scratch), f"{scratch}/restored"
        is_on_a_disk = checkpoint is not None and checkpoint.filesystem.type_name == "local"
        must_be_sent = is_on_a_disk and not os.path.isdir(checkpoint.path)
        if must_be_sent:
            checkpoint = type(checkpoint).from_directory(self._restored_folder)
        self._session = Session(context, checkpoint, scratch)
        return must_be_sent

    def open_store(self) -> Rendezvous:
        """On rank 0, open the store through which the ranks set up their process group."""
        import torch.distributed as dist

        host = ray.util.get_node_ip_address()
        world_size = self._context.get_world_size()
        if host == "127.0.0.1" and self._context.get_local_world_size() == world_size:
            # A Ray on loopback gets a file store. A TCP store would listen on every interface,
            # and ask DNS for its clients' names. The free port only serves as MASTER_PORT.
            with socket.create_server((host, 0)) as probe:
                free_port = probe.getsockname()[1]
            return Rendezvous(host, free_port, file=f"{self._scratch.path}/store")
        self._tcp_store = dist.TCPStore(host, 0, world_size, is_master=True, wait_for_workers=False)
        return Rendezvous(host, self._tcp_store.port, file=None)

    def receive_chunk(self, chunk: Chunk) -> None:
        """Store a chunk of the checkpoint to resume from."""
        write_chunk(self._restored_folder, chunk)

    def send_chunk(self, folder: str, index: int) -> Chunk | None:
        """Return the next chunk of a folder, or None after the last. Index 0 starts the folder."""
        if index == 0:
            self._outgoing_chunks = read_chunks(folder)
        return next(self._outgoing_chunks, None)

    def start(self, spec: TrialSpec) -> Event:
        """Start the function, and return its first event."""
        self._thread = threading.Thread(target=self._run, args=(spec,), daemon=True)
        self._thread.start()
        return self._session.events.get()

    def resume(self, reply: Any) -> Event:
        """Answer the function's last event, and return its next."""
        self._session.replies.put(reply)
        return self._session.events.get()

    def collectives_begun(self) -> int:
        return ray_private.collectives_begun()

    def finish(self) -> bool:
        """End the function where it waits, and return whether this worker can run another trial."""
        import torch
        import torch.distributed as dist

        self._session.replies.put(STOP)
        self._thread.join(_STOP_TIMEOUT_S)
        if self._thread.is_alive():
            return False
        if torch.cuda.is_initialized():  # or this thread would start CUDA on device 0 too
            self._select_device()
        if dist.is_initialized():
            dist.destroy_process_group()
        self._tcp_store = None
        set_current_session(None)
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()  # or after eight trials nothing would be compiled any more
        gc.collect()  # A loader in a reference cycle would otherwise keep its processes.
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        return True

    def remove_scratch(self) -> None:
        self._scratch.remove()

    def _run(self, spec: TrialSpec) -> None:
        """Run the function to its end in this thread, and post how it ended."""
        session = self._session
        try:
            set_current_session(session)
            ray_private.serve_train_calls(session)
            self._set_device_and_environment(spec)
            self._init_process_group(spec)
            result = self._call_function(spec)
            session.post("return", result, self._keep_unreported_checkpoint())
        except BaseException:
            # The process group stays up, so that no peer fails with a broken connection first.
            session.post("error", traceback.format_exc())

    def _call_function(self, spec: TrialSpec) -> dict[str, Any]:
        """Return the metrics that the function returns, if any."""
        function, config = cloudpickle.loads(spec.function), cloudpickle.loads(spec.config)
        try:
            returned = function(config, self._fetch_checkpoint)
        except SystemExit as exit:
            if exit.code:
                raise
            return {}
        if isinstance(returned, Mapping):
            return plain_metrics(returned)
        bare = plain_metrics({"_metric": returned})  # This is Tune's name for a bare number.
        return bare if isinstance(bare["_metric"], Number) else {}

    def _keep_unreported_checkpoint(self) -> str | None:
        """Return a folder with the checkpoint written after the last report, if there is one."""
        with reporting.checkpoint_to_report(None) as unreported:
            if unreported is None:
                return None
            return str(shutil.move(unreported.path, f"{self._scratch.path}/unreported"))

    def _select_device(self) -> str:
        """Make this rank's GPU the calling thread's, and return the device's name."""
        import torch

        gpus = self.placement().gpus
        device = f"cuda:{self._visible_gpus.index(gpus[0])}" if gpus else "cpu"
        if gpus and torch.cuda.is_available():
            torch.cuda.set_device(device)
        return device

    def _set_device_and_environment(self, spec: TrialSpec) -> None:
        """Select this rank's GPU, and set the variables that torchrun or Ray Train would set."""
        context, device = self._context, self._select_device()
        os.environ.update(
            RANK=str(context.rank),
            WORLD_SIZE=str(context.get_world_size()),
            LOCAL_RANK=str(context.get_local_rank()),
            LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
            NODE_RANK=str(context.get_node_rank()),
            MASTER_ADDR=spec.rendezvous.host,
            MASTER_PORT=str(spec.rendezvous.port),
            ACCELERATE_TORCH_DEVICE=device,
        )

    def _init_process_group(self, spec: TrialSpec) -> None:
        import torch.distributed as dist

        from ray_wds.launch.devices import start_process_group

        store: dist.Store
        if spec.rendezvous.file:
            store = dist.FileStore(spec.rendezvous.file, -1)
        elif self._tcp_store is not None:
            store = self._tcp_store
        else:
            store = dist.TCPStore(spec.rendezvous.host, spec.rendezvous.port)
        ranks = self._context.rank, self._context.get_world_size()
        start_process_group(spec.backend, store, *ranks, spec.timeout_s)

    def _fetch_checkpoint(self) -> str | None:
        """Return a local folder with the checkpoint to resume from, or None if there is none."""
        checkpoint = self._session.checkpoint
        if checkpoint is None:
            return None
        if checkpoint.path == self._restored_folder:  # It was sent to this node.
            return str(checkpoint.path)
        # The function gets a copy, since Tune may delete the original while it is being read.
        return str(checkpoint.to_directory(self._restored_folder))


def _import_quickly(*modules: str) -> None:
    """The collector would take a third of this time.

    `gc.freeze` must not follow: it would hide thread-local objects from the fork pool.
    """
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.enable()


def read_chunks(folder: str) -> Iterator[Chunk]:
    """Yield a folder's contents in the order in which `write_chunk` needs them."""
    yield Chunk(".", 0, None)
    for path in sorted(Path(folder).rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_dir():
            yield Chunk(name, 0, None)
            continue
        size = max(1, path.stat().st_size)  # An empty file needs a chunk too.
        with path.open("rb") as file:
            for offset in range(0, size, _CHUNK_BYTES):
                yield Chunk(name, offset, file.read(_CHUNK_BYTES))


def write_chunk(folder: str, chunk: Chunk) -> None:
    """Add a chunk to the copy in `folder`."""
    path = os.path.join(folder, chunk.name)
    if chunk.data is None:
        os.makedirs(path, exist_ok=True)
        return
    with open(path, "ab" if chunk.offset else "wb") as file:
        file.write(chunk.data)
