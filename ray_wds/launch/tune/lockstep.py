"""Waits for a trial's ranks to meet, and names the cause when they cannot."""

import re
import time
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from ray_wds.launch.tune.messages import Event

# After a broken connection, we wait this long for the error of the rank that broke it.
_ROOT_CAUSE_WAIT_S = 2
# While some ranks are late, we check this often whether they are stuck in a torch collective.
_STUCK_CHECK_INTERVAL_S = 5
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset)|Broken pipe|DistNetworkError|DistBackendError|gloo/transport"
)
_DESCRIPTIONS = {"return": "has returned", "broadcast": "is in broadcast_from_rank_zero"}


def gather(actors: list[Any], calls: list[ray.ObjectRef], timeout_s: float) -> list[Event]:
    """Wait until every rank has stopped for the same reason, and return the events by rank."""
    pending = {call: rank for rank, call in enumerate(calls)}
    events: dict[int, Event] = {}
    first: _FirstArrival | None = None
    while pending:
        ready, _ = ray.wait(list(pending), timeout=1)
        for call in ready:
            rank = pending.pop(call)
            event = _event_of(call)
            if event.kind == "error":
                raise _root_cause(rank, event, pending)
            events[rank] = event
            if first is None:
                first = _FirstArrival(rank, event)
            first.check_same_kind(rank, event)
        if first is not None and pending:
            first.check_timeout(min(pending.values()), timeout_s)
            first.check_not_stuck({rank: actors[rank] for rank in pending.values()})
    return [events[rank] for rank in range(len(calls))]


class _FirstArrival:
    """The rank that stopped first. Its checks raise if the other ranks cannot join it."""

    def __init__(self, rank: int, event: Event) -> None:
        self._rank = rank
        self._event = event
        self._arrived_at = time.monotonic()
        self._next_stuck_check = self._arrived_at + _STUCK_CHECK_INTERVAL_S
        self._ahead_at_last_check: dict[int, int] = {}

    def check_same_kind(self, rank: int, event: Event) -> None:
        if event.kind != self._event.kind:
            raise self._out_of_step(f"rank {rank} {_describe(event)}")

    def check_timeout(self, late_rank: int, timeout_s: float) -> None:
        if time.monotonic() - self._arrived_at > timeout_s:
            raise self._out_of_step(
                f"rank {late_rank} did not follow within timeout_s={timeout_s:g}"
            )

    def check_not_stuck(self, late_actors: dict[int, Any]) -> None:
        """Raise if two checks in a row find a late rank in one collective that this rank lacks."""
        if time.monotonic() <= self._next_stuck_check:
            return
        self._next_stuck_check = time.monotonic() + _STUCK_CHECK_INTERVAL_S
        ahead = self._ranks_ahead(late_actors)
        for rank, collectives in ahead.items():
            if self._ahead_at_last_check.get(rank) == collectives:
                raise self._out_of_step(f"rank {rank} waits for it in a torch collective")
        self._ahead_at_last_check = ahead

    def _ranks_ahead(self, actors: dict[int, Any]) -> dict[int, int]:
        """Return the ranks that have begun more collectives than this one, with their counts."""
        try:
            calls = [actor.collectives_begun.remote() for actor in actors.values()]
            counts = dict(zip(actors, ray.get(calls, timeout=5), strict=True))
        except RayError:
            return {}
        return {rank: count for rank, count in counts.items() if count > self._event.collectives}

    def _out_of_step(self, other_rank: str) -> RuntimeError:
        return RuntimeError(
            f"The ranks are out of step: rank {self._rank} {_describe(self._event)}, but "
            f"{other_rank}. Every rank must call report equally often, and at the same points."
        )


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
    if not _is_broken_connection(event):
        return _failure(rank, event)
    deadline = time.monotonic() + _ROOT_CAUSE_WAIT_S
    while pending:
        ready, _ = ray.wait(list(pending), timeout=max(0, deadline - time.monotonic()))
        if not ready:
            break
        other_rank = pending.pop(ready[0])
        other_event = _event_of(ready[0])
        if other_event.kind == "error" and not _is_broken_connection(other_event):
            return _failure(other_rank, other_event)
    return _failure(rank, event)


def _failure(rank: int, event: Event) -> RuntimeError:
    return RuntimeError(f"Rank {rank} of the trial failed.\n{event.value}")


def _is_broken_connection(event: Event) -> bool:
    return event.value.startswith("Traceback") and bool(_BROKEN_CONNECTION.search(event.value))


def _describe(event: Event) -> str:
    return _DESCRIPTIONS.get(event.kind, f"is in {event.kind}")
