"""A run's state as named parts: restored from a checkpoint, and copied for the next."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from ray_wds.base.errors import ConfigError
from ray_wds.base.tensors import map_tensors
from ray_wds.training import sharding
from ray_wds.training.checkpoint import CheckpointFile, Part
from ray_wds.training.errors import CheckpointError
from ray_wds.training.group import Group

P = TypeVar("P", bound=Part)
Content = dict[str, dict[str, Any]]  # each part's state, by its name
_SHARDED_PARTS = ("model", "optimizer", "ema")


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

        with copier.copying():
            shared = [name for name in _SHARDED_PARTS if self._is_sharded and name in parts]
            states = {name: copied(name) for name in shared}
            with self._group.sharing_first_error():
                rest = [name for name in parts if self._group.is_first and name not in shared]
                states |= {name: copied(name) for name in rest}
            states |= copier.copy(record | ({"frozen": frozen} if frozen else {}))
        return {name: each for name, each in states.items() if each or name not in self._optional}


class Copier:
    """Copies states to the CPU, into the last snapshot's memory: new pages cost more than a copy.

    Args:
        keeps: False on the ranks that only help to gather sharded tensors.
    """

    def __init__(self, keeps: bool) -> None:
        self._keeps = keeps
        self._spare: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)
        self._copied: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # tied weights once

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        yield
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
