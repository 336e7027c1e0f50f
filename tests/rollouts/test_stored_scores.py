"""A rollout is scored once, and its score is used only while all that it rests on holds."""

import json
from pathlib import Path

import pytest
from aiohttp import web

import evaltune
from evaltune.metrics.scorecard import Scorecard
from tests.support.evals import project
from tests.support.router import HEAT, TEXT, agent, tickets, topic_of, write_project
from tests.support.server import Fail, ModelServer


@pytest.fixture
def scored(monkeypatch):
    """The name of each case whose answer is scored."""
    names, score = [], Scorecard.score

    async def counting(self, case, *more):
        names.append(case.name)
        return await score(self, case, *more)

    monkeypatch.setattr(Scorecard, "score", counting)
    return names


def test_a_second_eval_scores_nothing_and_starts_no_worker(server, scored, monkeypatch):
    path = project(server.url, 30)
    first = evaltune.evaluate(path, workers=0)
    assert len(scored) == len(server.requests) == 30
    monkeypatch.setattr("evaltune.gateway.fleet.open_pool", None)
    assert evaltune.evaluate(path, workers=2).loss == first.loss
    assert len(scored) == len(server.requests) == 30


def test_a_corrected_ground_truth_is_scored_again_on_the_same_answer(server, scored):
    path = project(server.url, 30)
    first, rows = evaltune.evaluate(path, workers=0), tickets(30)
    rows[2]["ground_truth"] = "other"
    Path(path).with_name("cases.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert evaltune.evaluate(path, workers=0).loss == pytest.approx(first.loss - 1 / 30)
    assert "t2" in scored[30:] and len(server.requests) == 30


def test_a_resume_scores_only_what_was_not_scored(server, scored):
    path = project(server.url, 60, axes=TEXT | HEAT, max_cycles=1)
    folder = evaltune.optimize(path, workers=0).folder
    before, summary = len(scored), json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").unlink()
    assert evaltune.optimize(path, workers=0).summary["test"] == summary["test"]
    assert len(scored) == before > 100


def test_a_score_is_not_reused_for_a_call_that_was_made_again(server):
    def evaluate(metric):
        file = agent(server.url, metrics=[{"type": "standard", "metric": metric}])
        return evaltune.evaluate(write_project(Path("desk"), file, 12), workers=0)

    server.handler = lambda request: Fail(400) if "billing" in request.input else topic_of(request.input)
    assert evaluate("equality").failed == 2
    server.handler = lambda request: topic_of(request.input)
    assert evaluate("contains").loss == evaluate("equality").loss == 0
    assert len(server.requests) == 14


def test_cases_that_share_a_call_are_all_scored_on_its_new_answer():
    async def target(request):
        return web.json_response({"output": answer})

    cases = [{"name": f"c{number}", "input": f"q{number % 100}", "ground_truth": "yes"} for number in range(200)]
    with ModelServer(routes=[web.post("/answer", target)]) as server:
        file = {"name": "a", "target": {"http": f"{server.url}/answer"}, "test_cases": cases}
        file["evaluations"] = {"metrics": [{"type": "standard", "metric": "equality"}]}
        for answer, loss in (("yes", 0), ("no", 1)):
            assert evaltune.evaluate(file, workers=0).loss == loss, answer


def test_an_edit_to_a_grader_reuses_the_targets_answers():
    Path("app.py").write_text("def answer(input, config):\n    return 'yes'\n")
    file = {"name": "a", "target": {"python": "app.py:answer"}, "test_cases": tickets(5)}
    file["evaluations"] = {"metrics": [{"type": "code", "grader": "grading.py:grade"}]}
    for score, calls in ((1, 5), (0.25, 0)):
        Path("grading.py").write_text(f"def grade(ctx):\n    return {score}\n")
        result = evaltune.evaluate(file, workers=0)
        assert (result.loss, result.calls) == (1 - score, calls)
