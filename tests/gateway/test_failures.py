"""The world's failures are never scored, and the candidate's always are."""

import asyncio
import itertools
import re
import resource
import subprocess
from pathlib import Path

import pytest

import evaltune
from evaltune.errors import RunStoppedError
from tests.support.command import cli, outcome_of, run_folders
from tests.support.evals import evaluate, optimize, project, right
from tests.support.metered import learner
from tests.support.router import FIRST_DRAFT, HEAT, TEXT, chance, router
from tests.support.server import CUT, HANG, Fail, Say
from tests.support.timing import Dice, budget_clock, fast_clock, only_hangs_time_out

ROOM = 400_000
SHORT = {"max_cycles": 1, "numeric_phase": {"max_trials": 3}, "textual_phase": {"max_trials": 2}}


@pytest.fixture
def fast(monkeypatch):
    return fast_clock(monkeypatch)


def calm_and_troubled(server, troubled):
    path = project(server.url, 60, axes=TEXT | HEAT, execution={"parallel_test_cases": 64}, **SHORT)
    calm = evaltune.optimize(path, workers=0, output_dir="calm")
    answers, server.handler = len(server.answered), troubled
    other = evaltune.optimize(path, workers=0, output_dir="troubled")
    assert calm.patch and outcome_of(other.folder) == outcome_of(calm.folder)
    assert len(server.requests) - len(server.answered) > 15
    return answers, len(server.answered) - answers


def test_a_fifth_of_calls_refused_or_cut_changes_nothing(server, fast):
    dice = Dice()

    def handler(request):
        roll = dice.roll(request.key)
        return (Fail(429), Fail(529), CUT)[int(roll * 15)] if roll < 0.2 else router(request)

    calm, troubled = calm_and_troubled(server, handler)
    # A long run of cuts is checked by repeating one call that worked.
    assert calm <= troubled <= calm + 1


def test_a_candidate_that_alone_is_throttled_keeps_its_score(server, fast):
    refused = set()

    def handler(request):
        rewritten = request.role == "agent" and request.system != FIRST_DRAFT
        if rewritten and request.key not in refused and chance(request.key) < 0.3:
            refused.add(request.key)
            return Fail(429)
        return router(request)

    calm, troubled = calm_and_troubled(server, handler)
    assert calm == troubled


def test_a_setting_that_makes_the_hard_cases_fail_loses(server):
    # Leaving its failures out would give the short setting a perfect score.
    def handler(request):
        hard = f"Rule for {right(request)}" not in request.system
        if hard and request.body["max_tokens"] < 64:
            return Fail(400)
        return "other" if hard and chance(request.input) < 0.5 else right(request)

    server.handler = handler
    axis = {"path": "model.max_tokens", "type": "categorical", "range": [8, 64]}
    result = optimize(server.url, axes={"numeric": [axis]})
    assert result.summary["trials"] == 1 and result.verdict == "unchanged"


@pytest.mark.parametrize(("fault", "kind"), [(HANG, "timeout"), (Fail(500), "server_error"), (CUT, "cut")])
def test_a_case_that_fails_while_others_succeed_scores_zero(server, monkeypatch, fault, kind):
    only_hangs_time_out(monkeypatch, 0.5, lambda payload: "<3>" in payload)
    server.handler = lambda request: fault if "<3>" in request.input else right(request)
    result = evaluate(server.url, 10, execution={"llm_timeout": 0.5} if fault is HANG else None)
    assert (result.loss, list(result.failures)) == (pytest.approx(0.1), [kind])
    assert server.repeated() <= 1


def test_a_failing_case_that_many_others_overtook_needs_no_answer_paid_twice(server):
    async def handler(request):
        # It fails only when it is the last one left, so that nothing succeeds between its failures.
        while "<3>" in request.input and len(server.answered) < 39:
            await asyncio.sleep(0.01)
        return Fail(500) if "<3>" in request.input else right(request)

    server.handler = handler
    assert evaluate(server.url, 40).failed == 1
    assert len(server.answered) == 39


def test_a_case_that_is_known_to_fail_needs_no_further_answer_paid_twice(server, fast):
    async def handler(request):
        # Every pass is of the same six cases, and this one fails when the five others have been answered.
        while "<3>" in request.input and len({r.input for r in server.answered if r.system == request.system}) < 5:
            await asyncio.sleep(0.01)
        return Fail(500) if "<3>" in request.input else right(request)

    server.handler = handler
    candidates = [{"instructions.inline": text} for text in "abc"]
    summary = optimize(server.url, 6, axes={}, candidates=candidates, acceptance={"rule": "raw"}).summary
    assert summary["trials"] == 3 and server.repeated() <= 1


DESK = """
import asyncio

async def refund(ticket: str):
    with open("refunds.log", "a") as log:
        log.write(ticket + "\\n")
    if ticket not in {works}:
        await asyncio.sleep(600)
    return "billing"
"""


