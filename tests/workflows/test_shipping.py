"""`apply` and `canary`."""

import csv
import json
import re
import shutil
import sys

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

import evaltune
from evaltune.cli import app
from evaltune.errors import InputError
from evaltune.stats.sequential import running_interval
from tests.support.command import cli
from tests.support.own_code import project
from tests.support.router import FIRST_DRAFT, KEY, agent, chance, router, write_project


def tuned(folder, server, cases=48, **top):
    path = write_project(folder, agent(server.url, top=top), cases)
    return path, evaltune.optimize(path, workers=0).folder


def test_apply_keeps_a_backup_the_mode_and_a_link_and_works_once(server, tmp_path):
    path = write_project(tmp_path, agent(server.url), 48)
    original, link = path.read_bytes(), tmp_path / "live.yaml"
    path.chmod(0o640)
    link.symlink_to(path)
    run = evaltune.optimize(link, workers=0).folder
    refused = cli("apply", run, input="")
    assert (refused.returncode, path.read_bytes()) == (2, original)
    assert "--yes" in refused.stderr
    assert "Improved" in refused.stdout
    assert re.search(r"^\+.*Rule for", refused.stdout, re.MULTILINE)

    assert cli("apply", run, input="y\n").returncode == 0
    assert link.is_symlink()
    assert path.read_bytes() == (run / "best.yaml").read_bytes() != original
    assert (tmp_path / "agent.yaml.bak").read_bytes() == original
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("agent.yaml*")} == {0o640}
    assert "in place already" in str(evaltune.apply(run))
    assert len(list(tmp_path.glob("*.bak"))) == 1


@pytest.mark.parametrize("there", ["pod/project", "ray/runtime_resources/working_dir_files/_ray_pkg_1"])
def test_a_run_that_was_made_elsewhere_is_applied_to_the_users_own_project(server, tmp_path, monkeypatch, there):
    path, run = tuned(tmp_path / there, server)
    original, mine = path.read_bytes(), shutil.copytree(path.parent, tmp_path / "mine")
    run = run.resolve()
    if there.startswith("pod"):
        shutil.rmtree(path.parent)
    stranger = write_project(tmp_path, agent(server.url, seed=8))
    with pytest.raises(InputError, match="project's own folder"):
        evaltune.apply(run)
    monkeypatch.chdir(mine)
    assert evaltune.apply(run).files == [mine / "agent.yaml"]
    assert (mine / "agent.yaml").read_bytes() == (run / "best.yaml").read_bytes() != original
    monkeypatch.chdir(stranger.parent)
    assert "in place already" in str(evaltune.apply(run))
    assert evaltune.canary(run, write_log(tmp_path / "live.jsonl", traffic(200, 0, 1)), workers=0).verdict == "promote"


def test_apply_takes_only_a_yes_for_a_yes(server, tmp_path):
    path, run = tuned(tmp_path, server)
    original = path.read_bytes()
    for answer, code in (("\n", 1), ("n\n", 1), ("yes, but\n", 1), ("Yes\r\n", 0)):
        assert CliRunner().invoke(app, ["apply", str(run)], input=answer).exit_code == code
        assert (path.read_bytes() == original) == bool(code)


def test_apply_refuses_a_file_that_changes_under_it_and_keeps_a_new_comment(server, tmp_path):
    path, run = tuned(tmp_path, server)
    calls, edited = len(server.requests), path.read_text() + "# A note.\n"
    with pytest.raises(InputError, match="has changed since the run"):
        evaltune.apply(run, approve=lambda _: path.write_text(edited))
    assert path.read_text() == edited
    assert evaltune.apply(run).applied
    assert path.read_text().endswith("# A note.\n")
    assert len(server.requests) == calls


def test_apply_rewrites_an_instructions_file(server, tmp_path):
    (prompt := tmp_path / "prompt.md").write_text(FIRST_DRAFT)
    path, run = tuned(tmp_path, server, instructions={"file": "prompt.md"})
    original = path.read_bytes()
    prompt.write_text("Something else.")
    with pytest.raises(InputError, match=r"prompt\.md has changed"):
        evaltune.apply(run)
    prompt.write_text(FIRST_DRAFT)
    assert evaltune.apply(run).files == [prompt]
    assert "Rule for refund" in prompt.read_text()
    assert (path.read_bytes(), (tmp_path / "prompt.md.bak").read_text()) == (original, FIRST_DRAFT)


