"""The guide's workflow. Its shell steps run as they are written, and this file stands in for GitHub."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.support.guide import blocks

PAGE = "docs/guides/guard-a-merge.md"
[WORKFLOW] = [block.text for block in blocks(PAGE) if block.path == ".github/workflows/evaltune.yml"]
STEPS = yaml.safe_load(WORKFLOW)["jobs"]["compare"]["steps"]
CASES = 280


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def git(*arguments):
    subprocess.run(["git", *map(str, arguments)], check=True, capture_output=True)


class Job(NamedTuple):
    status: int
    log: str
    summary: str
    verdict: str | None


def run_job(workspace, branch, *, key="made-up-key", cap="--max-usd 2"):
    """On a clean runner, which has only the cache of the job before."""
    for name in ("base", "head"):
        shutil.rmtree(workspace / name, ignore_errors=True)
    for name in ("result.json", "report.html"):
        (workspace / name).unlink(missing_ok=True)
    git("clone", "--branch", "main", ".", workspace / "head")
    git("-C", workspace / "head", "merge", "--no-ff", "-m", "Merge", f"origin/{branch}")
    summary = workspace / "summary.md"
    summary.write_text("")
    runner = os.environ | {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_ENV": str(workspace / "env")}
    runner.pop("OPENAI_API_KEY", None)
    values = {"${{ secrets.OPENAI_API_KEY }}": key, "${{ secrets.OPENAI_API_KEY != '' }}": json.dumps(bool(key))}
    status, log = 0, ""
    for step in STEPS:
        if "run" in step and step["name"] != "Install" and (not status or "if" in step):
            variables = runner | {name: values[value] for name, value in step.get("env", {}).items()}
            command = ["bash", "-e", "-c", step["run"].replace("--max-usd 2", cap)]
            done = subprocess.run(command, cwd=workspace, env=variables, capture_output=True, text=True)
            status, log = status or done.returncode, log + done.stdout + done.stderr
    result = workspace / "result.json"
    verdict = json.loads(result.read_text() or "{}").get("verdict") if result.exists() else None
    return Job(status, log, summary.read_text(), verdict)


def branch(name, file, old, new):
    git("switch", "--create", name, "main")
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    git("commit", "--all", "--message", name)
    return name


@pytest.fixture
def guide(reader, monkeypatch):
    """Its reader, in the repository of step 1."""
    for variable in ("AUTHOR_NAME", "AUTHOR_EMAIL", "COMMITTER_NAME", "COMMITTER_EMAIL"):
        monkeypatch.setenv(f"GIT_{variable}", "reader@example.com")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    Path("router").mkdir()
    monkeypatch.chdir("router")
    following = reader(PAGE, ray=False)
    following.follow("1.")
    return following


def test_a_worse_prompt_is_caught_on_the_readers_machine(guide):
    printed = guide.follow("2.")

    assert "Verdict: worse" in printed and "(other)" not in printed


@needs("jq")
def test_the_workflow_passes_an_equal_branch_and_fails_worse_ones_without_paying_twice(guide, server, tmp_path):
    workspace = tmp_path / "runner"

    capped = run_job(workspace, branch("equal", "app.py", "reply", "response"), cap="--max-usd 0.002")
    assert (capped.status, capped.verdict) == (1, None) and "max_usd was reached" in capped.log
    assert 0 < len(server.requests) < CASES

    equal = run_job(workspace, "equal")
    assert (equal.status, equal.verdict) == (0, "same"), equal.log
    assert len(server.requests) == CASES

    prompt = run_job(workspace, branch("prompt", "prompt.md", "word.", "word. When in doubt, reply technical."))
    assert (prompt.status, prompt.verdict) == (3, "worse"), prompt.log
    assert "worse" in prompt.summary and (workspace / "report.html").exists()
    assert len(server.requests) == 2 * CASES

    code = run_job(workspace, branch("code", "app.py", "message.content", "message.content[:7]"))
    assert (code.status, code.verdict) == (3, "worse"), code.log
    assert len(server.requests) == 2 * CASES


def test_a_fork_fails_with_the_reason_and_spends_nothing(guide, server, tmp_path):
    fork = run_job(tmp_path / "runner", branch("fork", "app.py", "reply", "response"), key="")

    assert fork.status == 1 and "forks get no secrets" in fork.log and not server.requests


def test_no_expression_stands_in_a_shell_line():
    assert not [step for step in STEPS if re.search(r"\$\{\{", step.get("run", ""))]


@needs("actionlint")
def test_actionlint_accepts_the_workflow():
    done = subprocess.run(["actionlint", "-"], input=WORKFLOW, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout
