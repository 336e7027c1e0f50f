"""A sweep's report.html and report.md."""

import shutil

import pytest

import evaltune
from evaltune.errors import InputError
from tests.support.command import cli
from tests.support.programs import chromium
from tests.support.router import router
from tests.support.server import Fail
from tests.workflows.test_sweep import HAIKU, SONNET, write_sweep

HOSTILE = "<script>alert(1)</script> | [x](http://a.b)"
QUICK = {"max_cycles": 1, "textual_phase": {"max_trials": 2}}


def test_a_sweep_ends_with_a_page_that_leads_to_its_runs(server, tmp_path):
    server.handler = lambda request: "other" if request.model == SONNET and request.role == "agent" else router(request)
    matrix = {"model.name": [SONNET, HAIKU, ""], "description": [HOSTILE]}
    result = evaltune.sweep(write_sweep(tmp_path, server, matrix, {"max_calls": 500}, 60, **QUICK), workers=0)
    summary, written = result.summary, {path: path.read_bytes() for path in result.folder.glob("report.*")}
    with chromium() as browser:
        page, requests, problems = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.goto((result.folder / "report.html").resolve().as_uri())
        assert (len(requests), problems, page.locator("script").count()) == (1, [], 0)
        assert page.inner_text(".verdict").startswith(f"Winner: run 2 (model={HAIKU})")
        rows = [row.locator("td").all_inner_texts() for row in page.locator("tbody tr").all()]
        assert [row[:3] for row in rows] == [
            ["Run 1", HOSTILE, SONNET],
            ["Run 2 winner", HOSTILE, HAIKU],
            ["Run 3", HOSTILE, ""],
        ]
        assert [row[3].rstrip("*") for row in rows] == [run["verdict"] or "failed" for run in summary["runs"]]
        assert [row[-2] for row in rows] == [str(run["calls"]) for run in summary["runs"]]
        assert f"{summary['calls']} of 500" in page.inner_text("#money")
        assert page.locator("#chart g.winner").count() == 2
        page.get_by_text("Run 2", exact=True).click()
        assert summary["picks"][0]["winner"] in page.inner_text(".masthead")
    text = (result.folder / "report.md").read_text()
    assert f"| [2]({result.winners[0].name}/report.md) | `{HOSTILE.replace('|', '¦')}` | `{HAIKU}` |" in text
    assert f"evaltune apply {result.winners[0]}" in text

    for path in written:
        path.unlink()
    assert cli("report", result.folder).stdout.strip() == str(result.folder / "report.html")
    assert {path: path.read_bytes() for path in written} == written


def test_an_unfinished_sweep_has_a_report_too(server, tmp_path):
    server.handler = lambda request: Fail(401, "bad key") if request.model == SONNET else router(request)
    path = write_sweep(tmp_path, server, {"model.name": [HAIKU, SONNET]}, {"max_calls": 500}, 60, **QUICK)

    def interrupt(event):
        if event.name == "gate_started":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaltune.sweep(path, workers=0, on_event=interrupt)
    (folder,) = tmp_path.glob("results/optimizer/sweep-*")
    # As the first release left such a folder.
    older = shutil.copytree(folder, tmp_path / folder.name, ignore=shutil.ignore_patterns("matrix.json"))
    (older / "events.jsonl").unlink()
    for each in (folder, older):
        text = evaltune.build_report(each).with_suffix(".md").read_text()
        assert "Unfinished: 0 of 2 runs have a verdict." in text
        assert f"`{HAIKU}` | unfinished |" in text
        assert len(list(each.glob("*/report.html"))) == 2
    assert f"{len(server.answered)} of 500" in (folder / "report.md").read_text()

    evaltune.sweep(path, workers=0)
    text = (folder / "report.md").read_text()
    assert all(part in text for part in ("1 of 2 runs has a verdict", "Winner: run 1", "Run 2 stopped", "bad key"))
    assert evaltune.build_report(folder).with_suffix(".md").read_text() == text

    (folder / "matrix.json").write_text('{"id": "", "sweep": "", "started_at": "", "caps": {}, "runs": [{}]}')
    with pytest.raises(InputError, match="lack what a report needs"):
        evaltune.build_report(folder)
