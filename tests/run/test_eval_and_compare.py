"""`eval` and `compare` give no verdict from cases that an agent was tuned on, or from answers that never came."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import evaltune
from evaltune.errors import EvaltuneError, InputError
from tests.support import router
from tests.support.command import cli
from tests.support.evals import evaluate, optimize, project
from tests.support.server import Fail

COUNT = 60


def memorizing(request):
    """The Applier learns the train cases by heart, which helps on no other."""
    if request.role == "critic":
        return {"gradient": "Learn them.", "done": False}
    if request.role == "applier":
        [path] = Path().glob("**/splits.json")
        known = " ".join(f"<{name[1:]}>" for name in json.loads(path.read_text())["train"])
        return {"new_text": f"Route the ticket. Known: {known}", "summary": "Learned."}
    return router.topic_of(request.input) if request.input.split()[1] in request.system else "other"


def splits_of(folder):
    return json.loads((folder / "splits.json").read_text())


def compare(a, b, **keywords):
    return evaltune.compare(a, b, workers=0, **keywords)


@pytest.fixture
def overfitted(server):
    server.handler = memorizing
    result = optimize(server.url, COUNT, max_cycles=1, textual_phase={"max_trials": 1})
    assert result.verdict == "unproven"
    return result.folder


def test_an_unproven_lead_is_not_better_by_the_cases_that_it_was_tuned_on(overfitted):
    train, lead = len(splits_of(overfitted)["train"]), overfitted / "candidate.yaml"
    found = json.loads(cli("compare", "agent.yaml", lead, "--json", "--workers", 0).stdout)
    assert (found["verdict"], found["cases"]) == ("same", COUNT - train)
    assert (found["left_out"], found["tuned_in"]) == (train, [str(overfitted)])
    other_way = compare(lead, "agent.yaml", output_dir="elsewhere")
    assert other_way.verdict == "same" and f"{train} cases were left out" in str(other_way)
    assert compare("agent.yaml", overfitted / "best.yaml").cases == COUNT


def test_a_copy_an_applied_file_and_an_edit_of_it_are_recognised(overfitted):
    held_out = COUNT - len(splits_of(overfitted)["train"])
    shutil.copy("agent.yaml", "old.yaml")
    shutil.copy(overfitted / "candidate.yaml", "copy.yaml")
    evaltune.apply(overfitted, candidate=True)
    Path("edited.yaml").write_text(Path("agent.yaml").read_text().replace("Route the ticket.", "Be kind."))
    for name in ("copy.yaml", "agent.yaml", "edited.yaml"):
        assert compare("old.yaml", name).cases == held_out
    Path("own.yaml").write_text(Path("old.yaml").read_text().replace("Route the ticket.", "Be kind."))
    assert compare("old.yaml", "own.yaml").cases == COUNT


def test_a_new_case_in_the_cluster_of_a_train_case_is_left_out(overfitted):
    train, cases = splits_of(overfitted)["train"], router.tickets(COUNT)
    sibling = next(case for case in cases if case["name"] == train[0])
    sibling["group"] = "g"
    cases.append({"name": "new", "input": "Please, it is about sales.", "ground_truth": "sales", "group": "g"})
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    assert compare("agent.yaml", overfitted / "candidate.yaml").cases == COUNT - len(train)


def test_a_case_is_known_by_its_input_and_not_by_its_name(overfitted):
    def compared_on(cases):
        Path("cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
        return compare("agent.yaml", overfitted / "candidate.yaml").cases

    train, cases = splits_of(overfitted)["train"], router.tickets(COUNT)
    assert compared_on([case | {"name": f"renamed {case['name']}"} for case in cases]) == COUNT - len(train)
    edited = [case | {"input": "Say, it is about sales."} if case["name"] == train[0] else case for case in cases]
    assert compared_on(edited) == COUNT - len(train)
    others = [new | {"name": old["name"]} for old, new in zip(cases, router.tickets(2 * COUNT)[COUNT:], strict=True)]
    assert compared_on(others) == COUNT


def test_eval_says_how_many_cases_the_agent_was_tuned_on(overfitted):
    train = len(splits_of(overfitted)["train"])
    result = evaltune.evaluate(overfitted / "candidate.yaml", workers=0)
    assert f"tuned on {train} of these cases" in str(result)
    assert (result.cases, result.loss, result.held_out_loss) == (COUNT, 1 - train / COUNT, 1)
    assert "tuned" not in str(evaltune.evaluate("agent.yaml", workers=0))


def test_a_lead_that_the_gate_chose_is_compared_on_test_alone_also_after_a_second_run(server):
    first = optimize(server.url, 60, max_cycles=1)
    result = compare("agent.yaml", first.best)
    assert (result.verdict, result.cases) == ("better", len(splits_of(first.folder)["test"]))

    server.handler = lambda request: router.topic_of(request.input) if request.system == "Think." else "other"
    Path("second.yaml").write_text(first.best.read_text())
    file = yaml.safe_load(Path("second.yaml").read_text())
    file["evaluations"]["optimizer"] = {"candidates": [{"instructions.inline": "Think."}], "seed": 8}
    Path("second.yaml").write_text(yaml.safe_dump(file))
    second = evaltune.optimize("second.yaml", workers=0)
    both = set(splits_of(first.folder)["test"]) & set(splits_of(second.folder)["test"])
    assert evaltune.evaluate(second.best, workers=0).tuned_on == 60 - len(both)


def test_a_sweeps_winner_was_chosen_on_validation(server):
    project(server.url, COUNT, axes={})
    sweep = evaltune.sweep({"agents": ["agent.yaml"], "matrix": {"model.temperature": [0.0, 1.0]}}, workers=0)
    [winner] = sweep.winners
    shutil.copy(winner / "best.yaml", "copy.yaml")
    for b in (winner / "best.yaml", "copy.yaml"):
        assert compare("agent.yaml", b).cases == COUNT - len(splits_of(winner)["validation"])


def test_the_raw_rule_leaves_no_case(server):
    result = optimize(server.url, 24, max_cycles=1, acceptance={"rule": "raw"})
    server.requests.clear()
    with pytest.raises(InputError, match=r"no case is left.*Give A new cases"):
        compare("agent.yaml", result.best)
    assert not server.requests


def test_settings_tuned_from_python_are_recognised():
    def answer(input, config):
        return "yes" if config.params["wise"] else "no"

    given = {
        "cases": [(f"number {n}", "yes") for n in range(COUNT)],
        "metrics": ["equality"],
        "params": {"wise": False},
    }
    result = evaltune.optimize(answer, search={"candidates": [{"params.wise": True}]}, **given)
    assert evaltune.compare(answer, (answer, result.config), **given).cases == len(splits_of(result.folder)["test"])


def test_cases_that_stand_in_the_demos_or_the_instructions_are_left_out(server):
    *shown, pasted = ({"input": case["input"], "output": case["ground_truth"]} for case in router.tickets(5))
    a = project(server.url, 24).rename("a.yaml")
    b = project(server.url, 24, top={"demos": shown, "instructions": {"inline": f"For example: {pasted}"}})
    result = compare(a, b)
    assert result.cases == 19 and "5 cases were left out" in str(result)


def test_an_eval_whose_every_request_is_rejected_fails_early_and_asks_again_next_time(server):
    server.handler = lambda request: Fail(400, "max_tokens is too large")
    done = cli("eval", project(server.url, 240), "--workers", 0)
    assert (done.returncode, done.stdout) == (2, "") and "max_tokens is too large" in done.stderr
    assert len(server.requests) < 150
    server.handler = router.router
    assert evaluate(server.url, 240).failed == 0


def test_a_file_that_starts_with_its_rejected_cases_is_scored(server):
    def handler(request):
        return Fail(400, "too long") if int(request.input.split()[1].strip("<>")) < 60 else router.router(request)

    server.handler = handler
    assert evaluate(server.url, 100).failed == 60


@pytest.mark.parametrize("side", ["A", "B"])
def test_compare_names_the_side_whose_every_request_is_rejected(server, side):
    server.handler = lambda request: Fail(400, "no such thing") if request.system == side else router.router(request)
    a, b = (project(server.url, 600, top={"instructions": {"inline": name}}).rename(f"{name}.yaml") for name in "AB")
    with pytest.raises(InputError, match=f"agent {side} was rejected.*no such thing"):
        compare(a, b)
    assert len(server.requests) < 300


@pytest.mark.parametrize("count", [3, 2000])
def test_a_grader_that_always_raises_fails_eval_and_compare(count):
    def answer(input):
        return "yes"

    def grade(output, expected):
        return output.strp() == expected

    given, calls = {"cases": [(f"number {n}", "yes") for n in range(count)], "metrics": [grade]}, []
    with pytest.raises(EvaltuneError, match="strp"):
        evaltune.evaluate(answer, on_event=lambda event: calls.append(event.name == "rollout"), **given)
    with pytest.raises(EvaltuneError, match="strp"):
        evaltune.compare(answer, answer, **given)
    assert sum(calls) < 200


@pytest.mark.parametrize(("reuse", "paid"), [(False, 2 * COUNT), (True, COUNT)])
def test_compare_asks_the_base_again_beside_a_new_agent_unless_told_to_reuse(server, reuse, paid):
    def with_prompt(name, text):
        agent = router.agent(server.url, top={"instructions": {"inline": text}})
        return router.write_project(Path(), agent, COUNT, f"{name}.yaml")

    base = with_prompt("base", "Rule for billing.")
    compare(base, with_prompt("first", "Rule for login."), reuse=reuse)
    server.requests.clear()

    compare(base, with_prompt("second", "Rule for sales."), reuse=reuse)

    assert len(server.requests) == paid
