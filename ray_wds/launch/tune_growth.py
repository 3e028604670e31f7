"""The workers that a trial has beyond its placement group, which `ElasticScheduler` grants."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError

from ray_wds.base.waits import running_beside
from ray_wds.launch import ray_private
from ray_wds.launch.tune_group import WorkerGroup, start_worker

_EVERY_S = 0.2
_PATIENCE_S = 60  # for the last of them, since free resources may lie in pieces on several nodes


def grants() -> ray_private.ClusterTable:
    """Return the table of how many workers each of this job's elastic trials may have."""
    return ray_private.ClusterTable(f"grants/{ray.get_runtime_context().get_job_id()}/")


class Growth:
    """Starts the granted workers beside the running trial, and tells when they can join it.

    They are plain actors with a bundle's resources, and end with the process that made them.

    Attributes:
        wanted: The extra workers with which the trial should go on from its next checkpoint.
    """

    def __init__(self, trial_id: str, resources: Any, workers: WorkerGroup, config: bytes) -> None:
        self._trial_id, self._resources = trial_id, resources
        self._workers, self._config = workers, config
        self._warming: dict[Any, ray.ObjectRef] = {}  # for each actor, done once it has imported
        self._started_at = 0.0
        self.wanted: list[Any] = []
        self._asked_for = self.wanted

    @property
    def is_due(self) -> bool:
        return self.wanted != self._workers.extras

    @contextlib.contextmanager
    def following_the_grant(self) -> Iterator[None]:
        def follow(done: threading.Event) -> None:
            table = grants()
            while not done.wait(_EVERY_S):
                with table.ignoring_outages():
                    self._follow(int(table.get(self._trial_id) or 0))

        try:
            with running_beside(follow, "growth"):
                yield
        finally:
            for actor in self._warming.keys() - self._workers.extras:
                ray.kill(actor)

    def _follow(self, granted: int) -> None:
        count, bundles = max(0, granted - len(self._resources.bundles)), self._resources.bundles
        while len(self._warming) > count:
            actor, _ = self._warming.popitem()
            if actor not in self.wanted:  # which may be training, and ends with its last handle
                ray.kill(actor)
            self.wanted = [each for each in self.wanted if each in self._warming]
        while len(self._warming) < count:
            labels = ray_private.labels_of(self._resources)[0]
            place = {"label_selector": labels} if labels else {}
            actor = start_worker(bundles[0], scheduling_strategy="DEFAULT", **place)
            self._warming[actor] = actor.warm_up.remote(self._config)
            self._started_at = time.monotonic()
        calls = list(self._warming.values())
        done, late = ray.wait(calls, num_returns=len(calls), timeout=0) if calls else ([], [])
        if not late or time.monotonic() - self._started_at > _PATIENCE_S:
            self.wanted = [
                a for a, call in self._warming.items() if call in done and _is_good(call)
            ]
        if self.is_due and self.wanted != self._asked_for:
            self._asked_for = self.wanted
            self._workers.ask_for_checkpoint()


def _is_good(call: ray.ObjectRef) -> bool:
    with contextlib.suppress(RayError):  # Its node has gone, say.
        ray.get(call)
        return True
    return False
