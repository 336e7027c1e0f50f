"""`plan`, with and without a pilot."""

import json
import subprocess
import sys

import pytest

import evaltune
from evaltune.errors import InputError
from tests.support.command import cli
from tests.support.router import DEMOS, HEAT, TEXT, agent, router, topic_of, write_project
from tests.support.server import Fail, Say
from tests.support.timing import Dice


def test_a_plan_calls_nothing_writes_nothing_and_starts_no_ray(server, tmp_path):
    path = write_project(tmp_path, agent(server.url, axes=TEXT | HEAT | DEMOS, max_cycles=1), 30)
    (tmp_path / ".env").unlink()
    before = set(tmp_path.rglob("*"))
    script = f"import evaltune, sys; print(evaltune.plan({str(path)!r})); assert 'ray' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--max-usd" in done.stdout
    assert not server.requests
    assert set(tmp_path.rglob("*")) == before


def test_a_plan_says_that_an_earlier_cap_still_holds(server, tmp_path):
    path = write_project(tmp_path, agent(server.url, max_cycles=1), 30)
    evaltune.optimize(path, workers=0, max_calls=200)
    plan = evaltune.plan(path)
    assert plan.at_most["calls"] == 200
    assert "max_calls stays at 200" in str(plan)


def test_only_a_cap_is_called_a_bound(server, tmp_path):
    done = cli("plan", write_project(tmp_path, agent(server.url)), "--json", "--max-calls", 300)
    plan = json.loads(done.stdout)
    assert plan["at_most"] == {"calls": 300, "tokens": None, "usd": None, "minutes": None}
    assert plan["low"]["calls"] <= plan["typical"]["calls"] <= plan["high"]["calls"] <= 300
    assert plan["suggested_cap"]["max_usd"] > plan["high"]["usd"]


def test_a_pilot_predicts_the_bill_and_the_run_reuses_it(server, tmp_path):
    server.handler = lambda r: Say(router(r), usage=(2000, 0, 0, 50)) if r.role == "agent" else router(r)
    path = write_project(tmp_path, agent(server.url, budget={"max_calls": 330}), 300)
    plan = evaltune.plan(path, pilot=True, workers=0)
    assert plan.pilot["calls"] == len(server.requests) == 48
    assert plan.pilot["noise"] == 0
    piloted = {request.input for request in server.requests}
    result = evaltune.optimize(path, workers=0)
    assert result.summary["reused"]["calls"] == 32
    assert result.summary["usd"] + result.summary["reused"]["usd"] == pytest.approx(plan.typical["usd"], rel=0.25)
    train = json.loads((result.folder / "splits.json").read_text())["train"]
    assert {"t" + text.split("<")[1].split(">")[0] for text in piloted} <= set(train)


@pytest.mark.parametrize("goal", ["cost", "latency"])
def test_a_saving_that_no_prompt_shows_has_its_gate_and_test_in_the_estimate(server, tmp_path, goal):
    file = agent(server.url, axes={}, candidates=[{"model.temperature": 0.1}], goal=goal, tolerance=0.2)
    plan = evaltune.plan(write_project(tmp_path, file, 200))
    assert plan.high["calls"] > 2 * (plan.cases["validation"] + plan.cases["test"])


def test_a_pilot_sees_noise_and_no_headroom(server, tmp_path):
    path = write_project(tmp_path, agent(server.url, max_cycles=1), 300)
    server.handler = lambda request: topic_of(request.input)
    steady = evaltune.plan(path, pilot=True, workers=0)
    assert any("less to gain" in warning for warning in steady.warnings)
    dice = Dice()
    server.handler = lambda request: topic_of(request.input) if dice.roll(request.key) > 1 / 3 else "other"
    noisy = evaltune.plan(path, pilot=True, workers=0, fresh=True)
    assert noisy.pilot["noise"] > 0.2
    assert noisy.smallest_provable > 2 * steady.smallest_provable


def test_a_pilot_takes_a_small_part_of_a_small_cap(server, tmp_path):
    evaltune.plan(write_project(tmp_path, agent(server.url)), pilot=True, workers=0, max_calls=80)
    assert 0 < len(server.requests) <= 20


def test_a_pilot_names_a_rejected_model(server, tmp_path):
    server.handler = lambda _: Fail(400, "no such model")
    with pytest.raises(InputError, match="no such model"):
        evaltune.plan(write_project(tmp_path, agent(server.url)), pilot=True, workers=0)


def test_judges_are_in_the_estimate(server, tmp_path):
    plain = agent(server.url, axes={}, candidates=[{"model.temperature": 0.0}])
    judged = json.loads(json.dumps(plain))
    judged["evaluations"]["metrics"] = [{"type": "geval", "name": "apt", "criteria": "Is the topic right?"}]
    judged["evaluations"]["model"] = plain["model"] | {"name": "claude-sonnet-4-5", "max_tokens": 300}
    cheap, dear = (evaltune.plan(write_project(tmp_path, file)).high for file in (plain, judged))
    assert dear["calls"] > 1.5 * cheap["calls"]
    assert dear["usd"] > 10 * cheap["usd"]


def test_batches_make_large_passes_cheaper_in_the_estimate(server, tmp_path):
    search = {"axes": {}, "candidates": [{"model.temperature": 0.0}], "acceptance": {"rule": "raw"}}
    plain, batched = (
        evaltune.plan(write_project(tmp_path, agent(server.url, top={"execution": {"batch": batch}}, **search))).high
        for batch in (False, True)
    )
    assert (batched["calls"], batched["usd"]) == (plain["calls"], pytest.approx(plain["usd"] / 2))


@pytest.mark.parametrize(("cases", "calls", "cause"), [(200, None, "This suite"), (2700, 600, "This budget")])
def test_it_states_the_smallest_tolerance(server, tmp_path, cases, calls, cause):
    file = agent(server.url, goal="cost", tolerance=0.05, axes={}, candidates=[{"instructions.inline": "Go."}])
    plan = evaltune.plan(write_project(tmp_path, file, cases), max_calls=calls)
    assert plan.smallest_provable == pytest.approx(2.486 * (0.2 / plan.gate_cases) ** 0.5, rel=0.01)
    assert "smallest tolerance" in str(plan)
    assert plan.warnings[0].startswith(cause)


@pytest.mark.parametrize(
    ("extra", "package", "top", "search"),
    [
        ("mcp", "mcp", {"tools": [{"type": "mcp", "name": "shop", "description": "Shop.", "command": "npx"}]}, {}),
        ("postgres", "psycopg", {"execution": {"storage": "postgresql://127.0.0.1:9/studies"}}, {"axes": HEAT}),
        ("text", "sacrebleu", {}, {"metrics": [{"type": "standard", "metric": "bleu"}]}),
        ("local", "xllamacpp", {}, {"proposer": {"provider": "local", "name": "model.gguf"}}),
    ],
)
def test_a_plan_names_a_missing_extra(server, tmp_path, monkeypatch, extra, package, top, search):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"'{extra}' extra"):
        evaltune.plan(write_project(tmp_path, agent(server.url, top=top, **search)))


def test_a_plan_refuses_what_a_run_would(server, tmp_path):
    done = cli("plan", write_project(tmp_path, agent(server.url)), "--max-calls", 8)
    assert done.returncode == 2
    assert "needs at least" in done.stderr
