"""`goal: cost` and `goal: latency`, and the gate's ceilings."""

import pytest
import yaml

import evaltune
from evaltune.models.api import ModelApi
from tests.support.command import cli, rows
from tests.support.router import agent, chance, text_of, topic_of, write_project
from tests.support.savings import desk, write_desk
from tests.support.server import Say

PRICES = {name: {"input": price, "output": price} for name, price in {"big": 10, "mid": 3, "tiny": 1}.items()}
MODELS = {"numeric": [{"path": "model.name", "type": "categorical", "range": list(PRICES)}]}


def project(folder, server, cases=400, start="big", budget=None, **search):
    file = agent(server.url, **{"axes": MODELS, "budget": {"prices": PRICES} | (budget or {})} | search)
    file["model"]["name"] = start
    return write_project(folder, file, cases)


def add_latency(monkeypatch, seconds):
    """By model, and so much that the load of the machine is nothing beside it."""
    monkeypatch.setattr(ModelApi, "latency", lambda self, value, measured: measured + seconds[self.name])


def by_model(skills, delay=0):
    def respond(request):
        right = chance(request.input) < skills[request.model]
        return Say(topic_of(request.input) if right else "other", usage=(100, 0, 0, 0), delay=delay)

    return respond


def outcomes(result):
    return {row["edit_summary"]: row for row in rows(result.folder / "trials.jsonl")}


def test_a_trimmed_tool_result_ships_and_a_gutted_one_does_not(server, tmp_path):
    server.handler = desk(loss=0.3)
    result = evaltune.optimize(write_desk(tmp_path, server.url, ["trimmed", "gutted"], 300), workers=0)
    assert result.verdict == "improved"
    assert yaml.safe_load(result.best.read_text())["tools"][0]["function"] == "trimmed"
    assert result.summary["saving"] == pytest.approx(0.28, abs=0.01)
    assert outcomes(result)["gutted"]["outcome"] == "dropped"


def test_the_progress_and_the_list_of_runs_show_the_saving(server, tmp_path):
    server.handler = desk(loss=0.3)
    write_desk(tmp_path, server.url, ["trimmed"], 300)
    progress = cli("run", "--workers", "0", cwd=tmp_path).stderr
    assert "saves 27%  trimmed" in progress
    assert "Gate passed: saves 27%, +0.0 points" in progress
    assert cli("runs", cwd=tmp_path).stdout.rstrip().endswith("improved, saves 27%")


def test_the_cheapest_model_within_the_tolerance_ships(server, tmp_path):
    server.handler = by_model({"big": 0.9, "mid": 0.9, "tiny": 0.5})
    result = evaltune.optimize(project(tmp_path, server, goal="cost", tolerance=0.05), workers=0)
    assert (result.verdict, result.patch) == ("improved", {"model.name": "mid"})
    assert result.summary["saving"] == pytest.approx(0.7)
    assert outcomes(result)["model.name = tiny"]["cases"] <= 100


def test_a_better_but_dearer_model_is_no_saving(server, tmp_path):
    server.handler = by_model({"big": 1, "mid": 1, "tiny": 0.5})
    result = evaltune.optimize(project(tmp_path, server, 200, start="tiny", goal="cost", tolerance=0.05), workers=0)
    assert result.verdict == "unchanged"
    assert all(row["cases"] <= 32 for row in outcomes(result).values())


def test_small_losses_do_not_add_up_past_the_tolerance(server, tmp_path):
    def respond(request):
        cuts = 256 // request.body["max_tokens"]
        right = chance(request.input) < {1: 1.0, 2: 0.94, 4: 0.84, 8: 0.74}[cuts]
        return Say(topic_of(request.input) if right else "other", usage=(1, 0, 0, request.body["max_tokens"]))

    server.handler = respond
    candidates = [{"model.max_tokens": tokens} for tokens in (128, 64, 32)]
    file = agent(server.url, axes={}, candidates=candidates, goal="cost", tolerance=0.15)
    file["model"]["max_tokens"] = 256
    assert evaltune.optimize(write_project(tmp_path, file, 500), workers=0).patch == {"model.max_tokens": 128}


def test_the_fastest_model_ships(server, tmp_path, monkeypatch):
    add_latency(monkeypatch, {"big": 1500, "mid": 0, "tiny": 3000})
    server.handler = by_model(dict.fromkeys(PRICES, 0.9), delay=0.05)
    result = evaltune.optimize(project(tmp_path, server, 120, goal="latency", tolerance=0.2), workers=0)
    assert result.patch == {"model.name": "mid"}
    assert result.summary["validation"]["lead"]["latency_ms"] >= 49


def test_a_shorter_text_ships_and_the_critic_sees_the_tokens(server, tmp_path):
    def respond(request):
        if request.role == "critic":
            return {"gradient": "Cut the padding.", "done": "padding" not in text_of(request)}
        return {"new_text": "Route it.", "summary": "cut"} if request.role == "applier" else topic_of(request.input)

    server.handler = respond
    top = {"instructions": {"inline": "Route it." + " padding" * 50}}
    path = write_project(tmp_path, agent(server.url, top=top, goal="cost", tolerance=0.1), 200)
    assert evaltune.optimize(path, workers=0).patch == {"instructions.inline": "Route it."}
    assert "fresh input" in server.of_role("critic")[0].input


def test_too_few_cases_say_so_first_and_keep_the_candidate(server, tmp_path):
    server.handler, events = by_model(dict.fromkeys(PRICES, 0.9)), []
    path = project(tmp_path, server, 60, goal="cost", tolerance=0.05)
    result = evaltune.optimize(path, workers=0, on_event=events.append)
    assert "can prove a tolerance of about 0.26" in events[0].data["message"]
    assert (result.verdict, result.summary["candidate_patch"]) == ("unproven", {"model.name": "tiny"})


@pytest.mark.parametrize("ceiling", [{"cost_max": 0.0005}, {"cost_per_correct_max": 0.00045}, {"latency_max_ms": 4e5}])
def test_the_best_model_under_a_ceiling_ships(server, tmp_path, monkeypatch, ceiling):
    add_latency(monkeypatch, {"big": 800, "mid": 0, "tiny": 0})
    server.handler = by_model({"big": 1, "mid": 0.85, "tiny": 0.3})
    result = evaltune.optimize(project(tmp_path, server, 60, "tiny", ceiling), workers=0)
    assert result.patch == {"model.name": "mid"}
    assert outcomes(result)["model.name = big"]["outcome"] == "over_ceiling"


def test_the_gate_rejects_a_lead_that_is_over_the_ceiling_only_on_validation(server, tmp_path):
    events = []

    def respond(request):
        dear = request.model == "mid" and any(event.name == "gate_started" for event in events)
        return Say(topic_of(request.input) if request.model == "mid" else "other", usage=(100 + 900 * dear, 0, 0, 0))

    server.handler = respond
    path = project(tmp_path, server, 48, "tiny", {"cost_max": 0.0005})
    result = evaltune.optimize(path, workers=0, on_event=events.append)
    assert result.verdict == "unproven"
    assert [guard["name"] for guard in result.summary["validation"]["guards"] if guard["red"]] == ["cost_max"]
