"""Waits for a trial's ranks to meet, and names the cause when they cannot."""

import re
import time
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from ray_wds.launch.tune.messages import Event

_CAUSE_GRACE_S = 2  # for the rank that caused a broken connection to be heard
_STUCK_AFTER_S = 10
_BROKEN_CONNECTION = re.compile(
    r"Connection (closed|reset)|Broken pipe|DistNetworkError|DistBackendError|gloo/transport"
)
_DOING = {"return": "has returned", "broadcast": "is in broadcast_from_rank_zero"}


def gather(actors: list[Any], calls: list[ray.ObjectRef], timeout_s: float) -> list[Event]:
    """Wait until every rank has stopped for the same reason."""
    waiting = {call: rank for rank, call in enumerate(calls)}
    events: dict[int, Event] = {}
    first_arrival = next_look = 0.0
    ahead: dict[int, int] = {}
    while waiting:
        for call in ray.wait(list(waiting), timeout=1)[0]:
            rank = waiting.pop(call)
            events[rank] = event = _event_of(call)
            if event.kind == "error":
                raise _root_cause(rank, event, waiting)
            if len(events) == 1:
                first_arrival = time.monotonic()
                next_look = first_arrival + _STUCK_AFTER_S / 2
            first = next(iter(events))
            if event.kind != events[first].kind:
                raise _out_of_step(first, events[first], f"rank {rank} {_doing(event)}")
        if events and waiting:
            first, late = next(iter(events)), min(waiting.values())
            if time.monotonic() - first_arrival > timeout_s:
                lateness = f"rank {late} did not follow within timeout_s={timeout_s:g}"
                raise _out_of_step(first, events[first], lateness)
            if time.monotonic() > next_look:
                next_look = time.monotonic() + _STUCK_AFTER_S / 2
                earlier, ahead = (
                    ahead,
                    _ahead_of(events[first], {rank: actors[rank] for rank in waiting.values()}),
                )
                if stuck := [rank for rank in ahead if earlier.get(rank) == ahead[rank]]:
                    blocked = f"rank {stuck[0]} waits for it in a torch collective"
                    raise _out_of_step(first, events[first], blocked)
    return [events[rank] for rank in range(len(calls))]


def _ahead_of(event: Event, actors: dict[int, Any]) -> dict[int, int]:
    """Find ranks that have begun a collective which the rank behind `event` has not."""
    try:
        calls = [actor.collectives_begun.remote() for actor in actors.values()]
        counts = dict(zip(actors, ray.get(calls, timeout=5), strict=True))
    except RayError:
        return {}
    return {rank: count for rank, count in counts.items() if count > event.collectives}


def _event_of(call: ray.ObjectRef) -> Event:
    try:
        return ray.get(call)
    except RayActorError as error:
        return Event(
            "error", f"Its process died: it was killed, crashed or lost its node.\n{error}"
        )


def _root_cause(rank: int, event: Event, waiting: dict[ray.ObjectRef, int]) -> RuntimeError:
    """A broken connection is only an echo, so listen a little for the rank that broke it."""
    deadline, first = time.monotonic() + _CAUSE_GRACE_S, (rank, event)
    while event.kind != "error" or _is_echo(event):
        ready = (
            ray.wait(list(waiting), timeout=max(0, deadline - time.monotonic()))[0]
            if waiting
            else []
        )
        if not ready:
            rank, event = first
            break
        rank, event = waiting.pop(ready[0]), _event_of(ready[0])
    return RuntimeError(f"Rank {rank} of the trial failed.\n{event.value}")


def _is_echo(event: Event) -> bool:
    return event.value.startswith("Traceback") and bool(_BROKEN_CONNECTION.search(event.value))


def _doing(event: Event) -> str:
    return _DOING.get(event.kind, f"is in {event.kind}")


def _out_of_step(rank: int, event: Event, other: str) -> RuntimeError:
    return RuntimeError(
        f"The ranks are out of step: rank {rank} {_doing(event)}, but {other}. Every rank must "
        "call report equally often, and at the same points."
    )
