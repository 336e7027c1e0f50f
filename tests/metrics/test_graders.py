"""The user's Python graders."""

import json

import pytest

import evaltune
from evaltune.errors import InputError
from tests.support.command import run_folders
from tests.support.own_code import LEVEL, lines, project, write

GRADER = {"type": "code", "grader": "graders.mine:grade"}
SHORT = {"axes": LEVEL, "max_cycles": 1, "numeric_phase": {"max_trials": 1}}


def graded(grader, **keys):
    write({"graders/mine.py": grader})
    return evaltune.evaluate(project(metrics=[GRADER], **{"cases": 4} | keys), workers=0)


def test_a_holodeck_grader_gets_its_whole_context_without_holodeck():
    agent = """
        def answer(input, config):
            call = {"function": {"name": "search", "arguments": '{"q": "é"}'}, "result": "é"}
            return {"answer": "it", "tool_calls": [call], "retrieved": [f"about {input}"]}
    """
    grader = """
        import dataclasses, json
        from holodeck.lib.test_runner.code_grader import GraderContext, GraderResult
        def grade(ctx: GraderContext) -> GraderResult:
            assert isinstance(ctx, GraderContext) and ctx.tool_invocations[0].name == "search"
            with open("seen.log", "a") as file:
                print(json.dumps(dataclasses.asdict(ctx)), file=file)
            return GraderResult(score=0.25, passed=False, reason="meh", details={"x": object()})
    """
    turns = [{"input": "a"}, {"input": "b", "ground_truth": "c", "turn_config": {"k": 1}}]
    assert graded(grader, code=agent, cases=[{"name": "talk", "turns": turns}]).metrics == {"grade": 0.25}
    tool = {"name": "search", "args": {"q": "é"}, "result": "é", "bytes": 2, "duration_ms": 0, "error": None}
    assert json.loads(lines("seen.log")[1]) == {
        "turn_input": "b",
        "agent_response": "it",
        "ground_truth": "c",
        "tool_invocations": [tool],
        "retrieval_context": ["about a", "about b"],
        "turn_index": 1,
        "test_case_name": "talk",
        "turn_config": {"k": 1},
        "inputs": {},
        "history": [],
        "any_of": [],
    }


@pytest.mark.parametrize(
    ("grader", "score"),
    [
        ("def grade(ctx): return True", 1),
        ("async def grade(ctx): return 0.5", 0.5),
        ("def grade(ctx): return 1.0000000000000002", 1),
        ("def grade(ctx): return {'score': 0.75, 'reason': 'fair'}", 0.75),
        ("def grade(ctx): return {'passed': False}", 0),
        ("import numpy\ndef grade(ctx): return numpy.bool_(True)", 1),
        ("def grade(expected, output): return (expected, output) == ('yes', 'no')", 0.75),
    ],
)
def test_what_a_grader_may_return(grader, score):
    result = graded(grader)
    assert (result.metrics, result.failed, result.calls) == ({"grade": score}, 0, 4)


@pytest.mark.parametrize("value", ["7", "-0.1", "float('nan')", "None", "'1'", "{'score': 2}", "{'ok': 1}"])
def test_anything_else_is_an_error_that_names_the_case(value):
    with pytest.raises(InputError, match=r"graders.mine:grade returned .* for case 'n2'.*from 0 to 1"):
        graded(f"def grade(ctx): return {value} if ctx.turn_input == '2' else 1")


@pytest.mark.parametrize("act", ["1 / 0", "os._exit(1)"])
def test_a_grader_that_fails_on_one_answer_scores_it_zero(act):
    result = graded(f"import os\ndef grade(ctx): return {act} if ctx.turn_input == '2' else 1")
    assert (result.loss, result.failed, list(result.failures)) == (0.25, 1, ["grader"])


@pytest.mark.parametrize("mistake", ["ctx.response", "jsno.loads(ctx.agent_response)"])
def test_a_mistake_that_no_answer_can_cause_stops_the_run(mistake):
    with pytest.raises(InputError, match=r"mine.py, line 1"):
        graded(f"def grade(ctx): return {mistake}")


@pytest.mark.parametrize("grader", ["import not_installed", "def other(ctx): ...", "def grade(a, b): ..."])
def test_a_grader_that_cannot_be_called_is_found_before_any_spending(grader):
    write({"graders/mine.py": grader})
    code = "def answer(input, config): open('calls.log', 'a').write('x')"
    with pytest.raises(InputError, match=r"grader graders.mine:grade"):
        evaltune.optimize(project(code, metrics=[GRADER], search=SHORT), workers=0)
    assert not lines("calls.log") and not run_folders()


def test_editing_what_a_grader_imports_starts_a_new_run_and_says_so():
    grader = "from .rules import WORD\ndef grade(ctx): return ctx.agent_response == WORD"
    write({"graders/mine.py": grader, "graders/rules.py": "WORD = 'yes'"})
    path, events = project(metrics=[GRADER], cases=20, search=SHORT), []
    first = evaltune.optimize(path, workers=0)
    write({"graders/unused.py": "", "notes.txt": ""})
    assert evaltune.optimize(path, workers=0).folder == first.folder
    write({"graders/rules.py": "WORD = 'no'"})
    assert evaltune.optimize(path, workers=0, on_event=events.append).folder != first.folder
    assert "changed: code" in str(events)
