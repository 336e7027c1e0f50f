import asyncio
import json
import os
import pty
import re
import time
from contextlib import suppress

import pytest
import yaml

import evaltune
from evaltune.report.status import Status
from tests.support import router
from tests.support.command import cli, rows, run_folders, start
from tests.support.server import Fail

# What HoloDeck's readers expect of each event.
HOLODECK = {
    "run_started": {"run_id", "agent", "max_cycles", "axes", "loss_weights", "started_at"},
    "baseline": {"loss"},
    "cycle_started": {"cycle", "of"},
    "phase_started": {"cycle", "phase"},
    "trial_started": {"trial_id", "cycle", "phase", "params", "textual_axis", "edit_summary"},
    "trial": {"trial_id", "cycle", "phase", "loss", "baseline_loss", "accepted", "error", "best_loss"},
    "phase_completed": {"trials", "accepted"},
    "cycle_completed": {"accepted", "best_loss", "stop_reason"},
    "run_completed": {"run_id", "baseline_loss", "best_loss", "accepted", "cycles", "artifacts"},
}


@pytest.fixture
def agent(server, tmp_path):
    def unruly(request):
        reply = router.router(request)
        return reply | {"summary": "\x1b[2J[bold]é"} if request.role == "applier" else reply

    server.handler = unruly
    return router.write_project(tmp_path, router.agent(server.url, budget={"max_calls": 900}, max_cycles=1), 48)


def stream(agent):
    done = cli("run", agent, "--workers", 0, "--progress", "json")
    assert done.stdout.isascii()
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_json_progress_is_the_versioned_stream_that_the_folder_keeps(agent):
    events = stream(agent)
    assert {event["schema"] for event in events} == {"evaltune.progress/v1"}
    for name, fields in HOLODECK.items():
        assert fields <= next(event for event in events if event["event"] == name).keys()
    names = [event["event"] for event in events]
    assert events[names.index("run_started") :] == rows(run_folders()[0] / "events.jsonl")
    assert events[-1]["spent"]["calls"] == events[-1]["calls"]
    [again] = stream(agent)
    assert (again["event"], again["verdict"]) == ("run_completed", "improved")


def test_an_error_ends_the_stream_and_a_resume_repeats_nothing(server, agent):
    answer = server.handler
    server.handler = lambda request: Fail(401) if len(server.of_role("critic")) > 2 else answer(request)
    first = stream(agent)
    assert (first[-1]["event"], first[-1]["fatal"]) == ("error", True)
    server.handler = answer
    trials = [event["trial_id"] for event in first + stream(agent) if event["event"] == "trial"]
    assert trials == [trial["trial_id"] for trial in rows(run_folders()[0] / "trials.jsonl")]


def test_plain_progress_goes_to_stderr_and_cannot_steer_a_terminal(agent):
    done = cli("run", agent, "--workers", 0)
    assert done.stdout.startswith("Improved")
    assert re.search(r"1  new lead +\+[\d.]+ on +\d+ cases +\[2J\[bold\]é", done.stderr)
    assert "\x1b" not in done.stderr and "Gate passed" in done.stderr


def test_the_status_shows_a_change_of_loss_only_once_the_lead_has_moved(agent):
    status, stages = Status(), []

    def note(event):
        status.update(event)
        if isinstance(event, evaltune.events.TrialCompleted):
            stages.append((event.accepted, "→" in status.stage))

    search = {"candidates": [{"model.max_tokens": 99}, {"model.max_tokens": 98}]}
    file = yaml.safe_load(agent.read_text())
    file["evaluations"]["optimizer"] |= search
    agent.write_text(yaml.safe_dump(file))
    evaltune.optimize(agent, workers=0, on_event=note)
    moved = [accepted for accepted, _ in stages].index(True)
    assert moved and [arrow for _, arrow in stages] == [n >= moved for n in range(len(stages))]


def test_a_terminal_gets_a_live_panel(server, agent):
    async def handler(request, answer=server.handler):
        while request.role == "critic" and b"textual, proposing" not in shown and time.time() < request.arrived + 30:
            await asyncio.sleep(0.01)
        return answer(request)

    server.handler = handler
    screen, terminal = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "100"}, b""
    with start("run", agent, "--workers=0", stdout=None, stderr=terminal, env=environment) as running:
        os.close(terminal)
        with suppress(OSError):
            while chunk := os.read(screen, 65536):
                shown += chunk
    os.close(screen)
    assert running.returncode == 0
    assert b"textual, proposing" in shown and re.search(rb"\d+ of 900 calls", shown)
    assert b"\x1b[2J" not in shown
    # The cursor is given back.
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
