"""The workers of a trial, as its own process starts, drives and ends them."""

import contextlib
import itertools
import re
import shutil
import time
import uuid
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ray_wds.base.errors import ConfigError
from ray_wds.base.scratch import PREFIX
from ray_wds.launch.tune_session import Context, Event, TrialInfo
from ray_wds.launch.tune_worker import (
    Placement,
    Rendezvous,
    TrialSpec,
    Worker,
    read_chunks,
    write_chunk,
)

_FINISH_TIMEOUT_S = 15
_REMOVAL_TIMEOUT_S = 30
_MAX_PINGS_AFTER_KILL = 100
# After a broken connection, we wait this long for the error of the rank that broke it.
_ROOT_CAUSE_WAIT_S = 2
# While some ranks are late, we check this often whether they are stuck in a torch collective.
_STUCK_CHECK_INTERVAL_S = 5
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset)|Broken pipe|DistNetworkError|DistBackendError|gloo/transport"
)
_DESCRIPTIONS = {"return": "has returned", "broadcast": "is in broadcast_from_rank_zero"}


class WorkerGroup:
    """One `Worker` actor for each bundle of a placement group. Its lists are ordered by rank.

    Attributes:
        extras: The workers that it has besides, if the trial has grown.
    """

    _timeout_s: float  # `prepare` sets this for each trial.

    def __init__(self, placement_group: Any) -> None:
        self.placement_group = placement_group
        self._reserved = [
            start_worker(
                bundle, scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, i)
            )
            for i, bundle in enumerate(placement_group.bundle_specs)
        ]
        self.extras: list[Any] = []
        self._scratch_folders: list[str] = []  # This is empty between trials.
        self._own_node_id = ray.get_runtime_context().get_node_id()
        self.arrange([])

    def __len__(self) -> int:
        return len(self._actors)

    def arrange(self, extras: list[Any]) -> None:
        """Have these extra workers and end any others. Those on one node get consecutive ranks."""
        for actor in set(self.extras) - set(extras):
            ray.kill(actor)
        self.extras = extras
        actors = self._actors = self._reserved + extras
        placements: list[Placement] = ray.get([actor.placement.remote() for actor in actors])
        nodes = list(dict.fromkeys(placement.node_id for placement in placements))
        order = sorted(range(len(actors)), key=lambda i: nodes.index(placements[i].node_id))
        self._actors = [actors[i] for i in order]
        self._placements = [placements[i] for i in order]
        self._node_ranks = [nodes.index(each.node_id) for each in self._placements]

    def ask_for_checkpoint(self) -> None:
        self._reserved[0].ask_for_checkpoint.remote()  # which is rank 0

    def backend(self, named: str | None) -> str:
        """Return torch's backend: by default NCCL if each rank has a GPU to itself, else Gloo."""
        gpus = [(each.node_id, gpu) for each in self._placements for gpu in each.gpus]
        is_shared = len(set(gpus)) < len(gpus)
        if is_shared and named is not None and "nccl" in named:
            raise ConfigError(
                "Several ranks of this trial share a GPU, which NCCL refuses. Give each a whole "
                "GPU, or leave out backend."
            )
        return named or ("nccl" if gpus and not is_shared else "gloo")

    def prepare(self, trial: TrialInfo, checkpoint: Any, timeout_s: float) -> Rendezvous:
        """Get every worker ready for a trial, and return the address of their store."""
        self._timeout_s = timeout_s
        self._scratch_folders = [
            f"{placement.temp_folder}/{PREFIX}{uuid.uuid4().hex}" for placement in self._placements
        ]
        calls = []
        for rank, actor in enumerate(self._actors):
            context = Context(trial=trial, rank=rank, nodes=self._node_ranks)
            node_id, scratch = self._placements[rank].node_id, self._scratch_folders[rank]
            gpus = {
                gpu for each in self._placements if each.node_id == node_id for gpu in each.gpus
            }
            calls.append(actor.prepare.remote(context, sorted(gpus), checkpoint, scratch))
        lacks_checkpoint = ray.get(calls)
        if receivers := list(itertools.compress(self._actors, lacks_checkpoint)):
            for chunk in map(ray.put, read_chunks(checkpoint.path)):
                ray.get([actor.receive_chunk.remote(chunk) for actor in receivers])
        return ray.get(self._actors[0].open_store.remote())

    def start(self, spec: TrialSpec) -> list[Event]:
        """Start the function on every rank, and return each rank's first event."""
        spec_ref = ray.put(spec)
        calls = [actor.start.remote(spec_ref) for actor in self._actors]
        return _gather(self._actors, calls, self._timeout_s)

    def resume(self, reply: Any) -> list[Event]:
        """Give every rank the reply to its last event, and return each rank's next event."""
        calls = [actor.resume.remote(reply) for actor in self._actors]
        return _gather(self._actors, calls, self._timeout_s)

    def merged_checkpoint(self, events: list[Event]) -> str | None:
        """Return a folder on this node with all the ranks' checkpoint files, or None without any.

        If several ranks wrote a file of the same name, the lowest rank's is kept.
        """
        folders = {rank: event.folder for rank, event in enumerate(events) if event.folder}
        if not folders:
            return None
        lowest_rank = min(folders)
        if len(folders) == 1 and self._is_on_own_node(lowest_rank):
            return folders[lowest_rank]
        merged = f"{self._scratch_folders[0]}/merged"
        shutil.rmtree(merged, ignore_errors=True)
        for rank, folder in reversed(folders.items()):
            if self._is_on_own_node(rank):
                shutil.copytree(folder, merged, dirs_exist_ok=True)
            else:
                _fetch_folder(self._actors[rank], folder, merged)
        return merged

    def finish(self) -> bool:
        """End the trial on every worker, and return whether all of them can run another."""
        try:
            calls = [actor.finish.remote() for actor in self._actors]
            if not all(ray.get(calls, timeout=_FINISH_TIMEOUT_S)):
                return False
            # The folders go only after every rank has finished. Rank 0's may hold the file store,
            # and a rank hangs if that folder is removed while it closes the store.
            removals = [actor.remove_scratch.remote() for actor in self._actors]
            ray.get(removals, timeout=_FINISH_TIMEOUT_S)
        except RayError:
            return False
        self._scratch_folders = []
        return True

    def shutdown(self) -> None:
        """Kill the workers, and remove the scratch folders of a trial that did not finish."""
        for actor in self._actors:
            ray.kill(actor)
        if self._scratch_folders:
            for actor in self._actors:  # A worker that still runs could write to its folder again.
                _wait_until_dead(actor)
            self._remove_scratch_folders()

    def _remove_scratch_folders(self) -> None:
        removals = []
        for rank, folder in enumerate(self._scratch_folders):
            if self._is_on_own_node(rank):
                shutil.rmtree(folder, ignore_errors=True)
            else:
                on_node = NodeAffinitySchedulingStrategy(self._placements[rank].node_id, soft=False)
                task = ray.remote(num_cpus=0, scheduling_strategy=on_node)(shutil.rmtree)
                removals.append(task.remote(folder, ignore_errors=True))
        if removals:
            ray.wait(removals, num_returns=len(removals), timeout=_REMOVAL_TIMEOUT_S)

    def _is_on_own_node(self, rank: int) -> bool:
        """Tell whether a rank runs on the same node as the trial's own process."""
        return bool(self._placements[rank].node_id == self._own_node_id)


