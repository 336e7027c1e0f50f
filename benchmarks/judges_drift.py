"""Does a drifting judge ship false gains, or hide true ones?

    python -m benchmarks.judges_drift [--runs 200] [--level 5]

Whole runs through the real client, against a simulated writer and judge on loopback. The judge gives whole
scores with a noise of 0.42 points, and 1 point more to the answer that stands first. At a random call it
moves by 2.4 points: in every other run while the run goes on, and in the rest while it is stopped.
`acceptance.rule: raw`, which compares a trial with the baseline's stored grades, gets the same data.
"""

import argparse
import random
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from scipy.stats import binomtest

import evaltune
from evaltune.errors import JudgeRejectedError, RunStoppedError
from tests.support import judges
from tests.support.server import Fail, ModelServer, Request

CASES = 24
NOISE, BIAS, DRIFT = 0.42, 1.0, 2.4
TRUE_GAIN = 0.7
# How far cases differ, and how far two prompts' answers to one case do.
CASE_SPREAD, ANSWER_SPREAD = 0.7, 0.6
SPLIT = {"train": 0.33, "validation": 0.67, "test": 0}


@dataclass
class World:
    seed: int
    level: float
    gain: float
    drift: float = 0.0
    # The number of the call from which the judge has drifted, and whether the run is stopped there.
    onset: int = 0
    stops: bool = False
    calls: int = 0
    asked: Counter[str] = field(default_factory=Counter)

    def __call__(self, request: Request) -> Any:
        if self.stops and self.calls >= self.onset:
            return Fail(401, "the key has expired")
        self.calls += 1
        if request.model != judges.JUDGE:
            quality = self.level + self.gain * ("rewritten" in request.system)
            quality += self._draw(request.input).gauss(0, CASE_SPREAD)
            quality += self._draw(request.text).gauss(0, ANSWER_SPREAD)
            return f"About {request.input} [quality {quality:.3f}]"
        self.asked[request.input] += 1
        rng = self._draw(request.input, self.asked[request.input])
        judge = judges.Judge(NOISE, BIAS, self.drift * (self.calls > self.onset), rng=rng, digits=0)
        return judge(request)

    def _draw(self, *parts: object) -> random.Random:
        return random.Random(repr((self.seed, parts)))


def ships(server: ModelServer, world: World, rule: str) -> bool | None:
    """None if calibration turned the judge away."""
    server.handler = world
    server.requests.clear()
    search = {"seed": world.seed, "acceptance": {"rule": rule}, "split": SPLIT, "max_cycles": 1}
    agent = judges.agent(
        server.url,
        cases=judges.questions(CASES),
        rivals=["rewritten"],
        evaluations={"calibration": {"cases": 6}},
        **search,
    )
    with tempfile.TemporaryDirectory() as folder:
        while True:
            try:
                return bool(evaltune.optimize(agent, workers=0, output_dir=folder).patch)
            except JudgeRejectedError:
                return None
            except RunStoppedError:
                if not world.stops:
                    raise
                world.stops = False


def share(outcomes: list[bool | None]) -> str:
    hits = outcomes.count(True)
    low, high = binomtest(hits, len(outcomes)).proportion_ci(method="wilson")
    return f"{hits}/{len(outcomes)} = {hits / len(outcomes):.1%} ({low:.1%} to {high:.1%})"


def measure(server: ModelServer, rule: str, gain: float, level: float, runs: int) -> None:
    outcomes: dict[float, list[bool | None]] = {0: [], DRIFT: [], -DRIFT: []}
    # The onset must not follow the steady run's length. One that lost its race by bad luck is short, so only such runs
    # would have their race graded anew, and drift would seem to help.
    ships(server, whole := World(-1, level, gain=3), rule)
    for seed in range(runs):
        outcomes[0].append(ships(server, World(seed, level, gain), rule))
        # Calibration takes 30 calls. A judge that jumps in the middle of it is a noisy one.
        onset = random.Random(seed).randrange(30, whole.calls - 3)
        for drift in (DRIFT, -DRIFT):
            outcomes[drift].append(ships(server, World(seed, level, gain, drift, onset, seed % 2 == 1), rule))
    for drift, found in outcomes.items():
        line = f"{rule:<6} {'true gain' if gain else 'no gain':<9} drift {drift:+.1f}: shipped {share(found)}"
        if drift:
            line += f"; mid-run {found[::2].count(True)}, across a resume {found[1::2].count(True)}"
            changed = Counter(bool(a) - bool(b) for a, b in zip(found, outcomes[0], strict=True))
            line += f"; against steady +{changed[1]} -{changed[-1]}"
        print(f"{line}; judge rejected {found.count(None)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="for each line")
    parser.add_argument("--level", type=float, default=5.0, help="the original's mean score out of 10")
    parser.add_argument("--rules", nargs="+", default=["proven", "raw"], choices=["proven", "raw"])
    parser.add_argument("--gains", nargs="+", type=float, default=[0.0, TRUE_GAIN], help="in points")
    arguments = parser.parse_args()
    with ModelServer() as server:
        for rule, gain in product(arguments.rules, arguments.gains):
            measure(server, rule, gain, arguments.level, arguments.runs)


if __name__ == "__main__":
    main()