def test_an_unproven_lead_takes_the_candidate_flag(server, tmp_path):
    path, run = tuned(tmp_path, server, cases=12)
    with pytest.raises(InputError, match="--candidate"):
        evaltune.apply(run)
    assert "not proven" in evaltune.apply(run, candidate=True).evidence
    assert path.read_bytes() == (run / "candidate.yaml").read_bytes()


def test_a_key_written_in_the_file_stays_there_and_out_of_the_diff(server, tmp_path):
    file = agent(server.url)
    del file["model"]["api_key"]
    file["model"]["api_key"] = KEY
    path = write_project(tmp_path, file, 48)
    change = evaltune.apply(evaltune.optimize(path, workers=0).folder)
    assert "api_key: [secret]" in change.diff
    assert KEY in path.read_text()


def traffic(count, control, canary, start=0):
    found = []
    for number in range(start, start + count):
        cohort, skill = ("canary", canary) if chance(number, "cohort") < 0.4 else ("control", control)
        output = "billing" if chance(number) < skill else "other"
        row = {"cohort": cohort, "input": f"Live <{number}>", "output": output, "ground_truth": "billing"}
        found.append(row | {"time": number})
    return found


def write_log(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_canary_waits_promotes_or_rolls_back_once(server, tmp_path):
    path, run = tuned(tmp_path, server, 6)
    # Added after the run. Without a shell, the last word stays one argument.
    rollback = [sys.executable, "-c", "import sys; open('undone', 'a').write(sys.argv[1])", "a; $(b)"]
    path.write_text(path.read_text() + yaml.safe_dump({"canary": {"log": "live.jsonl", "rollback": rollback}}))
    log, calls = tmp_path / "live.jsonl", len(server.requests)
    for rows, verdict in (([], "wait"), (traffic(10, 0.5, 0.9), "wait"), (traffic(600, 0.5, 0.9), "promote")):
        write_log(log, rows)
        assert evaltune.canary(run, workers=0).verdict == verdict
    assert not (tmp_path / "undone").exists()
    write_log(log, traffic(600, 0.9, 0.5, start=1000))
    with log.open("a") as file:
        file.write('{"cohort": "canary", "inp')
    done = cli("canary", run, "--log", log, "--json", "--workers", 0)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, "roll back")
    assert "has run before" in evaltune.canary(run, workers=0).rollback
    assert (tmp_path / "undone").read_text() == "a; $(b)"
    assert len(server.requests) == calls


def test_the_reply_that_ends_a_logged_conversation_is_the_output_and_no_ground_truth(server, tmp_path):
    _, run = tuned(tmp_path, server, 6)
    talk = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "wrong"}]
    log = write_log(tmp_path / "live.jsonl", [{"cohort": cohort, "messages": talk} for cohort in "ab"])
    with pytest.raises(evaltune.InputError, match="Log a ground_truth"):
        evaltune.canary(run, log, workers=0)


@pytest.mark.parametrize("columns", [{}, {"input": {"n": "input.n", "m": "input.m"}}])
def test_canary_gives_graders_the_named_inputs(tmp_path, columns):
    code = (
        "def answer(n, m, config): return config.params['level']\ndef grade(input, output): return input['n'] == output"
    )
    top = {"columns": {"input": {"n": "n", "m": "m"}}, "canary": {"columns": columns}}
    cases, search = [{"n": n, "m": 0} for n in range(8)], {"candidates": [{"params.level": 2}]}
    path = project(code, cases=cases, metrics=[{"type": "code", "grader": "app.py:grade"}], search=search, **top)
    rows = [{"cohort": cohort, "input": {"n": 1, "m": 0}, "output": text} for cohort, text in ("a0", "b1")]
    run = evaltune.optimize(path, workers=0).folder
    result = evaltune.canary(run, write_log(tmp_path / "live.jsonl", rows), workers=0)
    assert (result.control, result.canary) == (0, 1)


def test_a_failed_rollback_is_reported_and_tried_again(server, tmp_path):
    _, run = tuned(tmp_path, server, 6, canary={"rollback": "./undo.sh now"})
    log = write_log(tmp_path / "live.jsonl", traffic(300, 1, 0))
    assert "FAILED" in evaltune.canary(run, log, workers=0).rollback
    (tmp_path / "undo.sh").write_text("#!/bin/sh\n")
    (tmp_path / "undo.sh").chmod(0o755)
    assert evaltune.canary(run, log, workers=0).rollback == "The rollback command has run."


