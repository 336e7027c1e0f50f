"""What `eval` and `compare` show case by case, and the labels that a run lists as suspect."""

import json
from pathlib import Path

import pytest

import evaltune
from evaltune.report.html.cases import render_cases
from tests.support.command import cli, rows
from tests.support.invoices import png
from tests.support.own_code import LEVEL, project
from tests.support.programs import chromium

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- \x1b[2J \u202e | @team ![a](http://a)'


def test_eval_leaves_a_row_for_each_case_and_shows_the_worst():
    path = project(cases=30, params={"level": 9})
    shown, result = (cli("eval", path, "--workers", 0, *more).stdout for more in ([], ["--json"]))
    folder = Path(json.loads(result)["folder"])
    found = rows(folder / "scores.jsonl")
    assert [row["name"] for row in found] == [f"n{number}" for number in range(30)]
    wrong = {"input": "9", "expected": "yes", "answer": "no", "quality": 0, "metrics": {"equality": 0}, "failure": None}
    assert wrong.items() <= found[9].items() and "rows" not in json.loads(result)
    assert "3 cases lost points:\n  n9 (0.00): 9\n    expected: yes\n    answer:   no\n" in shown
    assert str(folder / "report.html") in shown


def test_compare_takes_runs_and_can_require_a_gain():
    path = project(cases=150, search={"axes": LEVEL, "max_cycles": 1})
    tuned = evaltune.optimize(path, workers=0)
    result = evaltune.compare(tuned, path, workers=0)
    assert result.verdict == "worse" and result.rows == rows(result.folder / "scores.jsonl")
    broken = next(row for row in result.rows if row["gain"])
    assert (broken["a"]["answer"], broken["answer"], broken["gain"]) == ("yes", "no", -1)

    same, better = (
        cli("compare", a, tuned.folder, "--workers", 0, "--require", "better", "--markdown")
        for a in (tuned.folder, path)
    )
    assert (same.returncode, better.returncode) == (3, 0)
    assert same.stdout.startswith("**Verdict: same.") and "| `equality` |" in better.stdout


def test_hostile_text_stays_text_in_every_field():
    def answer(inputs, config):
        return {"output": {HOSTILE: inputs[HOSTILE]}, "tool_calls": [HOSTILE]}

    def worse(inputs, config):
        return {"output": {HOSTILE: HOSTILE[1:]}, "tool_calls": [{"name": HOSTILE, "result": HOSTILE}]}

    Path(name := "<img src=x>.png").write_bytes(png(0))
    row = {"name": HOSTILE, "tags": [HOSTILE], "q": HOSTILE, "files": name, "any_of": [{HOSTILE: HOSTILE}, {"a": 1}]}
    result = evaltune.compare(answer, worse, cases=[row], columns={"input": {HOSTILE: "q"}}, metrics=["json_fields"])

    assert "\x1b" not in str(result) + result.markdown
    outside_code = "".join(result.markdown.split("`")[::2])
    assert "<img" not in outside_code and "@team" not in outside_code
    with chromium() as browser:
        page = browser.new_page()
        page.goto((result.folder / "report.html").absolute().as_uri())
        page.locator(".call summary").last.click()
        assert page.title().endswith("evaltune") and page.locator("script").count() == 2
        assert page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth)") == [40]
        assert page.inner_text(".case dl").count('</script><img src=x onerror="document.title=1">') >= 8


def test_one_failing_case_among_ten_thousand_is_found_by_filter_and_search():
    other = '{"other": [1.50, {}], "id": 12345678901234567891, "a,": ":"}'

    def row(number):
        right, step = number % 7 > 0, {"name": "read", "model": "m", "prompt": "P", "input": "", "tool_calls": []}
        return {
            "name": f"n{number}",
            "tags": [f"shop {number % 5}"],
            "input": f"Parcel {number} went to {'Tromsø' if number % 1000 == 280 else 'Oslo'}.",
            "expected": f"label {number % 3}",
            "answer": f"label {number % 3}" if right else other,
            "quality": float(right),
            "metrics": {"judge": float(right)},
            "failure": None,
            "reasons": {} if right else {"judge": f"It missed parcel {number}."},
            "tools": [],
            "steps": [step | {"reply": f"Read {number}.", "error": None}],
        }

    found = sorted(map(row, range(10_000)), key=lambda row: row["quality"])
    Path("report.html").write_text(render_cases(found, (), {"title": "t", "lines": ["Loss"], "metrics": {}}))
    with chromium() as browser:
        page = browser.new_page()
        page.goto(Path("report.html").absolute().as_uri())
        assert (page.inner_text("#count"), page.locator(".case").count()) == ("10,000 of 10,000 cases", 50)
        page.select_option("#show", "failures")
        page.select_option("#tag", label="shop 0 (2000)")
        page.fill("#search", "TROMSØ")
        assert page.inner_text("#count") == "2 of 10,000 cases"
        page.select_option("#label", label="label 1 (3333)")
        page.click(".call summary")
        shown = page.inner_text("#rows")
        assert page.locator(".case").count() == 1
        assert all(text in shown for text in ("n280", "label 1", "It missed parcel 280.", "Read 280."))
        assert '{\n  "other": [\n    1.50,\n    {}\n  ],\n  "id": 12345678901234567891,\n  "a,": ":"\n}' in shown


@pytest.mark.parametrize("metric", ["equality", "json_fields"])
def test_a_run_lists_the_labels_that_its_candidates_agree_against(metric):
    def label(number):
        return {"kind": f"k{number % 4}", "n": number} if metric == "json_fields" else f"k{number % 4}"

    def answer(input, config):
        # It never learns the kind k3, and slips on others by its level.
        number = int(input)
        slips = number % 4 == 3 or (number * 7 + config.params["level"]) % 10 == 0
        return label(number) | {"kind": "k0"} if slips and metric == "json_fields" else "k0" if slips else label(number)

    def truth(number):
        wrong = label(number) | {"kind": "k2"} if metric == "json_fields" else "k2"
        return wrong if number % 20 == 1 else label(number)

    cases = [{"name": str(n), "input": str(n), "expected": truth(n)} for n in range(80)]
    settings = {"cases": cases, "metrics": [metric], "params": {"level": 1}, "axes": {"params.level": (1, 10)}}
    result = evaltune.optimize(answer, **settings, search={"acceptance": {"rule": "raw"}}, max_cycles=1)
    listed = rows(result.folder / "suspect_labels.jsonl")
    assert sorted(int(row["name"]) for row in listed) == [1, 21, 41, 61] and "k1" in listed[0]["answer"]
    assert all("Labels to check" in (result.folder / name).read_text() for name in ("report.html", "report.md"))
    assert "On 4 train cases, nearly every candidate agrees" in str(result)
