"""What the driver asks of a worker, and what a worker asks of the driver while it works."""

import copyreg
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from evaltune.metrics.metric import Order
from evaltune.metrics.scored import Scored
from evaltune.models.calls import Reply
from evaltune.spec.candidate import Candidate
from evaltune.spec.cases import Case, Turn


def _reduce(values: "attrgetter[Any]", instance: Any) -> tuple[Any, ...]:
    return type(instance), values(instance)


# These travel with every rollout, and a dataclass's own way to pickle takes several times as long.
for _kind in (Case, Turn, Reply):
    copyreg.pickle(_kind, partial(_reduce, attrgetter(*_kind.__slots__)))


class StudyTrial(NamedTuple):
    id: int
    # The database that holds it. None stands for the driver's journal.
    url: str | None
    # Seconds to wait for a database that is down.
    patience: float
    # The parameters that a worker reads from it.
    paths: tuple[str, ...] = ()


class Rollout(NamedTuple):
    """One candidate, or two side by side, on one case."""

    # The runner that serves its requests, and its number there.
    runner: int
    number: int
    case: Case
    # With a `trial`, the last of them lacks the values that the study holds.
    candidates: tuple[Candidate, ...]
    trial: StudyTrial | None
    # How a judge sees a pair. None leaves the answers unscored.
    order: Order | None
    swapped: bool


class Result(NamedTuple):
    """Of a rollout, as it travels and as it is stored. Its scores lack their case."""

    scores: list[Scored]
    # The keys of the judges' calls that led to no verdict.
    undecided: list[str]


RESULT = TypeAdapter(Result)
# A `Result` as JSON, and by key the hash of each reply that it rests on.
Finished = tuple[bytes, dict[str, str]]


class BuildIndex(NamedTuple):
    runner: int
    number: int
    index: Any


class ReportBatch(NamedTuple):
    """Has a worker write its share of a trial to the study, and the trial's loss so far if that is given."""

    runner: int
    trial: StudyTrial
    step: tuple[int, float] | None


class MakeCall(NamedTuple):
    """Answered with the reply and its key."""

    number: int
    service: int
    # The fields of the `Call` after its service.
    fields: tuple[Any, ...]


class Fetch(NamedTuple):
    """A candidate's agent, or with no candidate the scorecard. Answered with a `Delivery`."""

    candidate: Candidate | None
    phase_of: int


class Delivery(NamedTuple):
    value: Any
    # References to the indexes that it uses, by name.
    indexes: dict[str, Any]
    # How many services the driver has numbered.
    services: int


class SyncJournal(NamedTuple):
    records: list[dict[str, Any]]
    start: int | None
