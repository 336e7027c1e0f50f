"""A rollout is scored once, and its score is used only while all that it rests on holds."""

import json
from pathlib import Path

import pytest

import evaltune
from evaltune.metrics.scorecard import Scorecard
from tests.support.evals import project
from tests.support.router import HEAT, TEXT, tickets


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
