"""The workers of `map_shards`: processes on this machine, or Ray's actors.

A worker runs a `Mapper`, one call at a time. Its `receive` raises what the call raised, or
`WorkerDied`. A crew makes workers of one kind, and waits for those that have answered or died.
"""

import contextlib
import mmap
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ray_wds.base.errors import ConfigError, UserError
from ray_wds.base.fork_pool import WorkerDied, WorkerPool, answering, usable_cores
from ray_wds.base.locks import most_open_files
from ray_wds.launch.cluster import check_capacity, connected, has_autoscaler
from ray_wds.launch.mapper import NOTE, Job, Mapper, Place
from ray_wds.source.map_output import Tally, inputs_of
from ray_wds.storage.fetcher import works_in_a_fork

_LONGEST_CAUSE = 400  # characters; Ray goes on with general advice
_FILES_PER_PROCESS = 12  # that this one keeps open for each, at most


@dataclass(frozen=True, kw_only=True)
class Needs:
    """How many workers are wanted, and what each of them reserves."""

    count: int | None
    cpus: float
    gpus: float  # 0, or a share of one

    def fitting(self, cpus: float, gpus: float) -> int:
        """Return how many workers these resources hold. A share cannot span two GPUs."""
        return int(gpus) * int(1 / self.gpus) if self.gpus else int(cpus / self.cpus)


@contextlib.contextmanager
def crew_for(job: Job, needs: Needs, address: str | None, may_wait: bool) -> Iterator["Crew"]:
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", joined):
            raise ConfigError(
                f"address is {address}, but this program has joined Ray at {joined}. Leave "
                "address out, or call ray.shutdown() first."
            )
        yield _Actors(job, needs, may_wait)
    elif address is not None:
        with connected(address, (needs.count or 1) * needs.cpus):
            yield _Actors(job, needs, may_wait)
    elif may_wait:
        raise ConfigError("wait_for_nodes is for a Ray cluster. Give its address.")
    else:
        yield _Processes(job, needs)


class _Processes:
    attempts = 1  # that a shard gets. What killed a process here would kill the next.

    def __init__(self, job: Job, needs: Needs) -> None:
        self._job, self._needs = job, needs
        found = torch.cuda.device_count() if needs.gpus else 0
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpus = (visible.split(",") if visible else list(map(str, range(found))))[:found]
        most = needs.fitting(usable_cores(), found)
        self.size = needs.count or max(1, min(most, most_open_files(share=_FILES_PER_PROCESS)))
        if needs.gpus and self.size > most:
            raise ConfigError(
                f"The workers need {self.size * needs.gpus:g} GPUs, but torch finds {found} here. "
                "Ask for less, or give the address of a Ray cluster."
            )

    def new(self, slot: int) -> "_Process":
        """CUDA, OpenMP's threads and fsspec's clients do not survive a fork."""
        job, needs = self._job, self._needs
        variables = {"OMP_NUM_THREADS": str(max(1, int(needs.cpus)))}
        if needs.gpus:
            variables["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
        inputs = inputs_of(job.source.shard_list)
        may_fork = not needs.gpus and needs.cpus < 2 and works_in_a_fork(job.output.folder)
        may_fork = may_fork and all(each.works_in_a_fork for each in inputs)
        return _Process(job, None if may_fork else variables)

    def answering(self, workers: Sequence[Any], seconds: float) -> list[Any]:
        pools = answering([worker.pool for worker in workers], seconds)
        return [worker for worker in workers if worker.pool in pools]


class _Process:
    def __init__(self, job: Job, variables: dict[str, str] | None) -> None:
        with tempfile.TemporaryFile() as file:
            file.write(NOTE.pack(*Place()))
            file.flush()
            self._note = mmap.mmap(file.fileno(), 0)
            os.set_inheritable(file.fileno(), True)
            mapper = Mapper(job, file.fileno())
            self.pool = WorkerPool(mapper, 1, role="Map", afresh_with=variables)
        self.send, self.receive, self.close = self.pool.send, self.pool.receive, self.pool.close

    def place(self) -> Place:
        return Place(*NOTE.unpack(self._note))


class _Actors:
    attempts = 3  # A node may be lost at any time.

    def __init__(self, job: Job, needs: Needs, may_wait: bool) -> None:
        import ray

        resources = ray.cluster_resources()
        cpus, gpus = resources.get("CPU", 0), resources.get("GPU", 0)
        self.size = needs.count or max(1, min(needs.fitting(cpus, gpus), int(cpus / needs.cpus)))
        if not (may_wait or has_autoscaler()):
            check_capacity({"GPU": self.size * needs.gpus, "CPU": self.size * needs.cpus})
        self._job = ray.put(job)
        self._class = ray.remote(
            num_cpus=needs.cpus,
            num_gpus=needs.gpus,
            concurrency_groups={"watch": 1},  # The function keeps to a thread of its own.
        )(MapActor)

    def new(self, slot: int) -> "_Actor":
        return _Actor(self._class.remote(), self._job)

    def answering(self, workers: Sequence[Any], seconds: float) -> list[Any]:
        import ray

        ready, _ = ray.wait([worker.answer for worker in workers], timeout=seconds)
        return [worker for worker in workers if worker.answer in ready]


class MapActor:
    """A `Mapper` as one of Ray's actors."""

    def start(self, job: Job) -> None:
        self._mapper = Mapper(job)
        self._mapper(None)

    def map(self, shard: int) -> Tally | None:
        return self._mapper(shard)

    def place(self) -> Place:
        return Place(*NOTE.unpack(self._mapper.note))


class _Actor:
    def __init__(self, actor: Any, job: Any) -> None:
        self._actor, self._job = actor, job
        self._place = Place()
        self._asked: Any = None

    def send(self, shard: int | None) -> None:
        actor = self._actor
        self.answer = actor.start.remote(self._job) if shard is None else actor.map.remote(shard)

    def receive(self) -> Tally | None:
        import ray

        try:
            return ray.get(self.answer)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from error
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            cause = textwrap.shorten(str(error), _LONGEST_CAUSE)
            raise WorkerDied(f"Ray lost a worker ({cause})") from None

    def place(self) -> Place:
        """Return the last answer, and ask again. Nothing waits for an actor that is stuck."""
        import ray

        if self._asked is None or ray.wait([self._asked], timeout=0)[0]:
            with contextlib.suppress(ray.exceptions.RayError):
                self._place = self._place if self._asked is None else ray.get(self._asked)
            self._asked = self._actor.place.options(concurrency_group="watch").remote()
        return self._place

    def close(self) -> None:
        import ray

        ray.kill(self._actor)


Worker = _Process | _Actor
Crew = _Processes | _Actors
