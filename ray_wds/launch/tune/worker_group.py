"""The workers of a trial, as its own process starts, drives and ends them."""

import contextlib
import itertools
import shutil
import uuid
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ray_wds.launch.tune import files
from ray_wds.launch.tune.lockstep import gather
from ray_wds.launch.tune.messages import Event, Job, Rendezvous, Seat
from ray_wds.launch.tune.worker import Worker

_FINISH_S = 15


class Team:
    def __init__(self, placement_group: Any) -> None:
        self.placement_group = placement_group
        bundles = placement_group.bundle_specs
        self.use_gpu = "GPU" in bundles[0]
        actors = [_start(placement_group, i, bundle) for i, bundle in enumerate(bundles)]
        places = ray.get([actor.whereabouts.remote() for actor in actors])
        nodes = list(dict.fromkeys(node for node, _, _ in places))
        ranked = sorted(range(len(actors)), key=lambda i: nodes.index(places[i][0]))
        self._actors = [actors[i] for i in ranked]
        self._nodes, gpus, self._temporary = zip(*(places[i] for i in ranked), strict=True)
        self._seats = _seats(self._nodes, gpus)
        self._scratch: list[str] = []
        self._here = ray.get_runtime_context().get_node_id()

    def prepare(self, checkpoint: Any, timeout_s: float) -> Rendezvous:
        """Get every worker ready for a trial, and return the address of their store."""
        self._timeout_s = timeout_s
        self._scratch = [f"{folder}/ray_wds-{uuid.uuid4().hex}" for folder in self._temporary]
        seated = zip(self._actors, self._seats, self._scratch, strict=True)
        lacking = ray.get([a.prepare.remote(seat, checkpoint, path) for a, seat, path in seated])
        if receivers := list(itertools.compress(self._actors, lacking)):
            for piece in files.pieces(checkpoint.path):
                stored = ray.put(piece)
                ray.get([actor.receive.remote(stored) for actor in receivers])
        return ray.get(self._actors[0].open_store.remote())

    def start(self, job: Job) -> list[Event]:
        stored = ray.put(job)
        calls = [actor.start.remote(stored) for actor in self._actors]
        return gather(self._actors, calls, self._timeout_s)

    def resume(self, reply: Any) -> list[Event]:
        calls = [actor.resume.remote(reply) for actor in self._actors]
        return gather(self._actors, calls, self._timeout_s)

    def merged_checkpoint(self, events: list[Event]) -> str | None:
        """Return a folder on this node with all the ranks' files. Rank 0's win a clash."""
        folders = {rank: event.folder for rank, event in enumerate(events) if event.folder}
        if not folders:
            return None
        if len(folders) == 1 and self._nodes[min(folders)] == self._here:
            return folders[min(folders)]
        merged = f"{self._scratch[0]}/merged"
        shutil.rmtree(merged, ignore_errors=True)
        for rank, folder in reversed(folders.items()):
            if self._nodes[rank] == self._here:
                shutil.copytree(folder, merged, dirs_exist_ok=True)
                continue
            for index in itertools.count():
                if (piece := ray.get(self._actors[rank].send.remote(folder, index))) is None:
                    break
                files.write_piece(merged, piece)
        return merged

    def finish(self) -> bool:
        """End the trial on every worker, and return whether all can take another."""
        with contextlib.suppress(RayError):
            if all(ray.get([actor.finish.remote() for actor in self._actors], timeout=_FINISH_S)):
                # Only now: a rank hangs if its store's folder goes while it closes the store.
                removals = [actor.remove_scratch.remote() for actor in self._actors]
                ray.get(removals, timeout=_FINISH_S)
                self._scratch = []
                return True
        return False

    def dismiss(self) -> None:
        """Kill the workers, and remove what they could not."""
        for actor in self._actors:
            ray.kill(actor)
        for actor in self._actors if self._scratch else ():  # until it can write no more
            with contextlib.suppress(RayError):
                for _ in range(100):
                    ray.get(actor.whereabouts.remote(), timeout=_FINISH_S)
        removals = []
        for node, folder in zip(self._nodes, self._scratch, strict=False):
            if node == self._here:
                _remove(folder)
            else:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                removals.append(
                    ray.remote(num_cpus=0, scheduling_strategy=there)(_remove).remote(folder)
                )
        if removals:
            ray.wait(removals, num_returns=len(removals), timeout=30)


def _start(placement_group: Any, index: int, bundle: dict[str, float]) -> Any:
    others = {name: n for name, n in bundle.items() if name not in ("CPU", "GPU", "memory")}
    return (
        ray.remote(Worker)
        .options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            memory=bundle.get("memory"),
            resources=others,
            max_concurrency=3,
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, index),
        )
        .remote()
    )


def _seats(nodes: Sequence[str], gpus: Sequence[list[str]]) -> list[Seat]:
    distinct = list(dict.fromkeys(nodes))
    seats = []
    for rank, node in enumerate(nodes):
        neighbours = [other for other in range(len(nodes)) if nodes[other] == node]
        seats.append(
            Seat(
                rank=rank,
                world_size=len(nodes),
                local_rank=neighbours.index(rank),
                local_world_size=len(neighbours),
                node_rank=distinct.index(node),
                visible_gpus=sorted({gpu for other in neighbours for gpu in gpus[other]}),
            )
        )
    return seats


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
