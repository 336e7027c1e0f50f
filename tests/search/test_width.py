"""Trials that race side by side, and how the suite and the budget size the search."""

import json
import shutil
from pathlib import Path

import pytest

import evaltune
from benchmarks.simulated import search
from benchmarks.simulated.world import REPORTED, World
from evaltune.events import GateStarted, ProposeCompleted
from tests.support.command import outcome_of, rows
from tests.support.router import KEY, TOPICS, agent, chance, router, write_project
from tests.support.server import Say


def test_the_rewrites_of_one_step_are_combined_whatever_the_order_of_the_replies(server, tmp_path):
    def run(delay):
        server.handler = lambda request: (
            router(request)
            if request.role == "agent"
            else Say(json.dumps(router(request)), delay=delay(chance(request.input)) / 20)
        )
        file = agent(server.url, max_cycles=1, textual_phase={"width": 4})
        return evaltune.optimize(write_project(tmp_path, file, 72), workers=0, output_dir=tmp_path / str(delay(0)))

    result, reversed_order = run(lambda share: share), run(lambda share: 1 - share)

    trials = rows(result.folder / "trials.jsonl")
    assert [trial["accepted"] for trial in trials[:4]].count(True) == 1
    assert trials[4]["accepted"] and trials[4]["edit_summary"].count("(trial ") >= 2
    assert [result.patch["instructions.inline"].count(topic) for topic in TOPICS] == [1] * len(TOPICS)
    assert outcome_of(result.folder) == outcome_of(reversed_order.folder)


def test_a_whole_run_widens_with_its_calls_in_flight_and_a_resume_keeps_the_width(server, tmp_path):
    def stop_at_first_wave(event):
        if isinstance(event, ProposeCompleted):
            widths.append(event.proposals)
            raise KeyboardInterrupt

    widths = []
    for in_flight in (32, 16):
        file = agent(server.url, top={"execution": {"parallel_test_cases": in_flight}}, budget={"max_calls": 1750})
        with pytest.raises(KeyboardInterrupt):
            evaltune.optimize(write_project(tmp_path, file, 300), workers=0, on_event=stop_at_first_wave)
    assert widths == [4, 4]


def test_the_critic_is_not_told_of_a_waves_duplicates(server, tmp_path):
    def one_idea(request):
        return (
            {"new_text": "Route the ticket well.", "summary": "one"} if request.role == "applier" else router(request)
        )

    server.handler = one_idea
    file = agent(server.url, max_cycles=1, textual_phase={"width": 2, "max_trials": 4})
    result = evaltune.optimize(write_project(tmp_path, file, 60), workers=0)

    assert "the same text" in rows(result.folder / "trials.jsonl")[1]["error"]
    assert server.of_role("critic")[-1].input.partition("Earlier attempts")[2].count("\n- one: ") == 1


@pytest.mark.parametrize(
    ("cases", "in_flight", "settings", "widths"),
    [
        (1000, 256, {}, {"numeric": 8, "textual": 8}),
        (1000, 16, {}, {"numeric": 8, "textual": 1}),
        (100, 256, {}, {"numeric": 8, "textual": 1}),
        (1000, 256, {"budget": {"max_calls": 800}}, {"numeric": 4, "textual": 1}),
        (300, 32, {"budget": {"max_calls": 1750}}, {"numeric": 4, "textual": 4}),
        (1000, 256, {"textual_phase": {"max_trials": 5}}, {"numeric": 8, "textual": 1}),
    ],
)
def test_width_follows_from_the_budget_the_suite_and_the_calls_in_flight(cases, in_flight, settings, widths):
    found = dict.fromkeys(widths, 0)

    def listen(event):
        if isinstance(event, ProposeCompleted):
            found[event.phase] = max(found[event.phase], event.proposals)

    settings = {"budget": {"max_calls": 9400}} | settings
    search.optimize(World(REPORTED["typical"], cases, 0), listeners=[listen], in_flight=in_flight, **settings)

    assert found == widths


def test_each_critic_of_a_wave_sees_as_many_failures_as_a_lone_one_would(monkeypatch):
    world, shown = World(REPORTED["typical"].text_only(), 1000, 0), []
    rewrite = world.rewrite
    monkeypatch.setattr(world, "rewrite", lambda text, cases: shown.append(frozenset(cases)) or rewrite(text, cases))

    search.optimize(world, max_cycles=1, textual_phase={"width": 4, "max_trials": 4}, budget={"max_calls": 9400})

    assert len(set(shown)) == 4 and {len(cases) for cases in shown} == {20}


@pytest.mark.parametrize(("name", "trials", "gate"), [("large effects", 20, 400), ("small effects", 2, 500)])
def test_a_large_gain_on_train_shrinks_a_large_gate_but_never_the_test(name, trials, gate):
    events, settings = [], {"max_cycles": 1, "textual_phase": {"max_trials": trials}, "budget": {"max_calls": 5005}}

    found = search.optimize(World(REPORTED[name].text_only(), 2000, 1), listeners=[events.append], **settings).finding

    assert [event.cases for event in events if type(event) is GateStarted] == [gate]
    assert len(found.test.pairs) == 334


def test_more_listed_candidates_than_the_budget_can_race_are_halved_and_the_last_can_win():
    def target(text, config):
        return "yes" if chance(text) < config.params["skill"] else "no"

    suite = [{"input": f"{n} {chance(n)}", "ground_truth": "yes", "group": str(n)} for n in range(200)]
    candidates = [{"params.skill": 0.3 + n / 1000} for n in range(1, 30)] + [{"params.skill": 0.9}]
    search = {"candidates": candidates, "budget": {"max_calls": 600}}

    result = evaltune.optimize(
        target, cases=suite, metrics=["equality"], params={"skill": 0.3}, search=search, workers=0
    )

    cases = sorted(trial["cases"] for trial in rows(result.folder / "trials.jsonl"))
    assert result.patch == candidates[-1] and len(cases) == 30 and cases[0] == 4 and cases[-1] >= 32


@pytest.mark.parametrize(("cases", "sizes"), [(200, [80, 90, 30]), (800, [360, 300, 140]), (2000, [1000, 600, 400])])
def test_with_no_split_a_smaller_suite_gives_more_to_the_gate_whatever_the_cap(cases, sizes):
    world = World(REPORTED["typical"], cases, 0)
    low, high = (search.splits_of(world, budget={"max_calls": cap}) for cap in (300, 30_000))

    assert low == high and [len(low.train), len(low.validation), len(low.test)] == sizes


def test_runs_that_go_on_from_one_of_format_1_keep_its_split(monkeypatch):
    monkeypatch.setenv("ROUTER_KEY", KEY)
    shutil.copytree(Path(__file__).parents[1] / "killed_run", "old")
    [stored] = Path("old/runs").glob("*/splits.json")
    sizes = {name: len(json.loads(stored.read_text())[name]) for name in ("train", "validation", "test")}

    kept, anew = (evaltune.plan("old/agent.yaml", output_dir=folder).cases for folder in ("old/runs", "new"))

    assert kept == sizes and anew["validation"] > sizes["validation"]
