import csv
import io
import json
import random
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import evaltune
from evaltune.errors import counted
from evaltune.report.diffs import word_diff
from evaltune.report.spreadsheet import write_csv
from tests.support import desk, router
from tests.support.command import cli, rows, run_folders
from tests.support.programs import chromium
from tests.support.server import Fail

SCRIPT = "<script>document.title='hacked'</script><img src=http://127.0.0.1:9/x>"
MARKUP = "``` [a](http://127.0.0.1:9) | @team <b>"
SMALL = {"numeric_phase": {"max_trials": 4}, "textual_phase": {"max_trials": 2}, "max_cycles": 1}


def run(server, folder, cases=60, handler=desk.desk, agent=desk.agent, top=None, **search):
    server.handler = handler
    path = router.write_project(folder, agent(server.url, top, **SMALL | search), cases)
    return evaltune.optimize(path, workers=0)


def text_of(folder):
    page = (folder / "report.html").read_text().partition("<body>")[2].partition("<script>")[0]
    return " ".join(re.sub(r"<[^>]*>", " ", page).split())


def test_one_of_anything_is_singular(server, tmp_path):
    search = {"axes": {}, "candidates": [{"instructions.inline": "Rule for every topic."}]}
    split = {"train": 0.34, "validation": 0.33, "test": 0.33}

    def handler(request):
        return router.topic_of(request.input) if "every" in request.system else "other"

    server.handler = handler
    path = router.write_project(tmp_path, router.agent(server.url, split=split, **search), 3)
    done = cli("run", path, "--workers", 0)
    [folder] = run_folders()
    texts = [done.stdout, done.stderr, text_of(folder), (folder / "report.md").read_text(), str(evaltune.plan(path))]
    texts.append(str(evaltune.evaluate(lambda input: "a", cases=[("q", "a")], metrics=["equality"])))
    assert "On 1 test case the gain" in done.stdout
    assert not re.findall(r"(?<![\d.,])1 (?:\w+ ){0,2}(?:case|call|trial|answer|run)s\b|\w\(s\)", "\n".join(texts))


def test_a_runs_reports_are_not_taken_for_the_projects_files_of_the_same_name(server, tmp_path):
    top = {"test_cases_file": "cases.csv", "instructions": {"file": "report.md"}}
    search = {"max_cycles": 1, "demos_phase": {"max_trials": 2}}
    path = router.write_project(tmp_path, router.agent(server.url, top=top, axes=router.DEMOS, **search))
    (tmp_path / "report.md").write_text(router.FIRST_DRAFT)
    (tmp_path / "cases.csv").write_bytes(write_csv(router.tickets(60)))
    result = evaltune.optimize(path, workers=0)
    assert (result.folder / "cases.csv").exists()
    assert evaltune.evaluate(result.best, workers=0).cases == 60
    assert result.config.instructions == router.FIRST_DRAFT


@pytest.fixture
def hostile(server, tmp_path):
    """A run in which every text that users and models control is markup, or a formula."""

    def handler(request):
        reply = router.router(request)
        if request.role == "applier":
            return {"new_text": f"{reply['new_text']}\n{MARKUP}\n{SCRIPT}", "summary": f"=cmd {SCRIPT}"}
        return reply

    cases = [
        case | {"name": f"=cmd|{n} {MARKUP}", "input": f"{SCRIPT} {case['input']}", "tags": [SCRIPT, MARKUP]}
        for n, case in enumerate(router.tickets(60))
    ]
    return run(server, tmp_path, cases, handler, top={"name": f"{SCRIPT} {MARKUP}"})


def test_the_page_in_a_browser_is_offline_steps_through_trials_and_shows_markup_as_text(hostile):
    address, backgrounds = (hostile.folder / "report.html").resolve().as_uri(), set()
    trials = rows(hostile.folder / "trials.jsonl")
    with chromium() as browser:
        for scheme, width in (("light", 1100), ("dark", 380)):
            page, requests, complaints = browser.new_page(color_scheme=scheme), [], []
            page.set_viewport_size({"width": width, "height": 800})
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            page.on("console", lambda message, seen=complaints: seen.append(message.text))
            page.on("pageerror", lambda error, seen=complaints: seen.append(error))
            page.goto(address)
            assert (requests, complaints) == ([address], [])
            assert page.title().startswith(SCRIPT)
            assert SCRIPT in page.locator(".case[open] dd").first.inner_text()
            assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))

            page.locator(".stepper ol a").nth(len(trials) - 2).click()
            page.get_by_label("Next trial").click()
            [shown] = page.locator(".trial:visible").all()
            assert shown.locator("blockquote").inner_text() == trials[-1]["gradient"]
            assert trials[-1]["gradient"] in "".join(shown.locator("ins").all_inner_texts())
            page.locator(".stepper ol a").nth(1).press("Enter")
            page.keyboard.press("ArrowLeft")
            assert page.locator(".trial:visible").get_attribute("id") == "trial-1"
        page.evaluate("document.head.append(Object.assign(document.createElement('script'), {text: 'ran=1'}))")
        assert page.evaluate("typeof ran") == "undefined"
    assert len(backgrounds) == 2


