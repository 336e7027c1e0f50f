"""A gain overall must not hide a label or a tag that has collapsed."""

import json

import pytest

import evaltune
from tests.support.judges import GEVAL, verdicts
from tests.support.router import chance

COMMON = ("billing", "login", "shipping", "refund")


def tickets(count=400, every=16, truth=str, **fields):
    """One in `every` is about fraud."""
    labels = ["fraud" if number % every == 0 else COMMON[number % 7 % 4] for number in range(count)]
    return [
        {"input": f"{number} {label}", "ground_truth": truth(label), "group": f"g{number}"}
        | {key: value(number, label) for key, value in fields.items()}
        for number, label in enumerate(labels)
    ]


def route(text, skill, fraud):
    """Is right with a chance of `skill`, or on fraud with one of `fraud`."""
    label = text.split()[1]
    if chance(text) < (fraud if label == "fraud" else skill):
        return label
    return COMMON[(COMMON.index(label) + 1) % 4] if label in COMMON else COMMON[0]


def compare(before, after, cases, metrics=("equality",), **keywords):
    return evaltune.compare(before, after, cases=cases, metrics=list(metrics), workers=0, **keywords)


def red(guards):
    return [guard["name"] for guard in guards if guard["red"]]


def grader(context):
    return context.agent_response == context.ground_truth.upper()[::-1]


def judge(prompt):
    return verdicts(prompt, lambda shown, _: {"reason": "", "score": 9 * (shown["expected"] in shown["answer"])})


FIELD = {"type": "standard", "metric": "equality", "response_path": "topic"}
CONTAINS = {"type": "standard", "metric": "contains"}
# The metric, and how the agent words a label.
METRICS = {
    "equality": ({"metrics": ["equality"]}, str),
    "contains": ({"metrics": [CONTAINS]}, "This is about {}, I think.".format),
    "field": ({"metrics": [FIELD]}, lambda label: json.dumps({"topic": label, "note": "not about sales"})),
    "grader": ({"metrics": [grader]}, lambda label: label.upper()[::-1]),
    "judge": ({"metrics": [GEVAL], "judge": judge}, "Send it to {}.".format),
}


@pytest.mark.parametrize(("settings", "worded"), METRICS.values(), ids=METRICS)
def test_a_lost_label_is_red_under_any_metric(settings, worded):
    cases = tickets(96, every=8)
    if FIELD in settings["metrics"]:
        cases = [case | {"ground_truth": {"topic": case["ground_truth"], "id": case["group"]}} for case in cases]

    result = compare(
        lambda input: worded(route(input, 0.5, 1)), lambda input: worded(route(input, 1, 0)), cases, **settings
    )

    assert result.gain > 0.2 and result.verdict == "worse"
    (guard,) = (guard for guard in result.guards if guard["red"])
    assert (guard["name"], guard["after"]) == ("label:fraud", 0) and guard["before"] > 0.9


@pytest.mark.parametrize(("settings", "worded"), METRICS.values(), ids=METRICS)
def test_a_label_that_the_first_draft_overused_may_lose_recall(settings, worded):
    def tuned(input):
        number, label = input.split()
        return worded("login" if label == "fraud" and int(number) % 32 else label)

    assert compare(lambda input: worded("fraud"), tuned, tickets(128, every=8), **settings).verdict == "better"


def test_a_label_collapses_also_by_being_given_to_everything():
    def eager(input):
        return "fraud" if chance(input) < 0.35 else input.split()[1]

    assert red(compare(lambda input: route(input, 0.3, 1), eager, tickets()).guards) == ["label:fraud"]


def test_a_lost_tag_is_red():
    cases = tickets(200, tags=lambda number, _: ["vip"] if number % 20 == 1 else ["plain"])

    def tuned(input):
        return "other" if int(input.split()[0]) % 20 == 1 else input.split()[1]

    assert red(compare(lambda input: route(input, 0.8, 1), tuned, cases).guards) == ["tag:vip"]


def test_a_label_that_is_lost_in_one_turn_of_a_conversation_is_red():
    cases = [{"turns": [case, {"input": "1 login", "ground_truth": "login"}]} for case in tickets(96, every=8)]
    cases = [{"group": case["turns"][0].pop("group")} | case for case in cases]
    result = compare(lambda input: route(input, 0.9, 1), lambda input: route(input, 1, 0), cases)
    assert red(result.guards) == ["label:fraud"]


