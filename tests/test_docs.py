"""The manual's examples, taken from its pages."""

import re
import shlex
from pathlib import Path

import pytest

import evaltune
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.case_files.reading import read_cases
from evaltune.spec.schema.sweep import SweepSpec
from evaltune.spec.yaml_file import parse_yaml
from tests.support.command import cli, run_folders

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_yaml_example_is_valid(page):
    base = {"name": "x", "model": {"provider": "openai", "name": "gpt-4o"}, "instructions": {"inline": "Hi."}}
    Path("prompt.md").write_text("Hi.")
    for text in blocks(page, "yaml"):
        data = parse_yaml(text, page.name)
        if isinstance(data, list):
            data = {"evaluations": {"metrics": data}}
        elif "agents" in data:
            assert SweepSpec.model_validate(data).agents
            continue
        elif "budget" in data:
            data = {"evaluations": {"optimizer": data}}
        assert AgentFile.of(base | data).spec.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_commands_take_a_new_project_to_a_tuned_agent(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    [init, plan, run, apply] = [
        shlex.split(line, comments=True)[1:] for line in blocks("README.md", "sh")[1].splitlines()
    ]

    assert cli(*init).returncode == 0
    Path("router/.env").write_text("ANTHROPIC_API_KEY=test\n")
    truths = {case.input: case.label for case in read_cases(Path("router/cases.csv"))}
    replies = {"critic": {"gradient": "Define the queues.", "done": False}, "applier": {"new_text": "Better."}}
    labels = sorted(set(truths.values()))
    server.handler = lambda r: replies.get(r.role) or (truths[r.input] if r.system == "Better." else labels[0])

    assert cli(*plan).returncode == 0 and not server.requests
    assert cli(*run).stdout.startswith("Improved")
    assert cli(apply[0], *run_folders(), "--yes").returncode == 0
    assert evaltune.load("router/agent.yaml").instructions == "Better."


def test_the_agent_file_example_runs(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    Path("agent.yaml").write_text(blocks("docs/agent-file.md", "yaml")[0])
    Path("cases.csv").write_text("input,ground_truth\n" + "".join(f"{n} about billing,billing\n" for n in range(30)))
    server.handler = lambda request: "billing"

    assert evaltune.optimize("agent.yaml", workers=0).verdict == "unchanged"


def test_the_python_examples_run(capsys):
    quick_start, production, proposer = blocks("docs/python.md", "python")
    names = {"question": "x" * 150}

    exec(quick_start, names)
    Path("best.yaml").write_bytes(names["result"].best.read_bytes())
    exec(production, names)
    exec(proposer, names)
    settings = {"cases": names["cases"], "metrics": ["equality"], "params": {"limit": 10}}

    assert capsys.readouterr().out.startswith("Improved") and names["reply"] == "long"
    assert evaltune.optimize(names["answer"], proposer=names["ask"], **settings).verdict == "improved"
