"""A run from the agent file to its folder, against a router whose true quality is known."""

import json
import re
from collections import Counter

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend

import evaltune
from tests.support.command import cli, rows, run_folders
from tests.support.router import (
    DEMOS,
    FIRST_DRAFT,
    HEAT,
    TEXT,
    TOPICS,
    agent,
    chance,
    router,
    tickets,
    topic_of,
    write_project,
)

ONE_TRIAL = {"max_cycles": 1, "textual_phase": {"max_trials": 1}}


def run(tmp_path, server, cases=120, **settings):
    return evaltune.optimize(write_project(tmp_path, agent(server.url, **settings), cases), workers=0)


def names_by_split(result):
    return json.loads((result.folder / "splits.json").read_text())


def trials(result):
    return rows(result.folder / "trials.jsonl")


def test_the_command_ships_a_proven_gain_through_all_three_phases(tmp_path, server):
    path = write_project(tmp_path, agent(server.url, axes=TEXT | HEAT | DEMOS, budget={"max_calls": 1500}), 240)

    finished = cli("run", path, "--workers", 0, cold=True)

    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith("Improved") and "95% interval" in finished.stdout
    [folder] = run_folders()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["verdict"] == "improved" and summary["run_id"] == folder.name
    assert summary["calls"] == len(server.requests) <= 1500
    assert 0.5 < summary["test"]["low"] < summary["test"]["gain"] <= summary["test"]["high"]
    logged = rows(folder / "trials.jsonl")
    assert [row["trial_id"] for row in logged] == list(range(1, len(logged) + 1))
    assert {row["phase"] for row in logged} == {"numeric", "textual", "demos"}
    best = (folder / "best.yaml").read_text()
    assert best.startswith("# The support desk's router.") and "${ROUTER_KEY}" in best
    assert yaml.safe_load(best)["model"]["temperature"] < 0.3
    assert evaltune.evaluate(folder / "best.yaml", workers=0).loss < 0.15
    assert not (folder / "candidate.yaml").exists()


def test_no_held_out_case_reaches_a_proposer_or_a_demo(tmp_path, server):
    result = run(tmp_path, server, 60, axes=TEXT | DEMOS)

    splits = names_by_split(result)
    marks = {row["name"]: row["input"].split()[1] for row in tickets(60)}
    shown = [r.text for r in server.requests if r.role != "agent"]
    demos = [turn for r in server.of_role("agent") for turn in r.turns[:-1]]
    assert any(marks[name] in text for name in splits["train"] for text in shown)
    assert any(marks[name] in text for name in splits["train"] for text in demos)
    for name in splits["validation"] + splits["test"]:
        assert not any(marks[name] in text for text in {*shown, *demos})


def test_an_input_that_appears_twice_stays_in_one_split(tmp_path, server):
    copies = [row | {"name": row["name"] + "-again", "input": row["input"].upper() + " "} for row in tickets(60)]
    server.handler = lambda request: router(request) if "Ticket" in request.input or request.role != "agent" else "x"

    splits = names_by_split(run(tmp_path, server, tickets(60) + copies, **ONE_TRIAL))

    for split in ("train", "validation", "test"):
        assert set(Counter(name.removesuffix("-again") for name in splits[split]).values()) == {2}


def test_split_files_are_used_as_given_and_shared_cases_stay_held_out(tmp_path, server):
    cases = tickets(120)
    parts = {"train": cases[:61], "validation": cases[60:100], "test": cases[100:]}
    for name, part in parts.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(part))
    described = agent(server.url, split={name: f"{name}.json" for name in parts}, **ONE_TRIAL)
    del described["test_cases_file"]

    splits = names_by_split(evaltune.optimize(write_project(tmp_path, described), workers=0))

    assert [len(splits[name]) for name in parts] == [60, 40, 20]
    assert set(splits["test"]) == {row["name"] for row in parts["test"]}