def test_markdown_and_csv_keep_text_as_text(hostile):
    source = (hostile.folder / "report.md").read_text()
    tokens = MarkdownIt("commonmark").enable("table").parse(source)
    inline = [child for token in tokens for child in token.children or ()]
    assert not {token.type for token in tokens + inline} & {"html_block", "html_inline", "link_open", "image"}
    assert not any(re.search(r"@\w|://", token.content) for token in inline if token.type == "text")
    [diff] = [token.content for token in tokens if token.type == "fence"]
    assert f"+{MARKUP}\n+{SCRIPT}" in diff
    for name, column in (("cases.csv", "name"), ("trials.csv", "edit_summary")):
        table = list(csv.DictReader(io.StringIO((hostile.folder / name).read_text("utf-8-sig"))))
        assert table[-1][column].startswith("'=cmd")


def test_csv_quotes_formulas_and_keeps_numbers():
    written = write_csv([{"=a": -1.5, "b": " +1"}, {"b": "x;=y", "c": ["@z"]}]).decode("utf-8-sig")
    assert written.splitlines() == ['"\'=a","b","c"', '-1.5,"\' +1",""', '"","x;=y","[""@z""]"']


def test_the_reports_state_what_the_files_hold(server, tmp_path):
    result = run(server, tmp_path, desk.tickets(240))
    summary, pairs = result.summary, rows(result.folder / "pairs.jsonl")
    page, markdown = text_of(result.folder), (result.folder / "report.md").read_text()
    test, gains = summary["test"], [p["lead"]["quality"] - p["original"]["quality"] for p in pairs]
    fixed, broken = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    verdict = "{:+.1f} points (95% interval {:+.1f} to {:+.1f})".format(
        *(100 * test[key] for key in ("gain", "low", "high"))
    )
    for text in (page[:400], markdown[:400]):
        assert verdict in text and f"{summary['calls']:,} calls" in text
    assert f"higher on {fixed} and lower on {broken}." in page
    assert f"{fixed} are fixed and {broken} broken" in markdown
    # The race rotates its cases, so the two losses on train are no pair.
    train = summary["losses"]["train"]
    assert f"| train | {train['original']:.3f} | {train['lead']:.3f} | different cases |" in markdown
    assert f"train {train['original']:.3f} {train['lead']:.3f} \u2013 different cases" in page
    # It is no part of the loss, and its fall must show all the same.
    for text in (page, markdown, str(result)):
        assert "billing_or_other fell" in text
    answers = [p["lead"]["answer"] in ("billing", "other") for p in pairs if p["split"] == "test"]
    assert summary["metric_changes"]["test"]["billing_or_other"]["lead"] == pytest.approx(sum(answers) / len(answers))
    chat = summary["cost_by"]["tag"]["chat"]
    assert chat["list_usd"] > 2 * chat["usd"] and f"chat {chat['calls']} " in page


def test_only_the_knob_that_matters_is_said_to(server, tmp_path):
    phases = {"numeric_phase": {"max_trials": 24, "patience": 24}, "textual_phase": {"max_trials": 0}}
    result = run(server, tmp_path, 48, router.router, acceptance={"rule": "raw"}, **phases)
    page = text_of(result.folder)
    assert re.search(r"model\.temperature \d+ \d+ \S+ explains \d+%", page)
    assert re.search(r"model\.max_tokens \d+ \d+ \S+ none that is clear", page)
    assert "Nothing was proved" in page and "Of 48 cases on train" in page


