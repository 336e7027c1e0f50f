"""A verdict says what changed, what fell, what a case costs and what to do next, and is safe to print."""

import json
import re
import shlex
import time
import unicodedata
from pathlib import Path

import pytest
import yaml

import evaltune
from tests.support import router
from tests.support.command import cli
from tests.support.evals import optimize, project
from tests.support.server import Fail, Say

ALL_RULES = "Route the ticket. " + " ".join(f"Rule for {topic}." for topic in router.TOPICS)
LISTED = {"axes": {}, "candidates": [{"instructions.inline": ALL_RULES}], "max_cycles": 1}
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202egnp\u2066\r\x08"


def page_top(folder):
    header = (folder / "report.html").read_text().partition("<header>")[2].partition("</header>")[0]
    return " ".join(re.sub(r"<[^>]*>", " ", header).replace("&#39;", "'").replace("&#34;", '"').split())


def everywhere(result):
    return [str(result), (result.folder / "report.md").read_text(), page_top(result.folder)]


def tune(answer, cases, **search):
    search = {"candidates": [{"params.wise": True}]} | search
    return evaltune.optimize(answer, cases=cases, metrics=["equality"], params={"wise": False}, search=search)


def parity(count):
    return [(f"number {n}", "odd" if n % 2 else "even") for n in range(count)]


def wise(input, config):
    return "odd" if config.params["wise"] and int(input.split()[1]) % 2 else "even"


def dear(request):
    return Say(router.router(request), usage=(5000, 0, 0, 500) if "sales" in request.system else (100, 0, 0, 10))


@pytest.mark.parametrize("rule", ["proven", "raw"])
def test_a_lead_that_costs_50_times_as_much_says_so(server, rule):
    server.handler = dear
    result = optimize(server.url, 60, acceptance={"rule": rule}, **LISTED)
    assert str(result).startswith("Improved")
    for text in [*everywhere(result), evaltune.apply(result.folder).evidence]:
        assert "a case costs $0.0075, 50 times as much as the original's $0.00015" in text


def test_compare_states_the_price_and_tokens_stand_in_for_an_unknown_one(server):
    server.handler = dear
    for name, said in (("claude-haiku-4-5", "costs $0.0075, 50 times"), ("own", "uses 5,500 tokens, 50 times")):
        a = project(server.url, 12, model={"name": name}).rename("a.yaml")
        b = project(server.url, 12, model={"name": name}, top={"instructions": {"inline": ALL_RULES}})
        assert f"With B, a case {said}" in str(evaltune.compare(a, b, workers=0))


def test_a_slow_lead_is_said_to_be_and_the_clocks_noise_is_not():
    def slow(input, config):
        time.sleep(0.2 * config.params["wise"])
        return wise(input, config)

    assert re.search(r"With the lead, a case takes \d+ ms", str(tune(slow, parity(60))))
    assert "a case takes" not in str(tune(wise, parity(60)))


def test_the_verdict_names_each_change_and_its_last_line_applies_them(server):
    result = optimize(server.url, 60, axes=router.TEXT | router.HEAT, max_cycles=1, numeric_phase={"max_trials": 4})
    size, heat = len(result.patch["instructions.inline"]), result.patch["model.temperature"]
    for text in everywhere(result):
        assert f"instructions.inline: from {len(router.FIRST_DRAFT)} to {size} characters (Added: Rule for" in text
        assert f"model.temperature: from 0.9 to {heat:.6g}" in text
        assert f"evaltune apply {result.folder}" in text
    *command, folder = shlex.split(str(result).rpartition(": ")[2])
    assert command == ["evaltune", "apply"] and evaltune.apply(folder).applied
    assert evaltune.load("agent.yaml") == result.config


def test_demos_are_counted(server):
    result = optimize(server.url, 60, axes=router.DEMOS, max_cycles=1, demos_phase={"max_trials": 2})
    assert f"demos: from 0 to {len(result.patch['demos'])} demos" in str(result)


def test_a_label_and_a_tag_that_fell_are_named_beside_a_gain():
    def answer(input, config):
        number = int(input.split()[1])
        if number % 4:
            return "fine" if config.params["wise"] else "unsure"
        return "unsure" if config.params["wise"] and number % 12 == 0 else "fraud"

    cases = [
        {"input": f"number {n}", "ground_truth": "fine" if n % 4 else "fraud", "tags": [] if n % 4 else ["vip"]}
        for n in range(400)
    ]
    result = tune(answer, cases)
    assert result.verdict == "improved"
    for text in everywhere(result):
        assert 'the label "fraud" fell from 100 to' in text and 'the tag "vip" fell from 100 to' in text
        assert '"fine"' not in text


