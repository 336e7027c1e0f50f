"""The contract of a listener: it takes any stream that a command emits, and its errors cost no money."""

import dataclasses
import json
import os
import re
from pathlib import Path

import pytest

import evaltune
from evaltune import events
from evaltune.report.journal import Journal
from evaltune.report.run_folder import RunFolder
from evaltune.run.listeners import listeners
from evaltune.run.options import Options
from evaltune.spec.agent_file import AgentFile
from tests.support import router
from tests.support.collector import Collector
from tests.support.command import rows
from tests.support.server import ModelServer

DOCS = Path(__file__).parents[2] / "docs" / "events.md"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The agent file, the result and the events of a run."""
    stream, folder = [], tmp_path_factory.mktemp("recorded")
    with ModelServer(router.router) as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OTEL_", "EVALTUNE_"))]:
            patch.delenv(name)
        agent = router.write_project(folder, router.agent(server.url, budget={"max_calls": 900}, max_cycles=1), 48)
        return agent, evaltune.optimize(agent, workers=0, output_dir=folder / "out", on_event=stream.append), stream


@pytest.mark.parametrize("style", ["plain", "json"])
def test_every_listener_takes_a_recorded_stream(recorded, style, tmp_path, monkeypatch, capsys):
    agent, result, stream = recorded
    trials, own = rows(result.folder / "trials.jsonl"), []
    stream = [dataclasses.replace(e, folder=str(tmp_path)) if isinstance(e, events.RunStarted) else e for e in stream]
    with Collector() as collector:
        for name, value in collector.variables.items():
            monkeypatch.setenv(name, value)
        with listeners(AgentFile.read(agent), Options(settings={}, progress=style, on_event=own.append)) as built_in:
            every = [Journal(RunFolder(tmp_path)), *built_in]
            for event in stream:
                for listener in every:
                    listener(event)
    written = [json.loads(json.dumps(event.as_json())) for event in stream if not isinstance(event, events.DetailEvent)]
    out, err = capsys.readouterr()
    assert own == stream
    assert (rows(tmp_path / "events.jsonl"), rows(tmp_path / "trials.jsonl")) == (written, trials)
    assert len(collector.spans("evaltune.trial")) == collector.total("evaltune.trials") == len(trials)
    if style == "json":
        assert [json.loads(line) for line in out.splitlines()] == written
    else:
        assert [int(number) for number in re.findall(r"(?m)^ +(\d+)  \w", err)] == [t["trial_id"] for t in trials]


def test_events_have_the_names_and_fields_that_earlier_releases_wrote(recorded):
    def shapes(logged):
        return {(row["event"], frozenset(row)) for row in logged if row["event"] != "notice"}

    [earlier] = Path(__file__).parents[1].glob("sample_run/runs/*/events.jsonl")
    assert shapes(event.as_json() for event in recorded[2]) >= shapes(rows(earlier))


def test_the_example_in_the_docs_runs_and_each_event_is_listed(recorded, capsys):
    page, names = DOCS.read_text(), {}
    exec(re.search(r"(?s)```python\n(.*?)\n\n\nevaltune.optimize", page)[1], names)
    for event in recorded[2]:
        names["report"](event)
    assert capsys.readouterr().out.count("took the lead") == recorded[1].summary["accepted"] > 0
    for kind in vars(events).values():
        if isinstance(kind, type) and "name" in vars(kind):
            assert re.search(rf"\| `{kind.__name__}` \| \**`{kind.name}`", page)


def test_a_listener_that_raises_is_logged_once_and_costs_nothing(server, tmp_path, caplog):
    seen = []

    def broken(event):
        seen.append(event)
        raise ValueError("my own bug")

    result = evaltune.evaluate(router.write_project(tmp_path, router.agent(server.url), 12), workers=0, on_event=broken)
    assert result.calls == len(server.requests) == 12
    assert isinstance(seen[-1], events.JobCompleted)
    [logged] = [record for record in caplog.records if record.name == "evaltune"]
    assert str(logged.exc_info[1]) == "my own bug"


def test_a_listener_can_interrupt_and_no_answer_is_paid_for_twice(server, tmp_path):
    def stop(event):
        if isinstance(event, events.BaselineCompleted):
            raise KeyboardInterrupt

    agent = router.write_project(tmp_path, router.agent(server.url, budget={"max_calls": 300}, max_cycles=1), 24)
    with pytest.raises(KeyboardInterrupt):
        evaltune.optimize(agent, workers=0, on_event=stop)
    before, stream = len(server.requests), []
    result = evaltune.optimize(agent, workers=0, on_event=stream.append)
    assert 0 < before < len(server.requests) == result.summary["calls"]
    assert [event.name for event in stream if event.replayed] == ["baseline_started", "baseline"]
