"""A run's state as named parts, whose snapshots are stored in the background and found again."""

import contextlib
import logging
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent import futures
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from ray_wds.base.errors import ConfigError
from ray_wds.base.tensors import map_tensors
from ray_wds.training import checkpoint, sharding
from ray_wds.training.checkpoint import BEST_FOLDER, FILE_NAME, CheckpointFile
from ray_wds.training.errors import CheckpointError
from ray_wds.training.group import Group
from ray_wds.training.host import Host, Result
from ray_wds.training.storage_path import StoragePath, checkpoint_name

log = logging.getLogger(__name__)

P = TypeVar("P", bound="Part")
Content = dict[str, dict[str, Any]]  # each part's state, by its name
_SHARDED_PARTS = ("model", "optimizer", "ema")


class Part(Protocol):
    """Anything with a state. Its `load_state_dict` may refuse one that does not fit."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class RunState:
    """The named parts of a run, and the checkpoint that it resumes from, if any."""

    def __init__(self, file: CheckpointFile | None, group: Group, is_sharded: bool) -> None:
        self._origin = file.origin if file else None
        self._saved = file.parts() if file else None
        self._group, self._is_sharded = group, is_sharded
        self._copier = Copier(keeps=group.is_first)
        self._parts: dict[str, Part] = {}
        self._optional: set[str] = set()

    def add(self, name: str, part: P, optional: bool = False) -> P:
        """Put a part into every checkpoint. If the run resumes, restore the part now.

        An optional part is left out while its state is empty, and gets that if it was left out.
        """
        if optional:
            self._optional.add(name)
        self._parts[name] = part
        if self._saved is None:
            return part
        state = self._saved.pop(name, {}) if optional else self.take_saved(name)
        try:
            part.load_state_dict(state)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {self._origin}: {error}.") from None
        except ConfigError as error:
            raise CheckpointError(
                f"Cannot resume from {self._origin}. {error} "
                "To start from its weights alone, use init_from under another name."
            ) from None
        return part

    def take_saved(self, name: str) -> dict[str, Any]:
        """Return an entry of the checkpoint, and let go of it. It is empty for a new run."""
        if self._saved is None:
            return {}
        if name not in self._saved:
            raise CheckpointError(f"{self._origin} is damaged: it lacks its {name}.")
        return self._saved.pop(name)

    def drop_the_rest(self) -> None:
        """Let go of what no part has taken, such as an average that is no longer kept."""
        if self._saved is not None:
            self._saved.clear()

    def snapshot(self, record: Content, frozen: dict[str, int]) -> Content:
        """Return a copy of each part's whole state on rank 0. Every rank must call this.

        `record` holds further entries, which nothing restores, and `frozen` the digests of the
        weights to leave out. The next snapshot reuses the memory.
        """
        parts, copier = self._parts, self._copier

        def copied(name: str) -> dict[str, Any]:
            state = parts[name].state_dict()
            for weight in frozen if name in ("model", "ema") else ():
                del state[weight]
            return copier.copy(state)

        shared = [name for name in _SHARDED_PARTS if self._is_sharded and name in parts]
        states = {name: copied(name) for name in shared}
        with self._group.sharing_first_error():
            rest = [name for name in parts if self._group.is_first and name not in shared]
            states |= {name: copied(name) for name in rest}
        states |= copier.copy(record | ({"frozen": frozen} if frozen else {}))
        copier.end_snapshot()
        return {name: each for name, each in states.items() if each or name not in self._optional}


class Copier:
    """Copies states to the CPU, into the last snapshot's memory, since new pages are dear."""

    def __init__(self, keeps: bool) -> None:
        self._keeps = keeps  # False on the ranks that only help to gather sharded tensors
        self._spare: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)
        self._copied: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # tied weights once

    def end_snapshot(self) -> None:
        self._spare.clear()
        for _, copy in self._copied.values():
            self._spare[copy.shape, copy.dtype].append(copy)
        self._copied.clear()

    def copy(self, state: dict[str, Any]) -> dict[str, Any]:
        copied = map_tensors(self._copy, state)
        if hasattr(state, "_metadata"):  # the versions of a model's layers
            vars(copied).update(vars(state))
        return copied

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor | None:
        own, whole = sharding.local(tensor), sharding.whole(tensor).detach()
        if not self._keeps:
            return None
        if type(whole) is not torch.Tensor or whole.layout != torch.strided or whole.is_quantized:
            return whole.to("cpu", copy=True)
        place = own.data_ptr(), own.stride(), whole.shape, whole.dtype
        if place not in self._copied:
            spare = self._spare[whole.shape, whole.dtype]
            memory = spare.pop() if spare else _new_like(whole)
            self._copied[place] = own, memory.copy_(whole)  # `own` keeps its address from reuse
        return self._copied[place][1]


