"""What passes between a trial's own process and its workers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, kw_only=True)
class TrialFacts:
    id: str
    name: str
    experiment: str
    folder: str
    resources: Any
    storage: Any


@dataclass(frozen=True, kw_only=True)
class Seat:
    """A worker's place in its trial."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    visible_gpus: list[str]  # of all the trial's workers on this node


class Rendezvous(NamedTuple):
    host: str
    port: int
    file: str | None  # if set, the ranks meet through it instead


@dataclass(frozen=True, kw_only=True)
class Job:
    function: bytes
    config: bytes
    trial: TrialFacts
    checkpoint: Any
    backend: str
    timeout_s: float
    store: Rendezvous


@dataclass(frozen=True)
class Event:
    """Why a worker's function has stopped running, for now or for good."""

    kind: Literal["report", "barrier", "broadcast", "return", "error"]
    value: Any = None  # metrics, pickled data, what was returned, or a traceback
    folder: str | None = None  # of a checkpoint, on the worker's node
    stale: tuple[str, ...] = ()  # metrics that do not describe this checkpoint
    collectives: int = 0  # how many torch collectives the worker has begun