def with_refunds(server, monkeypatch, cases, works):
    hung = [f'"ticket": "{number}"' for number in range(cases) if str(number) not in works]
    only_hangs_time_out(monkeypatch, 1.5, lambda payload: "messages" not in payload and any(h in payload for h in hung))
    Path("desk.py").write_text(DESK.format(works=works))
    server.handler = lambda r: Say(tools=(("refund", {"ticket": r.input}),)) if len(r.turns) == 1 else "billing"
    tool = {"type": "function", "name": "refund", "description": "Refunds.", "file": "desk.py", "function": "refund"}
    rows = [{"input": str(number), "ground_truth": "billing"} for number in range(cases)]
    return evaluate(server.url, rows, top={"tools": [tool]}, execution={"llm_timeout": 1.5, "max_outage": 1})


def test_a_tool_call_that_worked_is_never_repeated(server, monkeypatch):
    assert with_refunds(server, monkeypatch, 3, works=["0", "1"]).failed == 1
    assert sorted(Path("refunds.log").read_text().split())[:3] == ["0", "1", "2"]


def test_a_tool_that_hangs_for_everyone_is_an_outage(server, monkeypatch):
    with pytest.raises(RunStoppedError, match="max_outage"):
        with_refunds(server, monkeypatch, 5, works=[])


def test_a_hung_case_is_settled_even_if_its_time_outs_outlast_max_outage(server, monkeypatch):
    only_hangs_time_out(monkeypatch, 0.6, lambda payload: "<3>" in payload)
    server.handler = lambda request: HANG if "<3>" in request.input else right(request)
    assert evaluate(server.url, 10, execution={"llm_timeout": 0.6, "max_outage": 0.5}).failed == 1


@pytest.mark.parametrize("fault", [Fail(503), Fail(500), CUT, HANG], ids=["503", "500", "cut", "hang"])
def test_an_outage_stops_the_run_and_is_never_scored(server, fault):
    server.handler = lambda request: right(request) if len(server.requests) <= 30 else fault
    execution = {"max_outage": 1, "llm_timeout": 0.5}
    with pytest.raises(RunStoppedError, match="max_outage"):
        evaluate(server.url, 130, execution=execution)
    # The calls in flight, those that showed the outage, and then one probe at a time.
    assert len(server.requests) < 30 + 70
    server.handler = right
    assert evaluate(server.url, 130).loss == 0


def test_an_outage_on_the_very_last_call_is_not_blamed_on_it(server, fast):
    async def handler(request):
        while "<9>" in request.input and len(server.answered) < 9:
            await asyncio.sleep(0.01)
        return right(request) if len(server.answered) < 9 else Fail(500)

    server.handler = handler
    with pytest.raises(RunStoppedError, match="max_outage"):
        evaluate(server.url, 10, execution={"max_outage": 10})


def test_an_outage_that_ends_is_waited_out(server, fast):
    def handler(request):
        down = server.requests[20:] and request.arrived < server.requests[20].arrived + 10 / fast.speed
        return Fail(500) if down else right(request)

    server.handler = handler
    assert evaluate(server.url, 60).loss == 0


def test_a_server_that_is_not_there_costs_nothing():
    with pytest.raises(RunStoppedError, match="max_outage"):
        evaluate("http://127.0.0.1:9", execution={"max_outage": 0.3}, budget={"max_calls": 12})


def test_a_wait_beyond_max_outage_stops_at_once(server):
    server.handler = lambda request: Fail(429, headers={"retry-after": "86400"})
    with pytest.raises(RunStoppedError, match="asks for 86400 s more"):
        evaluate(server.url)


@pytest.mark.parametrize("cap", [{"max_calls": 300}, {"max_usd": 0.04}, {"max_tokens": 30_000}], ids=str)
@pytest.mark.parametrize("answers", [0, 25])
def test_cut_calls_stop_a_capped_run_resumably_and_leave_it_money_for_a_gain(server, fast, cap, answers):
    calls = itertools.count()
    server.handler = lambda request: router(request) if next(calls) < answers else CUT
    settings = {"budget": cap, "execution": {"max_outage": 10}, **SHORT}
    with pytest.raises(RunStoppedError, match="outage"):
        optimize(server.url, **settings)
    (folder,) = run_folders()
    assert not (folder / "summary.json").exists()
    server.handler = router
    result = optimize(server.url, **settings)
    assert result.folder == folder and result.summary["accepted"]


def test_a_cap_that_lost_calls_use_up_is_no_verdict(server):
    server.handler = lambda request: CUT if len(server.answered) >= 9 else right(request)
    with pytest.raises(RunStoppedError, match="has an outage"):
        evaluate(server.url, 12, budget={"max_calls": 12}, execution={"parallel_test_cases": 1})