def test_a_pass_beside_an_interval_that_includes_0_is_explained(capsys):
    """Four wins in 30 are enough for the one-sided test, and not for the interval."""
    for split, hard in (("train", 30), ("validation", 4), ("test", 4)):
        cases = (
            {"input": f"{split} {n} {n < hard}", "ground_truth": "hard" if n < hard else "easy"} for n in range(30)
        )
        Path(f"{split}.csv").write_bytes(write_csv(list(cases)))

    def answer(input, config):
        return "hard" if config.params["wise"] and "True" in input else "easy"

    files = {split: f"{split}.csv" for split in ("train", "validation", "test")}
    search = {"split": files, "candidates": [{"params.wise": True}]}
    result = evaltune.optimize(answer, metrics=["equality"], params={"wise": False}, search=search, progress="plain")
    assert result.verdict == "improved" and result.summary["validation"]["low"] < 0
    assert re.search(r"Gate passed: \+13.3 points on 30 cases, one-sided p = 0.0\d+ against", capsys.readouterr().err)
    assert "The test cases alone do not confirm the gain" in str(result)
    assert "can include 0 beside a pass" in text_of(result.folder)
    pair = ((answer, {"params": {"wise": wise}}) for wise in (False, True))
    compared = evaltune.compare(*pair, cases="test.csv", metrics=["equality"])
    assert compared.verdict == "better" and "it can include 0" in str(compared)


def test_a_clear_gain_under_min_delta_says_why_it_is_unproven():
    cases = [(str(n), "hard" if n % 2 else "easy") for n in range(120)]
    result = evaltune.optimize(
        lambda input, config: "hard" if config.params["wise"] and int(input) % 2 else "easy",
        cases=cases,
        metrics=["equality"],
        params={"wise": False},
        search={"candidates": [{"params.wise": True}], "min_delta": 0.6},
    )
    assert "which does not exceed min_delta (+60.0)" in str(result)


def test_a_run_that_found_nothing_says_so(server, tmp_path):
    page = text_of(run(server, tmp_path, handler=lambda request: "billing", axes=router.HEAT).folder)
    assert "Unchanged" in page and "No lead has been held against it" in page and "The change" not in page


def test_a_quarantined_lead_is_shown_with_its_change(server, tmp_path):
    def flattering(request):
        train = json.loads((run_folders()[0] / "splits.json").read_text())["train"]
        held_out = request.role == "agent" and "t" + re.search(r"<(\d+)>", request.input)[1] not in train
        return "other" if held_out else router.router(request)

    result = run(server, tmp_path, 120, flattering, axes=router.TEXT, textual_phase={"max_trials": 4})
    section = text_of(result.folder).partition("Quarantined candidates")[2]
    assert result.verdict == "unproven"
    assert "+0.0 on validation" in section and "Rule for sales" in section


def test_judge_health_is_shown(server, tmp_path):
    result = run(server, tmp_path, 60, desk.judged_desk(), desk.judged_agent, axes=router.TEXT)
    health = result.summary["judges"]["helpful"]
    assert f"helpful {health['noise']:.3f} {health['position_bias']:.3f}" in text_of(result.folder)


@pytest.mark.parametrize("role", ["agent", "applier"])
def test_report_works_on_a_run_that_is_going_or_stopped_and_the_final_one_replaces_it(server, tmp_path, role):
    seen = []

    def handler(request):
        if request.role != role:
            return desk.desk(request)
        if not seen:
            seen.append(cli("report", run_folders()[0]))
        return Fail(401, "bad key")

    with pytest.raises(evaltune.RunStoppedError):
        run(server, tmp_path, handler=handler)
    [folder], [done] = run_folders(), seen
    assert (done.returncode, done.stdout) == (0, f"{folder}/report.html\n")
    assert f"Unfinished: {counted(len(rows(folder / 'trials.jsonl')), 'trial')} so far" in text_of(folder)
    evaltune.build_report(folder)
    assert f"taken {len(server.answered)} calls" in text_of(folder) and "bad key" in text_of(folder)

    run(server, tmp_path)
    final = (folder / "report.html").read_bytes()
    assert b"Unfinished" not in final
    assert evaltune.build_report(folder).read_bytes() == final


def test_a_diff_holds_both_texts():
    rng = random.Random(0)
    for _ in range(300):
        before, after = ("".join(rng.choices(["a", "bc", " ", "\n", "\r\n"], k=rng.randrange(40))) for _ in "ab")
        pieces = word_diff(before, after)
        assert "".join(text for kind, text in pieces if kind != "ins") == before
        assert "".join(text for kind, text in pieces if kind != "del") == after
