"""Stops a run whose judge fails too often, in such a way that it can go on once the judge has recovered."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from evaltune.errors import RunStoppedError
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.scored import Scored
from evaltune.rollouts.remote import Progress

_FEWEST, _LARGEST_SHARE = 8, 0.2
_HOPELESS = 16


class JudgeFailures:
    def __init__(self, ledger: Ledger, deciding: Collection[str], under_way: Mapping[int, Progress]) -> None:
        self._ledger, self._deciding, self._under_way = ledger, set(deciding), under_way
        self._noted = self._graded = self._ungraded = 0
        # Whether every rollout so far has lacked a verdict.
        self._unbroken = True
        self._passes: dict[object, set[str]] = {}
        # The search has built on these failures, so a resume must find them again.
        self._final: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[set[str]]:
        """One pass. It adds the keys of the judges' calls that led to no verdict."""
        self._passes[name := object()] = set()
        try:
            yield self._passes[name]
        finally:
            self._final |= self._passes.pop(name)

    def note(self, scored: Scored) -> None:
        """As each rollout ends, so that a judge who fails from the start is not paid for a whole long pass."""
        self._noted += 1
        self._unbroken = self._unbroken and self._lacks_verdict(scored)
        if self._unbroken and self._noted >= _HOPELESS:
            self._stop(f"the first {self._noted}", scored)

    def count(self, scores: Sequence[Scored]) -> None:
        """At the end of a pass, and inside `watching`."""
        failed = list(filter(self._lacks_verdict, scores))
        self._graded += len(scores)
        self._ungraded += len(failed)
        # With no verdict at all, however few the cases, there is no loss to report.
        if failed and self._ungraded >= min(max(_FEWEST, _LARGEST_SHARE * self._graded), self._graded):
            self._stop(f"{self._ungraded} of {self._graded}", failed[0])

    def _lacks_verdict(self, scored: Scored) -> bool:
        return not self._deciding.isdisjoint(scored.ungraded)

    def _stop(self, how_many: str, example: Scored) -> None:
        calls = (item for progress in self._under_way.values() for item in progress.calls.items())
        unfinished = {key for key, call in calls if call.role == "judge"}
        self._ledger.discard(unfinished.union(*self._passes.values()) - self._final)
        key = example.ungraded[0]
        raise RunStoppedError(
            f"The judge gave no usable verdict on {how_many} cases ({key}: {example.reasons.get(key, '')}). "
            "Use a stronger judge, or raise its max_tokens. If the fault will pass, run the same command later: "
            "it asks for the missing verdicts again."
        )