def test_when_nothing_helps_best_yaml_is_the_original_to_the_byte(tmp_path, server):
    server.handler = lambda request: router(request) if request.role != "agent" else "billing"

    result = run(tmp_path, server, axes=TEXT | HEAT)

    assert result.verdict == "unchanged" and result.summary["stop_reason"] == "no_move"
    assert result.best.read_bytes() == (tmp_path / "agent.yaml").read_bytes()
    first_tries = {str(row["patch"]): row["cases"] for row in reversed(trials(result))}
    assert max(first_tries.values()) <= 32


def test_a_lucky_score_never_becomes_the_bar(tmp_path, server):
    """Fifty rewrites of a coin-flip agent change nothing, and the next one is a real gain."""
    numbers = iter(range(1000))

    def coin_flip(request):
        if request.role == "critic":
            return {"gradient": "Try again.", "done": False}
        if request.role == "applier":
            return {"new_text": "Good." if (n := next(numbers)) == 50 else f"Draft {n}.", "summary": "new"}
        skill = 0.85 if request.system == "Good." else 0.5
        return topic_of(request.input) if chance(request.system, request.input) < skill else "other"

    server.handler = coin_flip
    result = run(tmp_path, server, 160, textual_phase={"max_trials": 51, "patience": 51}, max_cycles=1)

    assert result.patch == {"instructions.inline": "Good."}


def test_a_setting_that_makes_hard_cases_fail_loses(tmp_path, server):
    def cut_short(request):
        hard = topic_of(request.input) in TOPICS[:3]
        if hard and request.body["max_tokens"] < 30:
            return ""
        return topic_of(request.input) if not hard or chance(request.input) < 0.5 else "other"

    server.handler = cut_short
    axis = {"path": "model.max_tokens", "type": "categorical", "range": [8, 16, 64]}
    result = run(tmp_path, server, 60, axes={"numeric": [axis]})

    assert result.verdict == "unchanged"
    assert all(row["gain"] < 0 and row["failed"] for row in trials(result))


def test_each_cycle_samples_new_points_into_the_one_study(tmp_path, server):
    limits = {"numeric_phase": {"max_trials": 10, "patience": 10}, "textual_phase": {"max_trials": 1}}
    result = run(tmp_path, server, 48, axes=TEXT | HEAT, max_cycles=3, **limits)

    numeric = [row for row in trials(result) if row["phase"] == "numeric"]
    assert Counter(row["cycle"] for row in numeric) == {0: 10, 1: 10, 2: 10}
    assert len({row["params"]["model.temperature"] for row in numeric}) >= 27
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(result.folder / "optuna.journal")))
    [name] = optuna.get_all_study_names(storage)
    states = [trial.state.name for trial in optuna.load_study(study_name=name, storage=storage).trials]
    assert len(states) == 33 and set(states) == {"COMPLETE", "PRUNED"}


def test_no_point_of_a_small_space_is_tried_twice(tmp_path, server):
    axis = {"path": "model.temperature", "type": "float", "range": [0.1, 1.0], "step": 0.2}
    result = run(tmp_path, server, 48, axes={"numeric": [axis]}, numeric_phase={"max_trials": 30})

    assert sorted(row["params"]["model.temperature"] for row in trials(result)) == [0.1, 0.3, 0.5, 0.7]


def test_patience_ends_a_phase(tmp_path, server):
    server.handler = lambda request: "billing"
    assert len(trials(run(tmp_path, server, axes=HEAT, numeric_phase={"max_trials": 20, "patience": 3}))) == 3


def test_target_loss_stops_the_search_at_a_proven_look(tmp_path, server):
    result = run(tmp_path, server, 240, textual_phase={"max_trials": 1}, max_cycles=9, target_loss=0.6)

    assert (result.verdict, result.summary["stop_reason"]) == ("improved", "target_loss")
    assert result.summary["losses"]["validation"]["lead"] <= 0.6 and len(trials(result)) < 4
    looks = [event for event in rows(result.folder / "events.jsonl") if event["event"] == "gate"]
    assert sum(look["alpha"] for look in looks) <= 0.025


def test_plateau_counts_phases_without_progress(tmp_path, server):
    server.handler = lambda request: router(request) if request.role != "agent" else "billing"
    result = run(tmp_path, server, axes=TEXT | HEAT | DEMOS, plateau=2)

    assert result.summary["stop_reason"] == "plateau"
    assert {row["phase"] for row in trials(result)} == {"numeric", "textual"}