def _new_like(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy asks for huge pages, with which a first copy takes half as long."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)


class Checkpointer:
    """Keeps a run's checkpoints in its folder, and has the host report each once it is whole.

    Every rank calls `begin` and `finish` at the same steps, and gets rank 0's errors. Between the
    two, a thread of rank 0 stores the checkpoint. Only rank 0 reads.

    Args:
        scratch: A temporary folder, in which a file is written before it is moved or uploaded.
    """

    def __init__(self, folder: StoragePath, host: Host, scratch: str) -> None:
        self.folder, self.scratch = folder, scratch
        self._host, self._group = host, Group(host.device)
        self._pending: Result | None = None  # of the checkpoint that has not been reported
        self._stored = futures.Future[None]()  # which only rank 0's thread resolves

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    @property
    def can_finish(self) -> bool:
        """Whether `finish` has something to report or raise, at once. Only rank 0 knows."""
        return self._pending is not None and self._stored.done()

    def check_writable(self) -> None:
        self.folder.check_writable()

    def latest(self) -> CheckpointFile | None:
        latest = self.folder.latest_checkpoint()
        return None if latest is None else self.read(latest)

    def read(self, location: Any) -> CheckpointFile:
        """Return the checkpoint at a location, or a run folder's latest."""
        return StoragePath.at(location).read_checkpoint(self.scratch)

    def begin(self, snapshot: Content, result: Result, first: Callable[[], None]) -> None:
        """Start to store a snapshot, whole or not at all. The thread calls `first` before that."""
        self._pending = result
        stored = self._stored = futures.Future[None]()
        name = self._name_for(result)

        def store() -> None:
            try:
                first()
                self._store(snapshot, name, result)
                stored.set_result(None)
            except BaseException as error:
                stored.set_exception(error)

        if self._group.is_first:
            threading.Thread(target=store, name="ray_wds-checkpoint", daemon=True).start()

    def finish(self) -> None:
        """Wait for the checkpoint that is pending, if any, and report it."""
        pending, self._pending = self._pending, None
        if pending is not None:
            self._group.from_first(self._stored.result)
            self.report(pending)

    def report(self, result: Result) -> None:
        """Tell the host of a checkpoint that is in the run's folder."""
        folder = self.folder / self._name_for(result)
        self._host.report(result, folder if self._group.is_first else None)

    def close(self) -> None:
        """After a failure, let a pending checkpoint arrive. Other ranks may be gone by now."""
        if self._pending is not None and self._group.is_first:
            futures.wait([self._stored])

    def _name_for(self, result: Result) -> str:
        return checkpoint_name(result.metrics["step"], result.scored)

    def _store(self, snapshot: Content, name: str, result: Result) -> None:
        with contextlib.ExitStack() as stack:
            with StoragePath.at(self.scratch).as_checkpoint_error("write to"):
                staging = stack.enter_context(tempfile.TemporaryDirectory(dir=self.scratch))
                checkpoint.write(snapshot, f"{staging}/{FILE_NAME}")
            self._publish(f"{staging}/{FILE_NAME}", name, result)

    def _publish(self, file: str, name: str, result: Result) -> None:
        """The best also goes where no pruning reaches, and first, so that a kill cannot lose it."""
        if result.is_best:
            best = self.folder.publish(file, BEST_FOLDER, may_move=False)
            if (best / FILE_NAME).copy_in_store(self.folder / name / FILE_NAME):
                return
        self.folder.publish(file, name)


def read_best(location: Any) -> CheckpointFile:
    """Return the checkpoint at a location. For a run's folder, that is its best, or its latest."""
    folder = StoragePath.at(location)
    if folder.is_file() or (folder / FILE_NAME).is_file():
        return folder.read_checkpoint()
    has_best = (folder / BEST_FOLDER / FILE_NAME).is_file()
    if has_best and not folder.latest_checkpoint():
        return (folder / BEST_FOLDER).read_checkpoint()
    latest = folder.read_checkpoint()
    record, progress = latest.parts().get("best", {}), latest.parts()["progress"]
    if record.get("step") is None:
        return latest
    if has_best:  # It may be left from another metric, validation set or run.
        best = (folder / BEST_FOLDER).read_checkpoint()
        its_record, its = best.parts().get("best", {}), best.parts()["progress"]
        is_newer = its["run_id"] == progress["run_id"] and its["step"] > progress["step"]
        if is_newer or all(its_record.get(n) == record[n] for n in ("metric", "value", "step")):
            return best
    if record["step"] != progress["step"]:
        log.warning("The best step, %d, was in the run that this one continued.", record["step"])
    return latest
