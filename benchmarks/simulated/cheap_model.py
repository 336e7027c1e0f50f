"""A cheap model that needs some more sentences in its prompt to match the dear one, and a proposer that may find them.

Each sentence mends one kind of case. The proposer can write it only if it is shown a failure of that kind.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.simulated import pipeline_app
from tests.support.router import chance, text_of
from tests.support.server import Say

PRICES = {"dear": {"input": 10, "output": 50}, "cheap": {"input": 1, "output": 5}}
PROMPT = "Decide each request by the policy of the shop, and answer yes or no. " * 6
_KINDS, _SKILL = 5, 0.9
_TIDY = "Tidy up the request."
PROGRAM = f"""{Path(pipeline_app.__file__).read_text()}

def two_steps(text):
    return ask({PROMPT!r}, ask({_TIDY!r}, text, "dear")[0], "dear")[0]
"""


@dataclass(frozen=True)
class CheapModel:
    seed: int = 0
    # It fails every case of this many kinds, of five, until its prompt has their sentences.
    missing: int = 1
    # What it loses whatever its prompt says.
    loss: float = 0.0
    # The chance that the Critic finds the sentence for a failure that it is shown.
    insight: float = 0.5
    # The share of cases on which a model and prompt have luck of their own.
    churn: float = 0.3

    def rows(self, count):
        return [{"input": f"Request <{n}> of kind {n % _KINDS}", "ground_truth": "yes"} for n in range(count)]

    def __call__(self, request):
        if request.role == "critic":
            return {"gradient": self._advice(request), "done": False}
        if request.role == "applier":
            advice = re.search(r"<feedback>\n(.*)\n</feedback>", request.input, re.DOTALL)[1]
            return {"new_text": f"{text_of(request)} {advice}", "summary": advice}
        if request.system.startswith(_TIDY):
            return Say(request.input)
        number = int(re.search(r"<(\d+)>", request.input)[1])
        own = chance(self.seed, number, "own") < self.churn
        luck = chance(self.seed, number, own and (request.model, request.system))
        return Say("yes" if luck < self._skill(request.model, request.system, number % _KINDS) else "no")

    def true_loss(self, model, prompt):
        return _SKILL - sum(self._skill(model, prompt, kind) for kind in range(_KINDS)) / _KINDS

    def _skill(self, model, prompt, kind):
        if model == "dear":
            return _SKILL
        return 0.0 if kind < self.missing and f"Mind kind {kind}." not in prompt else _SKILL - self.loss

    def _advice(self, request):
        kinds = re.findall(r"^input: .* of kind (\d)", request.input, re.MULTILINE)
        luck = chance(self.seed, request.input)
        if not kinds or luck >= self.insight:
            return f"Take care, as in rule {int(luck * 1000)}."
        return f"Mind kind {max(kinds, key=kinds.count)}."


def agent(url, rows, *, step=False, **search):
    """With `step`, the model is that of the second step of `PROGRAM`, which must be in app.py."""
    dear = {"provider": "anthropic", "name": "dear", "endpoint": url, "api_key": "none", "max_tokens": 400}
    model, text = ("steps.decide.model", "steps.decide.instructions") if step else ("model.name", "instructions.inline")
    axes = {"numeric": [{"path": model, "type": "categorical", "range": list(PRICES)}], "textual": [{"path": text}]}
    search = {"goal": "cost", "tolerance": 0.05, "axes": axes, "proposer": dear} | search
    search["budget"] = {"prices": PRICES} | search.get("budget", {})
    own = {"model": dear, "instructions": {"inline": PROMPT}}
    if step:
        steps = {"tidy": {"instructions": _TIDY}, "decide": {"instructions": PROMPT, "model": "dear"}}
        own = {"target": {"python": "app.py:two_steps"}, "steps": steps}
    return {
        "name": "shop",
        **own,
        "test_cases": rows,
        "evaluations": {"metrics": [{"type": "standard", "metric": "equality"}], "optimizer": search},
    }
