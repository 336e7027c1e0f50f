"""What the driver and an actor say to each other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

HEARTBEAT_SECONDS = 1.0

Verb = Literal["prepare", "run", "report", "close", "cancel"]
# `stale` orders were never started; a `broken` one has a message for its value.
Status = Literal["done", "stale", "broken"]


class Order(NamedTuple):
    number: int
    verb: Verb
    argument: Any = None
    trial: int | None = None


class Reply(NamedTuple):
    number: int
    status: Status
    value: Any = None


class Setup(NamedTuple):
    """All that an actor needs to build its worker. It may hold secrets."""

    make_worker: bytes
    roots: Mapping[str, Path]
    # On the driver's own machine: its environment and working directory. None on a joined cluster.
    surroundings: tuple[Mapping[str, str], str] | None
    lease: float  # orders that took longer than this to arrive are not started
    stuck_after: float


def dumps(value: object) -> bytes:
    from ray import cloudpickle

    return bytes(cloudpickle.dumps(value))


def unsendable(batch: list[Order] | list[Reply]) -> dict[int, str]:
    """Why each item of a batch that failed to pickle is at fault, by number."""
    faults = {}
    for item in batch:
        try:
            dumps(item)
        except Exception as error:
            faults[item.number] = f"A job or its result cannot be sent between processes: {error}"
    return faults
