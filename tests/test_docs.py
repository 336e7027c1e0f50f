"""The manual's examples, taken from its pages."""

import re
from pathlib import Path

import pytest

import evaltune
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.schema.sweep import SweepSpec
from evaltune.spec.yaml_file import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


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
        elif "jobs" in data or "apiVersion" in data:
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
