"""How often `goal: cost` moves to a cheap model that needs help, and what a hopeless one costs.

python -m benchmarks.cheaper_model

The whole product runs against a simulated model on loopback, with `tolerance: 0.1` and 600 cases.
A rate near alpha takes more runs than that can afford, so `--search-alone` replaces the calls too.
"""

import argparse
import asyncio
import contextlib
import json
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import evaltune
from benchmarks.simulated.cheap_model import PRICES, PROGRAM, PROMPT, CheapModel, agent
from benchmarks.simulated.figures import share, table
from benchmarks.simulated.search import NoStudies, do_nothing
from evaltune.agents.answer import Answer
from evaltune.events import Events
from evaltune.gateway.budget import Budget
from evaltune.gateway.ledger import Ledger
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored
from evaltune.models.calls import Bill
from evaltune.models.chat import Completion
from evaltune.search.context import Context
from evaltune.search.loop import Search
from evaltune.search.planner import BudgetPlanner
from evaltune.search.proposers.numeric import NumericProposer
from evaltune.search.proposers.textual import TextualProposer
from evaltune.spec.cases import Case, Turn
from evaltune.spec.schema.search import SearchSpec
from evaltune.spec.splits import Splits
from tests.support.server import ModelServer, Request

TOLERANCE, CASES = 0.1, 600
ORIGINAL = {"model.name": "dear", "instructions.inline": PROMPT}
WORLDS = {
    "needs one sentence": CheapModel(missing=1),
    "needs two": CheapModel(missing=2),
    "loses 10.1 points whatever it is told": CheapModel(missing=0, loss=0.101),
    "the same, and no case differs by chance": CheapModel(missing=0, loss=0.101, churn=0),
    "loses 30 points whatever it is told": CheapModel(missing=0, loss=0.3),
}


def run(server, world, *, step):
    """Whether the cheap model ships, whether it then loses more than the tolerance, and the dollars spent on it."""
    server.handler, server.requests = world, []
    search = {"tolerance": TOLERANCE, "seed": world.seed, "max_cycles": 1, "budget": {"max_calls": 1500}}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("app.py").write_text(PROGRAM)
        patch = evaltune.optimize(agent(server.url, world.rows(CASES), step=step, **search), workers=0).patch
    return outcome(world, patch, server.answered)


def outcome(world, patch, requests):
    ships = "cheap" in patch.values()
    text = next((value for path, value in patch.items() if "instructions" in path), PROMPT)
    on_cheap = [each for each in requests if each.model == "cheap"]
    return ships, ships and world.true_loss("cheap", text) > TOLERANCE, _usd(on_cheap), _usd(requests)


class Calls:
    def __init__(self, world):
        self._world, self._scores, self.requests = world, {}, []

    async def score(self, candidate, cases, scope):
        for case in cases:
            if (key := (candidate.id, case.id)) not in self._scores:
                text = self._ask(*(ORIGINAL | dict(candidate.patch)).values(), case.input)
                usd, right = _usd(self.requests[-1:]), {"right": float(text == "yes")}
                self._scores[key] = Scored(case, (Answer(text),), right, usd=usd, bill=Bill(1))
        return [self._scores[candidate.id, case.id] for case in cases]

    async def duel(self, before, after, cases, scope):
        return list(map(Pair, await self.score(before, cases, scope), await self.score(after, cases, scope)))

    async def complete(self, prompt, chars, variant):
        return Completion(self._ask("dear", prompt.system, prompt.messages[0].text))

    def _ask(self, model, system, text):
        request = Request({"model": model, "system": system, "messages": [{"role": "user", "content": text}]}, {}, "")
        reply = self._world(request)
        reply = json.dumps(reply) if isinstance(reply, dict) else reply.text
        request.usage = len(system + text) // 4 + 1, 0, 0, len(reply) // 4 + 1
        self.requests.append(request)
        return reply


def search_alone(world):
    """With no cap."""
    file = agent("http://127.0.0.1:9", [], tolerance=TOLERANCE, seed=world.seed, max_cycles=1)
    spec, calls = SearchSpec.model_validate(file["evaluations"]["optimizer"]), Calls(world)
    cases = [Case(str(n), str(n), (Turn(row["input"]),), str(n)) for n, row in enumerate(world.rows(CASES))]
    splits = Splits(cases[:300], cases[300:480], cases[480:])
    with contextlib.closing(Ledger(None)) as ledger:
        planner, loss = BudgetPlanner(Budget({}), ledger, splits, spec, 16), Loss({"right": 1})
        context = Context(spec, splits, ORIGINAL, loss, 0.01, calls, planner, ledger, Events(), do_nothing, do_nothing)
        proposers = [NumericProposer(spec, NoStudies(), ledger, "shop"), TextualProposer(context, calls.complete)]
        return outcome(world, asyncio.run(Search(context, proposers).run()).best.patch, calls.requests)


def _usd(requests):
    return sum(PRICES[r.model]["input"] * r.usage[0] + PRICES[r.model]["output"] * r.usage[3] for r in requests) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--step", action="store_true", help="move one step of a program, not the built-in agent")
    parser.add_argument("--search-alone", action="store_true")
    arguments, rows = parser.parse_args(), []
    with ModelServer() as server, mock.patch("evaltune.run.optimize.write_reports"):
        os.environ["ANTHROPIC_BASE_URL"] = server.url
        for name, world in WORLDS.items():
            once = search_alone if arguments.search_alone else partial(run, server, step=arguments.step)
            runs = [once(replace(world, seed=seed)) for seed in range(arguments.runs)]
            ships, wrongly, cheap, whole = np.array(runs).T
            rows.append([name, share(ships), int(wrongly.sum()), f"${cheap.mean():.2f} of ${whole.mean():.2f}"])
    table(["the cheap model", "ships", "ships wrongly", "its calls, of the whole bill"], rows)


if __name__ == "__main__":
    main()