def test_canary_reads_a_table_with_its_own_column_names(server, tmp_path):
    _, run = tuned(tmp_path, server, 6, canary={"columns": {"cohort": "arm", "output": "reply", "group": "user"}})
    rows = traffic(400, 0.5, 0.9)
    with (tmp_path / "live.csv").open("w", newline="", encoding="utf-8-sig") as file:
        table = [[r["cohort"].title(), r["input"], r["output"], "billing", r["time"] % 5] for r in rows]
        csv.writer(file).writerows([["arm", "input", "reply", "expected", "user"], *table])
    # Five users are five units, however much they ask.
    result = evaltune.canary(run, tmp_path / "live.csv", workers=0)
    assert (result.verdict, result.pairs) == ("wait", 5)


@pytest.mark.parametrize(
    ("name", "last"),
    [
        ("live.csv", b'canary,"Half a ques'),
        ("live.csv", b"can"),
        ("live.csv", b"canary,,other,billing\n"),
        ("live.jsonl", b'{"cohort": "canary", "input": "Caf\xc3'),
        ("live.jsonl", b'{"cohort": "canary", "input": "", "output": "other"}\n'),
    ],
)
def test_a_torn_last_line_or_an_empty_message_does_not_hold_up_a_rollback(server, tmp_path, name, last):
    _, run = tuned(tmp_path, server, 6)
    rows = traffic(200, 1, 0)
    log = write_log(tmp_path / name, rows)
    if name.endswith("csv"):
        lines = [f"{row['cohort']},{row['input']},{row['output']},billing\n" for row in rows]
        log.write_text("cohort,input,output,expected\n" + "".join(lines))
    log.write_bytes(log.read_bytes() + last)
    result = evaltune.canary(run, log, workers=0)
    assert (result.verdict, result.rows) == ("roll back", len(rows))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"cohort": "blue", "input": "a", "output": "b"}, "the cohort is 'blue'"),
        ({"cohort": "control", "question": "a", "output": "b"}, "canary: {columns: {input"),
        ({"cohort": "control", "input": "a"}, "no row has 'output'"),
        ({"cohort": "control", "input": "a", "output": "b"}, "can score any row"),
    ],
)
def test_a_bad_log_is_refused(server, tmp_path, row, message):
    _, run = tuned(tmp_path, server, 6)
    with pytest.raises(InputError, match=message):
        evaltune.canary(run, write_log(tmp_path / "live.jsonl", [row]), workers=0)


def test_a_drifting_judge_favours_no_cohort_and_no_row_is_paid_twice(server, tmp_path):
    score = 9

    def respond(request):
        if request.model != "claude-sonnet-4-5":
            return router(request)
        verdict = {"reason": "so it is", "score": score}
        return {"first": verdict, "second": verdict} if "first" in request.schema["properties"] else verdict

    server.handler = respond
    file = agent(server.url, metrics=[{"type": "geval", "name": "apt", "criteria": "Is it apt?"}], max_cycles=1)
    file["evaluations"] |= {"model": file["model"] | {"name": "claude-sonnet-4-5"}, "calibration": {"enabled": False}}
    run = evaltune.optimize(write_project(tmp_path, file, 12), workers=0).folder
    server.requests.clear()
    # The control's rows come first, so a judge that has grown stern since would sink the canary.
    rows = sorted(traffic(300, 1, 1), key=lambda row: row["cohort"], reverse=True)
    log = write_log(tmp_path / "live.jsonl", rows[:220])
    capped = evaltune.canary(run, log, workers=0, max_calls=31)
    assert (capped.cap, len(server.requests)) == ("max_calls", 31)
    score = 2
    result = evaltune.canary(run, write_log(log, rows), workers=0, max_calls=1000)
    assert result.gain == pytest.approx(0)
    assert result.pairs > 100
    assert evaltune.canary(run, log, workers=0) == result
    assert (server.repeated(), len(server.requests)) == (0, result.calls)


def test_the_interval_holds_however_often_it_is_read():
    random, misses = np.random.default_rng(0), 0
    for _ in range(100):
        control, canary = random.uniform(0, 1, 2)
        differences = (random.random(600) < canary) - (random.random(600) < control).astype(float)
        intervals = [running_interval(differences[:size], 0.2) for size in range(5, 600, 40)]
        misses += any(not low <= canary - control <= high for low, high in intervals)
        assert intervals[-1][1] - intervals[-1][0] < 0.25
    assert misses <= 20
