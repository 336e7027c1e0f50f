"""One worker's account of the jobs it ran for each trial."""

import time
from collections.abc import Awaitable, Iterable
from typing import Any


class Tallies:
    def __init__(self, worker: str) -> None:
        self.key = f"worker:{worker}"
        self._trials: dict[int, dict[str, float]] = {}

    async def count(self, trial: int | None, job: Awaitable[Any]) -> Any:
        started = time.time()
        result = await job
        if trial is not None:
            tally = self._trials.setdefault(trial, {"jobs": 0, "start": started})
            tally.update(jobs=tally["jobs"] + 1, start=min(tally["start"], started), end=time.time())
        return result

    def of(self, trials: Iterable[int]) -> dict[int, dict[str, float]]:
        """`{jobs, start, end}` so far, in Unix time, for those of `trials` that this worker had a part in."""
        return {trial: dict(self._trials[trial]) for trial in trials if trial in self._trials}
