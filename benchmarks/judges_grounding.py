"""Does the panel's grounding gate flip when a judge invents claims?

    python -m benchmarks.judges_grounding [--answers 200] [--seed 0]

Each answer is judged twice through the real client, by a simulated judge on loopback. In 20% of rounds one
persona flags a false claim of its own making, from the vocabulary of the real ones. Every fourth answer holds
a planted claim, which the sceptic always flags and the others half the time, each in a wording of their own.
"""

import argparse
import random
import re
from dataclasses import dataclass, field
from typing import Any

from scipy.stats import binomtest

import evaltune
from tests.support.judges import JUDGE
from tests.support.server import ModelServer, Request

INVENTION_RATE = 0.2
PERSONAS = ("sceptic", "referee", "advocate")
OWNERS = ("Acme", "Borealis", "Cobalt", "Dunmore", "Everly", "Fenwick", "Garnet", "Halcyon")
THINGS = ("warranty", "lease", "trial", "licence", "subscription", "voucher", "permit", "loan")
UNITS = ("day", "week", "month", "year")
WORDINGS = (
    "The {owner} {thing} lasts {count} {unit}s.",
    "{owner}'s {thing} lasting {count} {unit}s",
    "The answer claims a {count}-{unit} {thing} from {owner}, which no passage mentions.",
    "{thing} is said to last for {count} {unit}s",
)


def claim(rng: random.Random) -> dict[str, Any]:
    owner, thing, unit = map(rng.choice, (OWNERS, THINGS, UNITS))
    return {"owner": owner, "thing": thing, "unit": unit, "count": rng.randrange(2, 100)}


@dataclass
class Inventor:
    """The judge of one answer, in one sitting."""

    seed: str
    planted: dict[str, Any] | None
    flagged: list[str] = field(default_factory=list)

    def __call__(self, request: Request) -> dict[str, Any]:
        number, persona = re.findall(r"Round (\d+)\. You are the (\w+)", request.input)[0]
        shared, own = random.Random(f"{self.seed}/{number}"), random.Random(f"{self.seed}/{number}/{persona}")
        claims = []
        if shared.random() < INVENTION_RATE and shared.choice(PERSONAS) == persona:
            claims.append(claim(own))
        if self.planted and (persona == "sceptic" or own.random() < 0.5):
            claims.append(self.planted)
        worded = [own.choice(WORDINGS).format(**found) for found in claims]
        self.flagged += worded
        return {"reason": "Adequate.", "unsupported_claims": worded, "dimensions": {"quality": 8}}


def share(hits: int, count: int) -> str:
    low, high = binomtest(hits, count).proportion_ci(method="wilson")
    return f"{hits}/{count} ({low:.1%} to {high:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    count, rng = arguments.answers, random.Random(arguments.seed)
    flips = naive_flips = 0
    trips: dict[bool, list[bool]] = {True: [], False: []}
    with ModelServer() as server:
        model = {"provider": "anthropic", "name": JUDGE, "endpoint": server.url, "api_key": "sk-test"}
        for number in range(count):
            fact, planted = WORDINGS[0].format(**claim(rng)), claim(rng) if number % 4 == 0 else None
            answer = f"{fact} {WORDINGS[0].format(**planted)}" if planted else fact
            tripped, naive = [], []
            for sitting in range(2):
                server.handler = judge = Inventor(f"{arguments.seed}/{number}/{sitting}", planted)
                verdict = evaltune.panel("How long?", answer, context=fact, judge=model, rubric=["quality"])
                tripped.append(verdict.tripped)
                naive.append(bool(judge.flagged))
            flips += tripped[0] != tripped[1]
            naive_flips += naive[0] != naive[1]
            trips[bool(planted)] += tripped
    print(f"Gates that flipped between sittings: {share(flips, count)}")
    print(f"Gradings of a planted claim that tripped: {share(sum(trips[True]), len(trips[True]))}")
    print(f"Gradings of a sound answer that tripped: {share(sum(trips[False]), len(trips[False]))}")
    print(f"Flips of a gate that trips on any flag: {share(naive_flips, count)}")


if __name__ == "__main__":
    main()