def test_a_red_guard_is_told_in_words(server):
    def refusing(request):
        return (
            Say("", stop="refusal")
            if "sales" in request.system and "sales" in request.input
            else router.router(request)
        )

    server.handler = refusing
    text = str(optimize(server.url, 120, **LISTED))
    assert text.startswith("Unproven") and re.search(r"failed cases rose from 0% to \d+%", text)
    assert "report.html" in text and "evaltune apply --candidate" in text


def test_each_verdict_has_its_next_step(server):
    assert str(tune(wise, parity(60))).endswith("result.config")
    few = str(tune(wise, parity(12)))
    assert few.startswith("Unproven") and re.search(r"grow the suite to about \d+ cases", few)
    assert few.endswith("result.candidate_config") and "evaltune apply" not in few

    server.handler = lambda request: "other"
    capped = optimize(server.url, axes=router.HEAT, budget={"max_calls": 90})
    assert str(capped).startswith("Unchanged") and str(capped).endswith("--max-calls 180")


def test_a_sweep_tells_what_its_winner_changed_and_when_it_was_only_read_back(server):
    server.handler = dear
    project(server.url, 60, **LISTED)
    Path("sweep.yaml").write_text(
        yaml.safe_dump({"agents": ["agent.yaml"], "matrix": {"model.max_tokens": [600, 700]}})
    )
    first, again = (evaltune.sweep("sweep.yaml", workers=0) for _ in range(2))
    assert "instructions.inline: from" in str(first) and "50 times as much" in str(first)
    assert "stored" not in str(first) and str(again).startswith("This is a stored result from 20")
    assert "--fresh" in str(again).splitlines()[0]
    assert json.loads(cli("sweep", "--json").stdout)["stored_at"] == again.stored_at.isoformat()


def test_what_earlier_runs_took_of_the_cap_is_told():
    result = tune(wise, parity(60))
    result.summary["carried"] = {"calls": 0, "usd": 0.0, "tokens": 0}
    assert "Earlier runs" not in str(result)
    result.summary["carried"] = {"calls": 1200, "usd": 2.5, "tokens": 9}
    assert "Earlier runs under the same cap took 1,200 calls and $2.50." in str(result)


def unsafe(text):
    bidi = {"RLO", "LRO", "RLE", "LRE", "PDF", "RLI", "LRI", "FSI", "PDI"}
    return {
        c for c in text if (unicodedata.category(c) == "Cc" and c not in "\n\t") or unicodedata.bidirectional(c) in bidi
    }


def test_no_control_character_of_a_case_or_a_model_reaches_a_report_or_the_terminal(server, capsys):
    def handler(request):
        reply = router.router(request)
        if request.role == "applier":
            return {"new_text": f"{reply['new_text']}\n{HOSTILE} می\u200cشود", "summary": HOSTILE}
        return reply + HOSTILE if reply == "other" else reply

    server.handler = handler
    cases = [
        c | {"name": c["name"] + HOSTILE, "input": c["input"] + HOSTILE, "tags": [HOSTILE]} for c in router.tickets(60)
    ]
    project(server.url, cases, max_cycles=1)
    Path("sweep.yaml").write_text(json.dumps({"agents": ["agent.yaml"], "matrix": {"description": [HOSTILE]}}))
    result = evaltune.optimize("agent.yaml", workers=0, progress="plain")
    done = [cli("run", "--json")]
    folder, sweep = result.folder, evaltune.sweep("sweep.yaml", workers=0)
    assert HOSTILE[:-2] in json.loads(done[0].stdout)["patch"]["instructions.inline"]

    server.handler = lambda request: Fail(400, HOSTILE)
    done.append(cli("eval", "--workers", 0, "--fresh"))
    texts = {f"command {n}": each.stdout + each.stderr for n, each in enumerate(done)}
    texts |= {"run": str(result), "progress": capsys.readouterr().err, "sweep": str(sweep)}
    for path in [
        *folder.glob("report.*"),
        *folder.glob("*.csv"),
        *sweep.folder.glob("sweep.*"),
        *sweep.folder.glob("report.*"),
        sweep.folder / "matrix.json",
    ]:
        texts[path.name if path.parent == folder else f"sweep {path.name}"] = (
            path.read_bytes().decode().replace("\r\n", "\n")
        )
    assert {name: unsafe(text) for name, text in texts.items() if unsafe(text)} == {}
    # A reviewer must see that they are in the prompt, and Persian needs its joiner.
    assert "\\x1b[2J" in texts["report.md"] and "می\u200cشود" in texts["report.md"]
