"""What the reports, the plan and telemetry say of a program whose model calls are recorded."""

import json
import re
from collections import Counter

import pytest

import evaltune
from tests.report.test_reports import MARKUP, SCRIPT, text_of
from tests.support.collector import Collector
from tests.support.command import rows
from tests.support.pipeline import ASK, PIPELINE, POLISH, ROUTE, SOLVE, STEPS, models, program
from tests.support.programs import chromium
from tests.support.providers import KEY, Fail, ProviderServer, Say

MENDED = {"candidates": [{"steps.solve.instructions": f"{SOLVE} Mind odd numbers."}], "max_cycles": 1}
# Before it answers, it makes a call that is refused and one with a tool. Both hold markup and its key.
HOSTILE = f"""{PIPELINE}
plain = answer

def answer(question):
    said = {SCRIPT + MARKUP!r} + os.environ["OPENAI_API_KEY"]
    try:
        ask("Refuse " + said, said)
    except OSError:
        ask("Use a tool " + said, said + "long " * 2000 + said)
    return plain(question)
"""
LOOPING = f"""{ASK}
def answer(question):
    for turn in range(30):
        ask("Think. " + "Long. " * 1000, f"{{turn}} " + question * 5000)
    return "no"
"""


def behaviour(request):
    if request.system.startswith("Refuse"):
        return Fail(400, f"{SCRIPT} {KEY}")
    if request.system.startswith("Use a tool"):
        return Say(f"{SCRIPT} {KEY}", tools=[("look_up", {"text": SCRIPT, "key": KEY})])
    return "Hm. " * 1000 if request.system.startswith("Think") else models(request)


@pytest.fixture
def server(monkeypatch):
    with ProviderServer(behaviour, models={"own": "gpt-4o-mini"}) as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.endpoint("openai"))
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield running


def step_of(request):
    return "route" if request.system == ROUTE else "polish" if request.system == POLISH else "solve"


def test_reports_spans_and_meters_agree_with_the_servers_bill_by_step(server, monkeypatch):
    with Collector() as collector:
        for name, value in collector.variables.items():
            monkeypatch.setenv(name, value)
        result = evaltune.optimize(program(steps=STEPS, cases=48, search=MENDED), workers=0)
    summary, markdown = result.summary, (result.folder / "report.md").read_text()
    for name, spent in summary["cost_by"]["step"].items():
        own = [request for request in server.requests if step_of(request) == name]
        assert (spent["calls"], spent["usd"]) == (len(own), pytest.approx(sum(request.usd for request in own)))
    assert summary["cost_by"]["step"].keys() == STEPS.keys()
    original, lead = (summary["per_case"][who] for who in ("original", "lead"))
    assert sum(step["usd"] for step in lead["steps"].values()) == pytest.approx(lead["usd"])
    assert lead["steps"]["solve"]["usd"] > original["steps"]["solve"]["usd"]
    assert re.search(r"\| `solve` (\| \$0\.0+[1-9]\d* on `gpt-4o-mini` ){2}\| \$0\.0+[1-9]", markdown)
    assert f"| model: `gpt-4o-mini` | {len(server.requests)} |" in markdown
    assert f"with your program's {len(server.requests)} model calls" in str(result)

    chats, rollouts = collector.spans("chat gpt-4o-mini"), {span.id for span in collector.spans("evaltune.rollout")}
    assert Counter(span.attributes["evaltune.step"] for span in chats) == Counter(map(step_of, server.requests))
    assert all(span.parent in rollouts and span.attributes["gen_ai.provider.name"] == "openai" for span in chats)
    every = [span.attributes for span in collector.spans()]
    assert sum(span.get("gen_ai.usage.output_tokens", 0) for span in every) == server.usage[3]
    assert sum(span.get("evaltune.call.usd", 0) for span in every) == pytest.approx(server.usd)
    assert not any(ROUTE in str(span) for span in every)
    assert collector.total("evaltune.spend") == pytest.approx(server.usd)
    assert collector.total("evaltune.tokens") == sum(server.usage)
    assert collector.total("evaltune.calls") == summary["calls"]
    assert collector.total("evaltune.attempts", model="gpt-4o-mini") == len(server.requests)