def start_worker(bundle: dict[str, float], **place: Any) -> Any:
    custom_resources = {
        name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")
    }
    actor_class = ray.remote(Worker).options(
        num_cpus=bundle.get("CPU", 0),
        num_gpus=bundle.get("GPU", 0),
        memory=bundle.get("memory"),
        resources=custom_resources,
        max_concurrency=3,  # It must answer other calls while `start` or `resume` blocks.
        **place,
    )
    return actor_class.remote()


def _fetch_folder(actor: Any, folder: str, target: str) -> None:
    for index in itertools.count():
        chunk = ray.get(actor.send_chunk.remote(folder, index))
        if chunk is None:
            return
        write_chunk(target, chunk)


def _wait_until_dead(actor: Any) -> None:
    """Call a killed actor until a call fails, since `ray.kill` returns before the actor is gone."""
    with contextlib.suppress(RayError):
        for _ in range(_MAX_PINGS_AFTER_KILL):
            ray.get(actor.placement.remote(), timeout=_FINISH_TIMEOUT_S)


def _gather(actors: list[Any], calls: list[ray.ObjectRef], timeout_s: float) -> list[Event]:
    """Wait until every rank has stopped for the same reason, and return the events by rank."""
    pending = {call: rank for rank, call in enumerate(calls)}
    events: dict[int, Event] = {}
    first_rank, first = 0, Event("return")  # These are set when the first rank arrives.
    first_at = checked_at = 0.0
    ahead: set[tuple[int, int]] = set()

    def out_of_step(other: str) -> RuntimeError:
        return RuntimeError(
            f"The ranks are out of step: rank {first_rank} {_describe(first)}, but {other}. "
            "Every rank must call report equally often, and at the same points."
        )

    while pending:
        ready, _ = ray.wait(list(pending), timeout=1)
        now = time.monotonic()
        for call in ready:
            rank, event = pending.pop(call), _event_of(call)
            if event.kind == "error":
                raise _root_cause(rank, event, pending)
            if not events:
                first_rank, first, first_at, checked_at = rank, event, now, now
            if event.kind != first.kind:
                raise out_of_step(f"rank {rank} {_describe(event)}")
            events[rank] = event
        if not (events and pending):
            continue
        late = sorted(pending.values())
        if now - first_at > timeout_s:
            raise out_of_step(f"rank {late[0]} did not follow within timeout_s={timeout_s:g}")
        if now - checked_at > _STUCK_CHECK_INTERVAL_S:
            # A late rank is stuck if two checks find it in one collective that the first lacks.
            before, ahead = ahead, _ranks_ahead(actors, late, first.collectives)
            checked_at = time.monotonic()
            for rank, _ in before & ahead:
                raise out_of_step(f"rank {rank} waits for it in a torch collective")
    return [events[rank] for rank in range(len(calls))]


