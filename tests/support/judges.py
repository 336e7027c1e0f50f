"""A writer whose answers state their own quality, and a judge with chosen faults who reads it off."""

import random
import re
from dataclasses import dataclass, field

from tests.support.router import chance
from tests.support.timing import Dice

JUDGE = "claude-sonnet-4-5"
GEVAL = {"type": "geval", "name": "helpful", "criteria": "The answer helps."}


def blocks(prompt):
    """The texts that a judge was shown, by name, as a reader who keeps to the stated code finds them."""
    code = re.search(r"^Code: (\w+)$", prompt, re.MULTILINE)[1]
    return dict(re.findall(rf"^<(\w+)-{code}>\n(.*?)\n</\1-{code}>$", prompt, re.DOTALL | re.MULTILINE))


def verdicts(prompt, grade):
    """A reply in the shape that the prompt asks for. `grade` takes one answer's blocks and its position."""
    shown = blocks(prompt)
    if not any(name.startswith("first_") for name in shown):
        return grade(shown, None)
    return {
        side: grade({name.removeprefix(f"{side}_"): text for name, text in shown.items()}, side)
        for side in ("first", "second")
    }


def stated_quality(shown):
    found = re.search(r"\[quality (-?[\d.]+)\]", shown.get("answer", ""))
    return float(found[1]) if found else 0.0


@dataclass
class Judge:
    """All figures are in points out of 10. `bias` is what standing first gains over standing second."""

    noise: float = 0.0
    bias: float = 0.0
    drift: float = 0.0
    quality: object = stated_quality
    digits: int = 2
    # Without one, the noise does not depend on the order in which requests arrive.
    rng: random.Random | None = None
    dice: Dice = field(default_factory=Dice)

    def __call__(self, request):
        return verdicts(request.input, self.grade)

    def grade(self, shown, side):
        place = {"first": 0.5, "second": -0.5, None: 0}[side]
        rng = self.rng or random.Random(self.dice.roll(chance(shown, side)))
        score = self.quality(shown) + self.drift + self.bias * place + rng.gauss(0, self.noise)
        return {"reason": "It could be more specific.", "score": round(min(10, max(0, score)), self.digits)}


def writer(request):
    """Answers with the quality that its instructions name."""
    level = re.search(r"Level (\S+)", request.system)
    return f"About {request.input} [quality {level[1]}]" if level else "I write no test data."


def serving(judge, agent=writer):
    return lambda request: (judge if request.model == JUDGE else agent)(request)


def judge_requests(server):
    return [request for request in server.requests if request.model == JUDGE]


def questions(count, **more):
    return [{"name": f"q{number}", "input": f"question {number}", **more} for number in range(count)]


def agent(url, *, level=5, metrics=(GEVAL,), cases=None, evaluations=None, rivals=(7,), **search):
    """An agent as a mapping, with a candidate for each level in `rivals`. `search` goes under `optimizer`."""
    server = {"provider": "anthropic", "endpoint": url, "api_key": "sk-test"}
    candidates = [{"instructions.inline": f"Level {rival}"} for rival in rivals]
    return {
        "name": "writer",
        "model": server | {"name": "claude-haiku-4-5"},
        "instructions": {"inline": f"Level {level}"},
        "test_cases": cases or questions(4),
        "evaluations": {
            "model": server | {"name": JUDGE},
            "metrics": list(metrics),
            "optimizer": {"candidates": candidates, "seed": 7} | search,
        }
        | (evaluations or {}),
    }