def test_a_short_outage_that_takes_the_last_money_of_the_search_still_ends_in_a_verdict(server, fast):
    server.handler = lambda request: learner(request, gain=0.15)
    path = project(server.url, 200, budget={"max_calls": 200}, execution={"parallel_test_cases": 1})
    calm = evaltune.optimize(path, workers=0).summary
    searched = calm["calls"] - sum(calm["cost_by"]["phase"][phase]["calls"] for phase in ("gate", "test"))
    calls = itertools.count()
    server.handler = lambda request: CUT if -4 <= next(calls) - searched < 8 else learner(request, gain=0.15)

    result = evaltune.optimize(path, workers=0, fresh=True).summary

    assert result["stop_reason"] == "max_calls" and result["unconfirmed"]["calls"] == 12 and result["validation"]


def test_one_cut_call_at_the_end_of_a_cap_is_no_outage(server):
    server.handler = lambda request: CUT if len(server.answered) == 3 else right(request)
    with pytest.raises(RunStoppedError, match="max_calls was reached"):
        evaluate(server.url, 4, budget={"max_calls": 4}, execution={"parallel_test_cases": 1})


def test_calls_in_flight_hold_at_most_half_of_the_cap(server):
    server.handler = lambda request: Say(right(request), delay=0.05)
    assert evaluate(server.url, 20, budget={"max_calls": 20}).loss == 0
    assert server.most_in_flight <= 10


def test_a_capped_run_outlasts_a_short_string_of_cuts(server, fast):
    calls = itertools.count()
    server.handler = lambda request: CUT if 5 <= next(calls) < 16 else right(request)
    assert evaluate(server.url, 40, budget={"max_calls": 100}, execution={"parallel_test_cases": 1}).loss == 0


def test_a_candidate_whose_calls_are_all_cut_is_no_outage_under_a_cap(server, fast):
    server.handler = lambda request: CUT if request.system == "cursed" else router(request)
    candidates = [{"instructions.inline": "plain"}, {"instructions.inline": "cursed"}]
    settings = {"axes": {}, "candidates": candidates, "acceptance": {"rule": "raw"}}
    result = optimize(server.url, 2, budget={"max_calls": 40}, **settings)
    assert (result.verdict, result.summary["trials"]) == ("unchanged", 2)


def test_an_outage_does_not_use_up_max_minutes(server):
    server.handler = lambda request: Fail(529, headers={"retry-after": "400"})
    with pytest.raises(RunStoppedError, match="half of what max_minutes had left"):
        optimize(server.url, budget={"max_minutes": 10})
    server.handler = router
    assert optimize(server.url, budget={"max_minutes": 10}).verdict == "improved"


@pytest.mark.parametrize("answers", [0, 20])
def test_nor_does_a_model_that_times_out_for_everyone(server, monkeypatch, answers):
    def handler(request):
        if next(calls) < answers:
            return router(request)
        # Only now, or on a busy machine the answers would seem too slow for max_minutes.
        clock.speed = 100
        return Fail(504)

    server.handler, clock, calls = handler, budget_clock(monkeypatch), itertools.count()
    with pytest.raises(RunStoppedError, match="half of what max_minutes had left"):
        optimize(server.url, budget={"max_minutes": 0.5}, execution={"parallel_test_cases": 1})


def test_one_slow_case_holds_up_no_other(server):
    async def handler(request):
        while "<0>" in request.input and len(server.answered) < 199:
            await asyncio.sleep(0.01)
        return Say(right(request))

    server.handler = handler
    result = evaluate(server.url, 200, execution={"parallel_test_cases": 4, "llm_timeout": 60})
    assert (result.loss, len(server.requests)) == (0, 200)
    assert server.most_in_flight <= 4


@pytest.fixture
def disk(tmp_path):
    """A small disk where one can be mounted, and a plain folder elsewhere."""
    (path := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={ROOM}", "tmpfs", path], capture_output=True)
    yield path
    if path.is_mount():
        subprocess.run(["umount", path], check=True)


def test_a_full_disk_stops_the_run_cleanly_and_it_resumes(server, disk):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))

    path = project(server.url, 60, axes=TEXT | HEAT, **SHORT)
    limit = None if disk.is_mount() else limit_files
    stopped = cli("run", path, "--workers", 0, "-o", disk, preexec_fn=limit)
    # The ledger or the study's journal may be the first to find no room.
    assert stopped.returncode == 1 and re.search("disk full|No space left", stopped.stderr), stopped.stderr
    assert "Traceback" not in stopped.stderr and server.answered
    if disk.is_mount():
        subprocess.run(["mount", "-o", "remount,size=50m", disk], check=True)
    evaltune.optimize(path, workers=0, output_dir=disk)
    paid = len(server.answered)
    calm = evaltune.optimize(path, workers=0)
    assert outcome_of(run_folders(disk)[0]) == outcome_of(calm.folder)
    assert paid <= calm.summary["calls"] + 16