def _ranks_ahead(actors: list[Any], ranks: list[int], collectives: int) -> set[tuple[int, int]]:
    """Return the ranks that have begun more than so many collectives, with their counts."""
    try:
        counts = ray.get([actors[rank].collectives_begun.remote() for rank in ranks], timeout=5)
    except RayError:
        return set()
    return {(rank, count) for rank, count in zip(ranks, counts, strict=True) if count > collectives}


def _event_of(call: ray.ObjectRef) -> Event:
    try:
        return ray.get(call)
    except RayActorError as error:
        return Event(
            "error", f"Its process died: it was killed, crashed or lost its node.\n{error}"
        )


def _root_cause(rank: int, event: Event, pending: dict[ray.ObjectRef, int]) -> RuntimeError:
    """Return the error to raise when `rank` is the first to fail.

    A broken connection usually means that another rank failed before. If that rank's error
    arrives soon, it is the one to show.
    """
    deadline = time.monotonic() + _ROOT_CAUSE_WAIT_S
    while pending and _is_broken_connection(event):
        ready, _ = ray.wait(list(pending), timeout=max(0, deadline - time.monotonic()))
        if not ready:
            break
        other_rank, other = pending.pop(ready[0]), _event_of(ready[0])
        if other.kind == "error" and not _is_broken_connection(other):
            rank, event = other_rank, other
    return RuntimeError(f"Rank {rank} of the trial failed.\n{event.value}")


def _is_broken_connection(event: Event) -> bool:
    return event.value.startswith("Traceback") and bool(_BROKEN_CONNECTION.search(event.value))


def _describe(event: Event) -> str:
    return _DESCRIPTIONS.get(event.kind, f"is in {event.kind}")
