"""`init` around the user's own cases and agent, and the schema for editors."""

import json
from importlib.metadata import version
from pathlib import Path

import openpyxl
import pytest
import yaml
from jsonschema import Draft202012Validator

import evaltune
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.suite import Suite
from tests.support import router
from tests.support.command import cli
from tests.support.own_code import write
from tests.test_docs import PAGES, blocks

APP = """
def answer(input, config):
    topic = input.split()[-1].rstrip(".")
    return topic if f"Rule for {topic}" in config.instructions else "other"
"""
ROWS = [(case["input"], case["ground_truth"]) for case in router.tickets(90)]


@pytest.fixture(scope="module")
def schema():
    printed = json.loads(cli("schema").stdout)
    Draft202012Validator.check_schema(printed)
    return Draft202012Validator(printed)


@pytest.mark.parametrize("folder", [".", "tuning"])
def test_the_users_own_cases_and_function_are_tuned_with_no_edit(server, monkeypatch, folder):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    table = "Tickets\n\nID;Question;Team\n" + "".join(f"{n};{a};{b}\n" for n, (a, b) in enumerate(ROWS))
    write({"app.py": APP, "cases.csv": table, ".env.example": "MINE="})

    done = cli("init", folder, "--cases", "cases.csv", "--target", "app.py:answer")

    assert "columns: {input: Question, ground_truth: Team}" in done.stdout, done.stderr
    assert (Path("cases.csv").read_text(), Path(".env.example").read_text()) == (table, "MINE=")
    assert evaltune.optimize(Path(folder, "agent.yaml"), workers=0, max_cycles=1).verdict == "improved"


def saved(name, header):
    rows = [dict(zip(header, row, strict=False)) for row in ROWS]
    if name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in [header, *ROWS]:
            book.active.append(row)
        book.save(name)
    else:
        Path(name).write_text("\n".join(map(json.dumps, rows)) if name.endswith("jsonl") else json.dumps(rows))
    return name


@pytest.mark.parametrize("name", ["a.xlsx", "a: #1.jsonl", "a.json", "a.yaml"])
@pytest.mark.parametrize(
    "header", [("input", "expected"), ("input", "label"), ("Text", "Ground Truth"), ("text: b", "007")]
)
def test_any_case_file_is_wired_up_with_its_labels(schema, name, header):
    evaltune.init("project", cases=saved(name, header))

    file = AgentFile.read(Path("project/agent.yaml"))
    assert [(case.input, case.label) for case in Suite.of(file).cases] == ROWS
    assert file.spec.response_format["enum"] == sorted(router.TOPICS)
    assert (file.spec.columns is None) == (header == ("input", "expected"))
    schema.validate(file.own_keys)


@pytest.mark.parametrize(
    ("header", "question", "truth"),
    [
        ("Ticket #,Date,Customer message,Correct department,Notes", 2, 3),
        ("question,Category,Model output,Expected result", 0, 3),
        ("question_id,userInput,is_correct,idealAnswer", 1, 3),
        ("label_text,text", 1, 0),
        ("Exported,2026-01-02\nQuestion,Answer", 0, 1),
        ("Question,Notes", 0, None),
    ],
)
def test_the_guess_passes_over_bookkeeping_and_shows_what_it_took(header, question, truth):
    write({"a.csv": f"{header}\n" + ",".join(f"cell {n}" for n in range(header.splitlines()[-1].count(",") + 1))})
    shown = f"  input: cell {question}\n  ground_truth: {'(none)' if truth is None else f'cell {truth}'}\n"
    assert shown in str(evaltune.init(cases="a.csv"))


def test_a_table_without_a_header_does_not_lose_its_first_case():
    write({"a.csv": "".join(f"{a},{b}\n" for a, b in ROWS)})
    with pytest.raises(evaltune.InputError, match="Add a header"):
        evaltune.init(cases="a.csv")


