"""A stored run of format 1, which every later evaltune must still open.

`evaltune run agent.yaml -o runs` made it, against the loopback router. Its reports were taken out.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import optimizer
from optimizer.errors import InputError
from optimizer.rollouts.ledger import Ledger


@pytest.fixture
def run():
    shutil.copytree(Path(__file__).with_name("sample_run"), "project")
    [folder] = Path("project/runs").iterdir()
    return folder


def read(path):
    return json.loads(path.read_text())


def test_its_reports_are_built(run):
    summary, page = read(run / "summary.json"), optimizer.build_report(run).read_text()
    assert summary["format"] == 1
    for text in (page, (run / "report.md").read_text()):
        assert "Improved" in text and "Rule for refund" in text
        assert f"{100 * summary['test']['gain']:+.1f} points" in text
    assert len((run / "trials.csv").read_text().splitlines()) == 1 + summary["trials"]


def test_it_is_applied(run):
    original = Path("project/agent.yaml").read_bytes()
    assert optimizer.apply(run).applied
    assert Path("project/agent.yaml").read_bytes() == (run / "best.yaml").read_bytes() != original


def test_its_ledger_holds_the_bill_and_every_answer(run):
    summary, path = read(run / "summary.json"), run / "ledger.sqlite"
    with closing(sqlite3.connect(path)) as database:
        keys = [key for (key,) in database.execute("SELECT key FROM replies")]
    with closing(Ledger(path)) as ledger:
        assert ledger.total("paid").calls == len(keys) == summary["calls"]
        assert sum(ledger.reply(key).bill.usd for key in keys) == pytest.approx(summary["usd"])
    # With no summary, the report has only the events and the ledger to go by.
    (run / "summary.json").unlink()
    assert f"So far it has taken {summary['calls']} calls" in optimizer.build_report(run).read_text()


@pytest.mark.parametrize("command", [optimizer.build_report, optimizer.apply, optimizer.canary])
def test_a_newer_format_is_refused_by_name(run, command):
    (run / "run.json").write_text(json.dumps(read(run / "run.json") | {"format": 2}))
    with pytest.raises(InputError, match=f"{run.name} has format 2, and this evaltune reads up to 1"):
        command(run)


def test_a_damaged_file_is_named(run):
    (run / "summary.json").write_text("{")
    with pytest.raises(InputError, match=r"summary\.json is damaged"):
        optimizer.apply(run)


def test_the_folder_above_a_run_is_refused_with_the_runs_name(run):
    with pytest.raises(InputError, match=f"is not a run folder. Give one such as {run}"):
        optimizer.build_report(run.parent)
