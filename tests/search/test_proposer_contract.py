"""What the search loop relies on, checked for every proposer in a real run."""

import copy
import json

import pytest

import evaltune
from evaltune.run.proposers import Proposers
from tests.support import router
from tests.support.command import outcome_of, rows

CASES = router.tickets(90)


def answer(input, config):
    topic = router.topic_of(input)
    known = [*router.TOPICS[: config.params.level], *(demo.output for demo in config.demos)]
    return topic if topic in known or f"Rule for {topic}" in config.instructions else "other"


class Climber(evaltune.Proposer):
    def ask(self, lead, model):
        level = lead.values["params.level"]
        return [{"params.level": level + int(model.complete("How far?")) + n} for n in range(5)] if level < 6 else None


PROPOSERS = {
    "numeric": {"axes": {"params.level": (1, 6)}},
    "textual": {"axes": ["instructions"]},
    "demos": {"axes": {"demos": 3}},
    "candidates": {"search": {"candidates": [{"params.level": 1}, {"params.level": 4}, {"params.level": 6}]}},
    "custom": {"proposer": Climber()},
}


class Recorded:
    """Passes each call on, and keeps it."""

    def __init__(self, proposer, log):
        self._proposer, self._log, self.phase = proposer, log, proposer.phase

    async def begin(self, lead, cycle, trials):
        await self._proposer.begin(lead, cycle, trials)

    async def ask(self, lead, most):
        before = copy.deepcopy((lead.values, lead.candidate.patch)), list(lead.scores)
        proposals = await self._proposer.ask(lead, most)
        assert ((lead.values, lead.candidate.patch), list(lead.scores)) == before
        self._log.append((lead, most, proposals, []))
        return proposals

    async def tell(self, trial):
        self._log[-1][3].append(trial)
        await self._proposer.tell(trial)


class Killed(BaseException):
    pass


@pytest.fixture(params=PROPOSERS)
def phase(request):
    return request.param


@pytest.fixture
def optimize(phase, server):
    server.handler = lambda request: "1" if request.input == "How far?" else router.router(request)
    model = {"provider": "anthropic", "name": "claude-haiku-4-5", "endpoint": server.url, "api_key": "k"}
    agent = {"cases": CASES, "metrics": ["equality"], "params": {"level": 1}, "instructions": router.FIRST_DRAFT}
    own = PROPOSERS[phase] | {"search": PROPOSERS[phase].get("search", {}) | {"proposer": model}}
    return lambda **options: evaltune.optimize(answer, **agent, **own, max_cycles=1, **options)


def test_it_proposes_what_it_is_asked_for_from_train_cases_and_finds_a_gain(phase, optimize, monkeypatch, server):
    log, build = [], Proposers.build
    monkeypatch.setattr(Proposers, "build", lambda *given: [Recorded(proposer, log) for proposer in build(*given)])

    result = optimize(max_calls=600)

    assert result.verdict == "improved" and {row["phase"] for row in rows(result.folder / "trials.jsonl")} == {phase}
    train = set(json.loads((result.folder / "splits.json").read_text())["train"])
    for lead, most, proposals, trials in log:
        assert len(proposals) <= most and [trial.proposal for trial in trials] == list(proposals)
        assert {scored.case.name for seen in (lead, *trials) for scored in seen.scores} <= train
        assert all(proposal.summary and (proposal.changes or proposal.skipped) for proposal in proposals)
    written = json.dumps([[p.changes for p in entry[2]] for entry in log] + [r.text for r in server.requests])
    assert not [case for case in CASES if case["name"] not in train and case["input"] in written]
    assert sum(p.bill.calls for entry in log for p in entry[2]) == len(server.requests)


def test_a_killed_run_resumes_to_the_same_result_and_pays_for_no_call_twice(optimize, monkeypatch, server):
    whole = optimize(output_dir="whole")
    calls, build = len(server.requests), Proposers.build

    class Dying(Recorded):
        async def tell(self, trial):
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Proposers, "build", lambda *given: [Dying(proposer, []) for proposer in build(*given)])
        optimize()

    assert outcome_of(optimize().folder) == outcome_of(whole.folder)
    assert len(server.requests) == 2 * calls
