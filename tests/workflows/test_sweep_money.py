"""How a sweep divides its cap."""

import json
from contextlib import closing

import pytest

import evaltune
from benchmarks import sweep as benchmark
from evaltune.errors import RunStoppedError
from evaltune.gateway.budget import NOTHING
from evaltune.gateway.ledger import LEDGER, Ledger
from evaltune.spec.schema.search import SearchSpec
from evaltune.workflows.sweep.allocator import BudgetAllocator
from tests.support.router import FIRST_DRAFT, HEAT, TEXT, router
from tests.workflows.test_sweep import HAIKU, SONNET, write_sweep

# An answer then costs enough that a share pays for a proposer's worst case.
LONG = {"instructions": {"inline": FIRST_DRAFT.ljust(1200, ".")}}


def summaries(result):
    return [json.loads((result.folder / run["run_id"] / "summary.json").read_text()) for run in result.summary["runs"]]


def planned_test(folder):
    with closing(Ledger.read_only(folder / LEDGER)) as ledger:
        return ledger.recall("samples")[1]


def dearer_leads(request):
    """Each rewrite makes an answer cost more, so the gate and the test are dearer than they were at first."""
    answer = router(request)
    if request.role == "applier":
        answer["new_text"] += " Be brief." * 15
    return answer


@pytest.mark.parametrize("budget", [{"max_calls": 600}, {"max_usd": 0.2}], ids=["calls", "dollars"])
def test_every_run_gets_its_whole_test_near_the_cap(server, tmp_path, budget):
    server.handler = dearer_leads
    path = write_sweep(
        tmp_path, server, {"model.temperature": [0.1, 0.2, 0.3]}, budget, 300, axes=TEXT | HEAT, top=LONG
    )
    result = evaltune.sweep(path, workers=0)
    for summary in summaries(result):
        assert summary["stop_reason"] in budget
        assert summary["test"]["cases"] >= planned_test(result.folder / summary["run_id"]) > 4
    ((key, cap),) = budget.items()
    assert 0.9 * cap < result.summary[key.removeprefix("max_")] <= cap


def test_money_leaves_the_runs_that_gain_nothing_and_a_resume_divides_it_alike(server, tmp_path):
    server.handler = lambda request: router(request) if request.model == HAIKU or request.role != "agent" else "other"
    matrix = {"model.name": [HAIKU, SONNET, "claude-opus-4-1"]}
    path = write_sweep(tmp_path, server, matrix, {"max_calls": 750}, 300, axes=TEXT | HEAT)
    straight = evaltune.sweep(path, workers=0)
    first, *rest = straight.summary["runs"]
    assert first["verdict"] == "improved"
    assert first["calls"] > 1.3 * 750 / 3
    assert max(run["calls"] for run in rest) < 0.7 * 750 / 3
    assert len(server.requests) <= 750

    turns = []

    def interrupt(event):
        turns.extend([event] * (event.name == "sweep_run"))
        if event.name == "sweep_run" and len(turns) in (3, 6):
            raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            evaltune.sweep(path, workers=0, output_dir=tmp_path / "again", on_event=interrupt)
    resumed = evaltune.sweep(path, workers=0, output_dir=tmp_path / "again")
    assert [(s["patch"], s["trials"], s["test"]["cases"]) for s in summaries(resumed)] == [
        (s["patch"], s["trials"], s["test"]["cases"]) for s in summaries(straight)
    ]


def test_a_run_that_is_stopped_keeps_a_whole_share_while_the_others_go_on(server, tmp_path, monkeypatch):
    from evaltune.run.optimize import Run

    async def stopped(run, *arguments):
        if run.project.spec.model.name == SONNET:
            raise RunStoppedError("Stopped on request.")
        return await search(run, *arguments)

    search, server.handler = Run._search, router
    path = write_sweep(tmp_path, server, {"model.name": [HAIKU, SONNET]}, {"max_calls": 400}, 300, axes=TEXT | HEAT)
    with monkeypatch.context() as patched:
        patched.setattr(Run, "_search", stopped)
        assert [run["state"] for run in evaltune.sweep(path, workers=0).summary["runs"]] == ["finished", "stopped"]
    assert len(server.requests) <= 400 - 190
    summary = evaltune.sweep(path, workers=0).summary
    assert summary["complete"] and summary["runs"][1]["calls"] > 150
    assert len(server.requests) <= 400


def test_a_raised_cap_reaches_a_run_that_could_not_pay_for_a_trial(server, tmp_path):
    server.handler, search = router, {"max_cycles": 1, "textual_phase": {"max_trials": 1}}
    path = write_sweep(tmp_path, server, {"description": ["a"]}, {"max_usd": 0.005}, 24, **search)
    with pytest.raises(RunStoppedError, match="Raise it with --max-usd"):
        evaltune.sweep(path, workers=0)
    assert summaries(evaltune.sweep(path, workers=0, max_usd=0.1))[0]["trials"] == 1


def test_a_cap_that_is_added_later_is_divided_like_one_from_the_start():
    searches = dict.fromkeys("ab", SearchSpec())
    resumed, straight = (BudgetAllocator({"max_calls": 900}, searches, 4, NOTHING) for _ in range(2))
    resumed.accounts = BudgetAllocator({}, searches, 4, NOTHING).accounts
    resumed.follow_caps({})
    assert resumed.accounts == straight.accounts


def test_a_gate_that_is_dearer_than_planned_leaves_the_test_its_money(server, tmp_path):
    names = []
    server.handler = lambda request: router(request) + " " * 200 if names[-1:] == ["gate_started"] else router(request)
    path = write_sweep(tmp_path, server, {"description": ["a"]}, {"max_usd": 0.07}, 300, axes=TEXT | HEAT, top=LONG)
    steps = ("gate_started", "test_started")
    result = evaltune.sweep(path, workers=0, on_event=lambda event: event.name in steps and names.append(event.name))
    (summary,) = summaries(result)
    assert summary["test"]["cases"] >= planned_test(result.winners[0]) > 4
    assert result.summary["usd"] <= 0.07


def test_a_search_that_ends_by_itself_has_the_gate_of_an_even_share(server, tmp_path):
    server.handler, search = router, {"max_cycles": 1, "textual_phase": {"max_trials": 1}}
    path = write_sweep(tmp_path, server, {"description": ["a"]}, {"max_calls": 300}, 300, **search)
    (swept,) = summaries(evaltune.sweep(path, workers=0))
    alone = evaltune.optimize(tmp_path / "agent.yaml", workers=0, max_calls=285).summary
    assert swept["validation"]["cases"] == alone["validation"]["cases"]


def test_the_benchmark_keeps_the_cap_and_whole_tests():
    shipped = benchmark.allocated(benchmark.worlds_for("most can improve", 1), 3600)
    alone = benchmark.searched_alone(benchmark.worlds_for("most can improve", 1), int(0.95 * 3600))
    assert shipped.calls <= 3600
    assert min(shipped.tests) >= min(alone.tests) > 0