def test_a_little_on_one_label_may_be_traded_for_much_on_others():
    result = compare(lambda input: route(input, 0.6, 1), lambda input: route(input, 0.95, 0.6), tickets(every=8))
    assert result.verdict == "better"


def test_tiny_labels_and_tags_neither_turn_red_nor_hide_a_collapse():
    rare = [{"input": f"{n} rare{n // 2}", "ground_truth": f"rare{n // 2}", "tags": [f"t{n}"]} for n in range(300)]

    def agent(side, fraud):
        def answer(input):
            label = input.split()[1]
            return label if chance(side, input) < (fraud if label == "fraud" else 0.7) else "other"

        return answer

    assert red(compare(agent("a", 1), agent("b", 0), tickets(128) + rare).guards) == ["label:fraud"]


def test_cases_of_one_cluster_and_repeats_are_one_piece_of_evidence():
    cases = tickets(200, group=lambda number, label: "ring" if label == "fraud" else f"g{number}")
    sides = (lambda input: route(input, 0.6, 1)), (lambda input: route(input, 0.95, 0))
    assert compare(*sides, cases, search={"acceptance": {"repeats": 2}}).verdict == "better"


def target(input, config):
    answer = route(input, config.params["skill"], config.params["fraud"])
    return {"output": answer, "usage": {"usd": config.params["price"]}}


def optimize(*candidates, cases=None, on_event=None, **search):
    patches = [{f"params.{key}": value for key, value in candidate.items()} for candidate in candidates]
    return evaltune.optimize(
        target,
        cases=cases or tickets(1000),
        metrics=["equality"],
        params={"skill": 0.6, "fraud": 1, "price": 0.01},
        search={"candidates": patches, "seed": 7} | search,
        workers=0,
        on_event=on_event,
    )


@pytest.mark.parametrize("calls", [300, 1500])
def test_a_run_does_not_ship_a_collapse_and_names_it(calls):
    events = []
    result = optimize({"skill": 0.95, "fraud": 0}, budget={"max_calls": calls}, on_event=events.append)

    assert result.verdict == "unproven" and red(result.summary["validation"]["guards"]) == ["label:fraud"]
    assert "label:fraud" in str(result)
    assert any("label:fraud" in event.data["message"] for event in events if event.name == "notice")


def test_the_race_keeps_a_lead_that_can_ship():
    result = optimize({"skill": 0.85}, {"skill": 1, "fraud": 0}, budget={"max_calls": 1500})
    assert result.patch == {"params.skill": 0.85}


def test_the_gate_runs_more_cases_of_a_label_that_its_sample_barely_has():
    train = [case for case in tickets(400) if case["ground_truth"] != "fraud"]
    held_out = [case | {"input": f"9{case['input']}", "group": f"h{case['group']}"} for case in tickets(600, every=30)]
    for name, cases in {"train": train, "validation": held_out[:400], "test": held_out[400:]}.items():
        with open(f"{name}.jsonl", "w") as file:
            file.writelines(json.dumps(case) + "\n" for case in cases)
    split = {name: f"{name}.jsonl" for name in ("train", "validation", "test")}
    search = {"candidates": [{"params.skill": 1, "params.fraud": 0}], "split": split, "budget": {"max_calls": 600}}
    params = {"skill": 0.6, "fraud": 1, "price": 0}

    result = evaltune.optimize(target, metrics=["equality"], params=params, search=search, workers=0)

    assert result.verdict == "unproven" and result.summary["validation"]["cases"] <= 90
    assert red(result.summary["validation"]["guards"]) == ["label:fraud"]


def test_a_saving_does_not_ship_with_a_collapse():
    cuts = {"price": 0.005}, {"price": 0.001, "fraud": 0}
    result = optimize(*cuts, goal="cost", tolerance=0.2, budget={"max_calls": 800})
    assert result.patch == {"params.price": 0.005}


def test_the_raw_rule_has_no_guards():
    assert optimize({"skill": 0.95, "fraud": 0}, cases=tickets(160), acceptance={"rule": "raw"}).patch
