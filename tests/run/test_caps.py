"""A cap holds until the user gives another, over interrupts, edits and resumes."""

import itertools
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import evaltune
from evaltune.errors import EvaltuneError, InputError, RunStoppedError
from tests.support.metered import learner
from tests.support.router import agent, write_project
from tests.support.server import Fail, ModelServer

# One call at a time, so that a stop comes at a known call.
ALONE = {"execution": {"parallel_test_cases": 1}}


def improving(request):
    return learner(request, gain=0.12)


def write(server, folder=Path(), cases=600, **search):
    server.handler = improving
    return write_project(folder, agent(server.url, top=ALONE, textual_phase={"patience": 12}, **search), cases)


def interrupted(server, calls, command):
    """A refused key stops it as Ctrl-C would."""
    last = len(server.answered) + calls
    server.handler = lambda request: improving(request) if len(server.answered) < last else Fail(401)
    try:
        command()
    except RunStoppedError:
        return True
    finally:
        server.handler = improving
    return False


def edit(path, change):
    content = yaml.safe_load(path.read_text())
    change(content)
    path.write_text(yaml.safe_dump(content))


@pytest.mark.parametrize("written", [{}, {"max_calls": 500}], ids=["no cap in the file", "a higher one"])
def test_no_flag_never_raises_a_cap(server, written):
    path, events = write(server, budget=written), []
    assert interrupted(server, 60, lambda: evaltune.optimize(path, workers=0, max_calls=200))
    finished = evaltune.optimize(path, workers=0, on_event=events.append)
    calls = len(server.answered)
    assert 150 < calls <= 200 and any("max_calls stays at 200" in event.data.get("message", "") for event in events)
    path.write_text(f"# A comment.\n{path.read_text()}")
    assert (evaltune.optimize(path, workers=0).folder, len(server.answered)) == (finished.folder, calls)
    assert evaltune.plan(path).at_most["calls"] == 200


def test_a_cap_that_is_changed_in_the_file_is_given_and_null_lifts_it(server):
    path = write(server, cases=60, budget={"max_calls": 500}, max_cycles=1)
    evaltune.optimize(path, workers=0, max_calls=150)
    for written, caps in ((250, {"max_calls": 250}), (None, {})):
        write(server, cases=60, budget={"max_calls": written}, max_cycles=1)
        result = evaltune.optimize(path, workers=0)
        assert result.summary["caps"] == caps and result.summary["reused"]["calls"]


def test_a_kept_dollar_cap_still_needs_prices(server):
    path = write(server)
    assert interrupted(server, 20, lambda: evaltune.optimize(path, workers=0, max_usd=1))
    edit(path, lambda content: content["model"].update(name="unheard-of"))
    with pytest.raises(InputError, match="no price is known"):
        evaltune.optimize(path, workers=0)


def test_what_was_spent_still_counts_when_the_model_comes_back_on_a_new_port(server):
    path = write(server, budget={"max_calls": 300})
    assert interrupted(server, 100, lambda: evaltune.optimize(path, workers=0))
    with ModelServer() as moved:
        result = evaltune.optimize(write(moved, budget={"max_calls": 300}), workers=0)
    assert 100 + len(moved.answered) <= 300 and result.summary["trials"] and result.summary["carried"]["calls"] == 100
    with ModelServer() as again:
        with pytest.raises(InputError, match=r"still count.*--fresh.*--max-calls"):
            evaltune.optimize(write(again, budget={"max_calls": 300}), workers=0)
        assert not again.requests and evaltune.optimize(path, workers=0, fresh=True).summary["calls"] > 200


def test_an_edit_that_keeps_the_answers_is_not_charged_for_them_twice(server):
    path = write(server, budget={"max_calls": 300})
    calm = evaltune.optimize(path, workers=0, output_dir="calm").summary
    server.requests.clear()
    assert interrupted(server, 250, lambda: evaltune.optimize(path, workers=0))
    edit(path, lambda content: content["evaluations"]["optimizer"].update(min_delta=0.02))
    summary = evaltune.optimize(path, workers=0).summary
    assert (summary["patch"], summary["test"]["cases"]) == (calm["patch"], calm["test"]["cases"])
    assert len(server.answered) <= 300


def test_a_new_run_after_a_finished_one_gets_the_whole_cap_and_no_more(server):
    path = write(server)
    evaltune.optimize(path, workers=0, max_calls=200)
    edit(path, lambda content: content["model"].update(temperature=0.5))
    assert 150 < evaltune.optimize(path, workers=0).summary["calls"] <= 200


@pytest.mark.parametrize("command", ["eval", "compare", "sweep"])
@pytest.mark.parametrize("edited", [False, True], ids=["resumed", "edited"])
def test_the_other_commands_keep_their_cap_too(server, command, edited):
    path = write(server)
    work = {
        "eval": lambda **caps: evaltune.evaluate(path, workers=0, **caps),
        "compare": lambda **caps: evaltune.compare(path, other, workers=0, **caps),
        "sweep": lambda **caps: evaltune.sweep({"agents": [str(path)]}, workers=0, **caps),
    }[command]
    other = write(server, Path("other"))
    edit(other, lambda content: content["model"].update(temperature=0.1))
    cap = {"max_calls": 250} if command == "sweep" else {"max_tokens": 3600}
    assert interrupted(server, 60, lambda: work(**cap))
    if edited:
        edit(path, lambda content: content["model"].update(temperature=0.5))
    with suppress(RunStoppedError):
        work()
    assert 60 < len(server.answered) <= 250 or command != "sweep"
    assert 2400 < sum(sum(request.usage) for request in server.answered) <= 3600 or command == "sweep"


EDITS = {
    "comment": lambda content, n: None,
    "instructions": lambda content, n: content["instructions"].update(inline=f"Route ticket kind {n % 2}."),
    "metric": lambda content, n: content["evaluations"]["metrics"][0].update(name=f"right_{n % 2}"),
    "seed": lambda content, n: content["evaluations"]["optimizer"].update(seed=n % 2),
    "no cap": lambda content, n: content["evaluations"]["optimizer"].pop("budget", None),
}
CAPS = st.integers(100, 220)
STEPS = st.tuples(st.none() | st.sampled_from(list(EDITS)), st.none() | CAPS, st.integers(0, 90))
_folders = itertools.count()


@settings(max_examples=12)
@given(CAPS, st.booleans(), st.lists(STEPS, min_size=1, max_size=4))
@example(120, True, [(None, None, 40), ("instructions", None, 40), ("instructions", None, 30)])
def test_no_sequence_of_runs_interrupts_and_edits_spends_more_than_the_last_cap(server, cap, in_file, steps):
    folder = Path(f"project-{next(_folders)}")
    path, flag = write(server, folder, 240, budget={"max_calls": cap} if in_file else {}), None if in_file else cap
    server.requests.clear()
    finished = False
    for number, (change, new_cap, calls) in enumerate([(None, flag, 20), *steps, (None, None, 1000)]):
        # After a verdict, a change that matters is a new piece of work with a cap of its own.
        if change and not (finished and change not in ("comment", "no cap")):
            edit(path, lambda content: EDITS[change](content, number))  # noqa: B023
        cap, before = new_cap or cap, len(server.answered)
        options = {"workers": 0, "max_calls": new_cap, "output_dir": folder / "results"}
        with suppress(EvaltuneError):
            finished = not interrupted(server, calls, lambda: evaltune.optimize(path, **options))  # noqa: B023
        assert len(server.answered) <= max(cap, before)