def test_a_small_suite_is_warned_first_and_gets_an_unproven_candidate(tmp_path, server):
    finished = cli("run", write_project(tmp_path, agent(server.url), 12), "--workers", 0)

    assert finished.stderr.index("This suite is small") < finished.stderr.index("Baseline")
    [folder] = run_folders()
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["verdict"] == "unproven" and summary["cases_to_settle"] > 12
    assert (folder / "best.yaml").read_bytes() == (tmp_path / "agent.yaml").read_bytes()
    assert yaml.safe_load((folder / "candidate.yaml").read_text())["instructions"]["inline"] != FIRST_DRAFT


def test_a_lead_that_only_fits_train_is_quarantined(tmp_path, server):
    def memorising(request):
        if request.role == "critic":
            return {"gradient": " ".join(re.findall(r"<\d+>", request.input)), "done": False}
        if request.role == "applier":
            return router(request)
        return topic_of(request.input) if request.input.split()[1] in request.system else "other"

    server.handler = memorising
    result = run(tmp_path, server)

    assert result.verdict == "unproven" and result.summary["quarantined"]
    assert result.summary["train_test_gap"] > 0.5 and "overfitted" in str(result)


def test_more_failures_reject_a_lead_whatever_it_gains(tmp_path, server):
    def right_or_silent(request):
        if request.role != "agent" or request.system == FIRST_DRAFT:
            return router(request)
        return "" if topic_of(request.input) == "billing" else topic_of(request.input)

    server.handler = right_or_silent
    result = run(tmp_path, server, 120)

    assert result.verdict == "unproven" and result.summary["validation"]["gain"] > 0.3
    assert "failed_cases" in str(result) and result.summary["cases_to_settle"] is None


def test_the_raw_rule_scores_every_case_and_says_that_nothing_was_proved(tmp_path, server):
    result = run(tmp_path, server, 30, acceptance={"rule": "raw"})

    assert result.verdict == "improved" and "Nothing was proved" in str(result)
    assert {row["cases"] for row in trials(result)} == {30}
    assert names_by_split(result)["validation"] == [] and result.summary["test"]["cases"] == 0


@pytest.mark.parametrize("budget", [{"max_calls": 900}, {}])
def test_a_larger_suite_does_not_make_a_run_dearer(tmp_path, server, budget):
    search = {"budget": budget, "max_cycles": 1, "textual_phase": {"max_trials": 2, "width": 1}}
    calls = [run(tmp_path / str(size), server, size, **search).summary["calls"] for size in (1500, 6000)]

    assert calls[1] <= 1.1 * calls[0]


def test_init_writes_a_project_that_loads_and_replaces_nothing(tmp_path, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    server.handler = lambda request: "an answer"

    assert cli("init", "project").returncode == 0
    assert evaltune.evaluate("project/agent.yaml", workers=0).cases >= 30
    again = cli("init", "project")
    assert again.returncode == 2 and "agent.yaml" in again.stderr


def test_rare_failures_are_found_and_mended(tmp_path, server):
    cases = [
        {"input": f"Ticket <{n}> is about {topic}.", "ground_truth": topic}
        for n, topic in enumerate(["billing"] * 1940 + ["refund"] * 60)
    ]
    cold = agent(server.url, budget={"max_calls": 2400})
    cold["model"]["temperature"] = 0

    result = evaltune.optimize(write_project(tmp_path, cold, cases), workers=0)

    assert result.verdict == "improved" and "Rule for refund" in result.patch["instructions.inline"]


def test_a_plainly_bad_candidate_costs_two_dozen_answers_however_large_the_budget(tmp_path, server):
    bad = [{"instructions.inline": "Route the ticket."}]
    knowing = {"instructions": {"inline": f"{FIRST_DRAFT} Rule for shipping. Rule for refund."}}

    result = run(tmp_path, server, 1200, top=knowing, axes={}, candidates=bad, budget={"max_calls": 50_000})

    [trial] = rows(result.folder / "trials.jsonl")
    assert trial["outcome"] == "dropped" and trial["cases"] <= 24