@pytest.mark.parametrize(
    ("truths", "kind", "labels"),
    [
        ([f"Send form {n} to the payroll team before Friday." for n in range(8)], "geval", None),
        ([{"team": "the payroll team", "form": n, "by": "noon on Friday"} for n in range(8)], "standard", None),
        (["Yes", "yes", "no", "no"], "standard", ["no", "yes"]),
    ],
)
def test_the_metric_and_the_labels_suit_the_ground_truths(truths, kind, labels):
    write({"a.json": json.dumps([{"question": f"q{n}", "answer": truth} for n, truth in enumerate(truths)])})
    spec = AgentFile.read(evaltune.init(cases="a.json").agent).spec
    assert (spec.evaluations.metrics[0].type, (spec.response_format or {}).get("enum")) == (kind, labels)


@pytest.mark.parametrize("target", ["bot.main:answer", "bot/main.py:answer"])
def test_a_function_in_a_package_works_from_another_folder(target):
    main = "from bot.a import A\nfrom .b import B\ndef answer(input): return A + B"
    write({"bot/__init__.py": "", "bot/a.py": "A = 'x'", "bot/b.py": "B = 'y'", "bot/main.py": main})
    write({"a.csv": "input,expected\nq,xy"})
    agent = evaltune.init("tuning", cases="a.csv", target=target).agent
    assert evaltune.evaluate(agent, workers=0).loss == 0
    write({"bot/a.py": "A = 'other'"})
    assert evaltune.evaluate(agent, workers=0).loss == 1


@pytest.mark.parametrize("target", [None, "http://127.0.0.1:9/answer"])
def test_cases_without_ground_truth_get_a_judge(target):
    evaltune.init(cases=saved("a.jsonl", ["question"]), target=target)
    assert [metric.type for metric in AgentFile.read(Path("agent.yaml")).spec.evaluations.metrics] == ["geval"]
    assert evaltune.plan("agent.yaml").trials


def test_numbers_are_scored_as_numbers():
    write({"app.py": "def answer(input): return '1200.0'", "a.csv": 'question,answer\na,1200\nb,"So\n#### 1,200"\n'})
    evaltune.init(cases="a.csv", target="app.py:answer")
    assert evaltune.evaluate("agent.yaml", workers=0).metrics == {"numeric": 1}


def test_a_target_alone_gets_the_example_cases():
    write({"app.py": APP})
    evaltune.init(target="app.py:answer")
    assert evaltune.evaluate("agent.yaml", workers=0).cases == 280


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cases": "gone.csv"}, "no such file"),
        ({"target": "gone.py:f"}, "no file"),
        ({"target": "f"}, "file.py:"),
        ({"sheet": "a"}, "--cases"),
        ({"interpreter": "python3"}, "--target"),
        ({"target": "sh agent.sh", "interpreter": "python3"}, "names none"),
        ({"target": "app:answer", "interpreter": "gone/venv"}, "neither a Python"),
    ],
)
def test_what_cannot_be_wired_up_leaves_nothing(given, message):
    with pytest.raises(evaltune.InputError, match=message):
        evaltune.init("project", **given)
    assert not Path("project").exists()


def test_the_schema_takes_the_starter_and_the_manuals_examples(schema):
    evaltune.init()
    assert Path("agent.yaml").read_text().startswith("# yaml-language-server: $schema=agent.schema.json\n")
    assert json.loads(Path("agent.schema.json").read_text()) == schema.schema
    for text in [Path("agent.yaml").read_text(), *(text for page in PAGES for text in blocks(page, "yaml"))]:
        # As an editor reads it. evaltune keeps any value under `input` as text, a price too.
        data = yaml.safe_load(text)
        if isinstance(data, list):
            data = {"evaluations": {"metrics": data}}
        if not data.keys() & {"agents", "budget", "jobs", "apiVersion"}:
            schema.validate({"name": "x"} | data)


@pytest.mark.parametrize(
    ("model", "valid"),
    [({"max_tokens": "${N}"}, True), ({"name": 4}, True), ({"temprature": 1}, False), ({"effort": "most"}, False)],
)
def test_the_schema_knows_keys_values_and_variables(schema, model, valid):
    assert schema.is_valid({"name": "x", "model": {"provider": "openai"} | model}) == valid


def test_the_command_names_its_version():
    done = cli("--version")
    assert (done.returncode, done.stdout) == (0, f"evaltune {version('evaltune')}\n")