def test_the_page_marks_the_changed_step_keeps_markup_as_text_and_holds_no_key(server):
    result = evaltune.optimize(program(HOSTILE, steps=STEPS, cases=48, search=MENDED), workers=0)
    for name in ("report.html", "report.md", "steps.jsonl", "summary.json"):
        assert KEY[:14] not in (result.folder / name).read_text()
    address = (result.folder / "report.html").resolve().as_uri()
    with chromium() as browser:
        page, requests = browser.new_page(viewport={"width": 380, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        calls = page.locator("#steps .case[open] .call")
        refused, tool, route, solve, polish = calls.all()
        assert page.locator("#steps .case[open] .call.changed b").all_inner_texts() == ["solve"]
        assert solve.locator(".prompt ins").inner_text().strip() == "Mind odd numbers."
        assert solve.locator(".reply .text").all_inner_texts() == ["no", "yes"]
        assert "the same on both sides" in route.inner_text() and "differs" in polish.inner_text()
        tool.locator("summary").click()
        for call, field in ((refused, "error"), *((tool, f) for f in ("prompt", "input", "reply", "tool_calls"))):
            assert "<script>document.title=" in call.locator(f"dd.{field}").inner_text()
        assert (requests, page.locator("script").count(), page.locator("img").count()) == ([address], 1, 0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_run_with_no_lead_shows_the_originals_steps_and_the_page_stays_small(server):
    search = {"candidates": [{"params.level": 2}], "max_cycles": 1}
    result = evaltune.optimize(program(LOOPING, cases=16, search=search, target={"check_reads": False}), workers=0)
    stored, page = rows(result.folder / "steps.jsonl"), text_of(result.folder)
    assert result.verdict == "unchanged" and {len(row["original"]["steps"]) for row in stored} == {30}
    assert f"Cases that score lowest · 4 of {len(stored)}" in page and "6 more calls" in page
    assert (result.folder / "report.html").stat().st_size < 500_000


def test_a_run_that_finds_nothing_names_the_calls_that_it_could_not_tune(server):
    search = {"candidates": [{"steps.route.temperature": 0}], "max_cycles": 1}
    result = evaltune.optimize(program(steps={"route": STEPS["route"]}, cases=16, search=search), workers=0)
    others = sum(request.system != ROUTE for request in server.requests)
    assert f"{others} model calls matched no step" in str(result)


def test_a_step_with_no_price_is_unknown_in_the_reports_and_in_compare(server):
    search = {"candidates": [MENDED["candidates"][0] | {"steps.polish.model": "own"}], "max_cycles": 1}
    path = program(steps=STEPS, cases=48, search=search)
    result = evaltune.optimize(path, workers=0)
    assert "steps.polish.model: from the program's own to own" in str(result)
    assert "a case costs $" not in str(result)
    assert re.search(r"\| unknown on `own` \|", (result.folder / "report.md").read_text())
    compared = evaltune.compare(path, result.best, workers=0)
    assert compared.cost_usd["a"] > 0 and compared.cost_usd["b"] is None
    assert re.search(r"polish: \$0\.0+[1-9]\d* to unknown", str(compared))
    assert json.dumps(compared.per_case["b"]["steps"]["polish"]["usd"]) == "null"


def test_a_plan_knows_the_programs_dollars_only_after_a_pilot(server):
    path = program(steps=STEPS, cases=24, search=MENDED, budget={"max_usd": 1})
    guessed = evaltune.plan(path)
    assert re.search(r"dollars +unknown +unknown +\$1.00", str(guessed)) and not guessed.suggested_cap
    measured = evaltune.plan(path, pilot=True, workers=0)
    assert measured.pilot["usd"] == pytest.approx(server.usd) and measured.high["usd"] > 0
    assert "unknown" not in str(measured)
