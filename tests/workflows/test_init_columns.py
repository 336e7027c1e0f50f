"""`init` reads a file rightly, or refuses it by name."""

import json
from pathlib import Path

import pytest

import evaltune
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.suite import Suite
from tests.support import invoices
from tests.support.command import cli, run_folders

TALK = [{"role": role, "content": text} for role, text in [("system", "Cost: ${X}"), ("user", "Q"), ("assistant", "A")]]
SQUAD = {
    "data": [{"title": "t", "paragraphs": [{"context": "C", "qas": [{"question": "Q", "answers": [{"text": "A"}]}]}]}]
}


def started(content, **choice):
    name = "a.csv" if isinstance(content, str) else "a.json"
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    file = AgentFile.read(evaltune.init(cases=name, **choice).agent)
    return file.spec, Suite.of(file).cases[0].turns[0]


@pytest.mark.parametrize(
    ("content", "given", "truth"),
    [
        ("question,A,B,C,D,answer\nQ,a,b,c,d,B\n", {"question": "Q", "A": "a", "B": "b", "C": "c", "D": "d"}, "B"),
        ("question,context,explanation,answer,annotator\nQ,C,E,A,x\n", {"question": "Q", "context": "C"}, "A"),
        ("question,answer\nQ,A\nColours?,blue; green; pink; grey; teal\n", "Q", "A"),
        ("review,label\nQ,A\n", "Q", "A"),
        ("input,__expected\nQ,A\n", "Q", "A"),
        ([{"fields": {"input": "Q"}, "answer": "A"}], "Q", "A"),
        ([{"id": 1, "inputs": {"q": "Q", "c": "C"}, "outputs": {"a": "A"}, "metadata": {}}], {"q": "Q", "c": "C"}, "A"),
        ('input,expected_output\n"{""q"": ""Q"", ""c"": ""C""}",A\n', {"q": "Q", "c": "C"}, "A"),
        ([{"messages": TALK}], "Q", "A"),
        ([{"id": 1, "conversations": TALK}], "Q", "A"),
        ([{"input": TALK[:2], "ideal": ["A", "B"]}], "Q", "A"),
        ([{"question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}], "Q", "A"),
        (SQUAD, {"context": "C", "question": "Q"}, "A"),
        ([{"inputs": {"question": "Q"}, "outputs": {"messages": TALK}}], "Q", "A"),
        ([{"question": "Q", "expected": TALK[2]}], "Q", "A"),
        ("messages,label\nQ,A\n", "Q", "A"),
        ("question,answer\nOpen a.pdf,A\n", "Open a.pdf", "A"),
        ("source,target\nQ,A\n", "Q", "A"),
        ([{"item": {"ticket_text": "Q", "correct_label": "A"}}], "Q", "A"),
        ([{"instruction": "I", "input": "Q", "output": "A", "text": "I Q A"}], {"instruction": "I", "input": "Q"}, "A"),
        ([{"prompt": "Q", "messages": TALK, "category": "Chat"}], "Q", "A"),
        ([{"prompt": TALK[:2], "completion": TALK[2:]}], "Q", "A"),
        ([{"inputs": {"messages": TALK[1:2]}, "outputs": {"messages": TALK[1:]}}], "Q", "A"),
        ([{"inputs": {"past": TALK[1:], "q": "R"}, "outputs": {"a": "B"}}], {"past": TALK[1:], "q": "R"}, "B"),
    ],
)
def test_what_is_read(content, given, truth):
    spec, turn = started(content)
    assert (turn.inputs or turn.input, turn.ground_truth, turn.history) == (given, truth, ())
    assert spec.prompt == ("\n".join(f"{name}: {{{{{name}}}}}" for name in given) if turn.inputs else None)


@pytest.mark.parametrize(
    "row", [{"messages": TALK}, {"systemInstruction": {"parts": [{"text": "Cost: ${X}"}]}, "contents": TALK[1:]}]
)
def test_a_fine_tuning_files_system_message_becomes_the_instructions(row):
    assert started([row])[0].system_prompt == "Cost: ${X}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("What is the answer to this question?,42\nAnd to that one?,43\n", "Add a header"),
        ("Paris,France\nRome,Italy\n", "Add a header"),
        ("Frage,Antwort\nQ,A\n", "--input COLUMN --ground-truth COLUMN"),
        ("question,country,answer\nQ,Peru,A\n", "--input question --input country --ground-truth answer"),
        ("text,label,category\nQ,A,B\n", "'label' or 'category'"),
        ("user_input,response,reference\nQ,A,B\n", "--ground-truth response or --ground-truth reference"),
        ("question,category,resolution\nQ,A,B\n", "'category' or 'resolution'"),
        ("text,expected_date,expected_total\nQ,A,B\n", "'expected_date' or 'expected_total'"),
        ("source_text,target_language,translation\nQ,A,B\n", "--input source_text --ground-truth COLUMN"),
        ("text,product,score\nQ,A,1\n", "--input text --ground-truth COLUMN"),
        ("title,comment,label\nT,Q,A\n", "--input title --input comment"),
        ("clinical_note,question,answer\nN,Q,A\n", "--input clinical_note --input question"),
        ("system,instruction,output\nS,Q,A\n", "--input system --input instruction"),
        ("image,label\ngone/1.png,A\n", "names files such as gone/1.png"),
        ("question,land,scan,answer\nQ,Peru,https://x/1.png,A\n", "--input land --files scan --ground-truth answer"),
        ("input,__expected\nHi,icontains:hello\n", "promptfoo"),
        ([{"vars": {"q": "Q"}, "assert": [{"type": "equals"}]}], "promptfoo"),
        ([{"question": "Q", "answer": ["Pier 3", "Dock 3"]}], "--any-of answer"),
        ([{"story": [{"turns": [1]}], "x": 1}], r"story: \[\{turns"),
        ({"train": [["Q", "A"]], "val": [["R", "B"]]}, r"\{train: \[\[text, text\]\]"),
    ],
)
def test_what_is_refused(content, message):
    with pytest.raises(evaltune.InputError, match=message):
        started(content)
    assert not Path("agent.yaml").exists()


def test_the_user_can_say_which_column_is_which():
    _, turn = started("Nr,Frage,Land,Antwort\n1,Q,Peru,A\n", inputs=["Frage", "Land"], ground_truth="Antwort")
    assert (turn.inputs, turn.ground_truth) == ({"Frage": "Q", "Land": "Peru"}, "A")


def test_a_column_that_a_flag_spells_differently_is_not_called_unused():
    Path("a.csv").write_text("Review Text,Mood,stars\nFine,good,4\n")
    assert "Not used: stars" in evaltune.init(cases="a.csv", inputs="review_text", ground_truth="mood").notes


def test_invoices_go_from_init_to_apply_under_a_cap(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    server.handler = invoices.reader

    assert cli("init", "--cases", invoices.write_invoices(90)).returncode == 0
    done = cli("run", "--workers", 1, "--max-usd", 0.4)

    assert done.stdout.startswith("Improved"), done.stderr
    (run,) = run_folders()
    # Claude Haiku 4.5 costs $1 and $5 for a million tokens.
    billed = sum(request.usage[0] + 5 * request.usage[3] for request in server.answered) / 1e6
    assert json.loads((run / "summary.json").read_text())["usd"] == pytest.approx(billed) and billed <= 0.4
    critic = server.of_role("critic")[0]
    assert "json_fields.date: 0.00" in critic.input and invoices.images_in(critic)
    assert "json_fields.items[].price" in (run / "report.html").read_text()
    assert cli("apply", run, "--yes").returncode == 0
    assert evaltune.evaluate("agent.yaml", workers=0).loss == 0
