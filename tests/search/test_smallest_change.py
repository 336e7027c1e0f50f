"""What does not pay on train is taken back before the gate."""

import pytest

import evaltune
from benchmarks import smallest_change
from tests.support.command import rows
from tests.support.router import FIRST_DRAFT, HEAT, TEXT, TOPICS, agent, chance, router, text_of, write_project

RULES = FIRST_DRAFT + "".join(f" Rule for {topic}." for topic in TOPICS[2:])
PADDING = " Take a deep breath."


def tune_knobs(skill, cases=150, **search):
    """`skill` takes the knobs, which start at 0, and gives the share of cases that pass."""

    def target(text, config):
        return "yes" if int(text.split()[0]) % 50 < 50 * skill(**config.params) else "no"

    suite = [{"input": f"{n} {chance(n)}", "ground_truth": "yes", "group": str(n)} for n in range(cases)]
    axes = {"numeric": [{"path": f"params.{name}", "type": "float", "range": [0, 1]} for name in "ab"]}
    search = {"axes": axes, "max_cycles": 1, "numeric_phase": {"max_trials": 6}} | search
    return evaltune.optimize(
        target, cases=suite, metrics=["equality"], params={"a": 0, "b": 0}, search=search, workers=0
    )


@pytest.mark.parametrize(
    ("skill", "kept"),
    [
        (lambda a, b: 0.3 + 0.6 * a, [{"params.a"}]),
        (lambda a, b: 0.3 + 0.5 * a + 0.1 * (b > 0), [{"params.a", "params.b"}]),
        (lambda a, b: 0.3 + 0.5 * (a > 0 and b > 0), [{"params.a", "params.b"}]),
        (lambda a, b: 0.3 + 0.5 * (a > 0 or b > 0), [{"params.a"}, {"params.b"}]),
    ],
    ids=["one is idle", "one helps a little", "both are needed", "either will do"],
)
def test_only_the_knobs_that_pay_ship(skill, kept):
    result = tune_knobs(skill)

    assert result.verdict == "improved" and set(result.patch) in kept


def test_a_patch_of_the_users_own_ships_whole():
    patch = {"params.a": 1.0, "params.b": 0.5}

    assert tune_knobs(lambda a, b: 0.3 + 0.6 * a, candidates=[patch]).patch == patch


def test_a_knob_with_no_effect_seldom_ships_on_a_noisy_agent():
    row = smallest_change.ROWS["a knob worth 22 points"]
    idle, gains = zip(*(smallest_change.ships(*row, 1500, seed) for seed in range(12)), strict=True)

    assert sum(idle) <= 3 and sum(gains) / 12 > 0.18


def test_a_knob_with_no_effect_mostly_goes_beside_a_better_text_too():
    idle, _ = zip(
        *(smallest_change.ships(*smallest_change.ROWS["a text alone"], 1500, seed) for seed in range(12)), strict=True
    )

    assert sum(idle) <= 5


def padding(request):
    reply = router(request)
    if request.role == "applier" and text_of(request) == FIRST_DRAFT:
        reply["new_text"] += PADDING
    return reply


def test_a_sentence_and_a_knob_that_do_nothing_are_taken_back_on_train_cases(server, tmp_path):
    server.handler, events = padding, []
    idle = {"numeric": [{"path": "model.max_tokens", "type": "int", "range": [70, 90]}, *HEAT["numeric"]]}
    file = agent(server.url, axes=TEXT | idle, max_cycles=1, numeric_phase={"max_trials": 4})

    result = evaltune.optimize(write_project(tmp_path, file, 72), workers=0, on_event=events.append)

    lead = [trial for trial in rows(result.folder / "trials.jsonl") if trial["accepted"]][-1]["patch"]
    assert "model.max_tokens" in lead and PADDING in lead["instructions.inline"]
    assert set(result.patch) == {"model.temperature", "instructions.inline"}
    assert result.patch["instructions.inline"] == lead["instructions.inline"].replace(PADDING, "")
    said = [event.message for event in events if event.name == "notice" and "Taken back" in event.message]
    assert "model.max_tokens" in said[0] and "1 edit of instructions.inline" in said[1]
    assert result.summary["cost_by"]["phase"]["trim"]["calls"] > 0


def test_a_clearly_shorter_text_that_scores_the_same_takes_the_lead(server, tmp_path):
    def respond(request):
        if request.role == "critic":
            return {"gradient": "Mend it.", "done": text_of(request) == RULES}
        if request.role == "applier":
            return {"new_text": RULES + PADDING * 9 * (text_of(request) == FIRST_DRAFT), "summary": "Rules."}
        return router(request)

    server.handler = respond
    result = evaltune.optimize(write_project(tmp_path, agent(server.url, max_cycles=1), 60), workers=0)

    assert [trial["outcome"] for trial in rows(result.folder / "trials.jsonl")] == ["lead", "lead"]
    assert result.patch == {"instructions.inline": RULES}
