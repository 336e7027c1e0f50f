"""Named inputs, paths, conversations, `any_of`, Parquet, data frames, images and PDFs, as they are read."""

import base64
import csv
import datetime
import json
import random
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from pydantic import BaseModel

from evaltune.errors import InputError
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.case_files.reading import read_cases
from evaltune.spec.cases import ExpectedTool, LoggedMessage
from evaltune.spec.splits import count_clusters
from evaltune.spec.suite import Suite
from tests.support.invoices import pdf, png

FORMATS = ("jsonl", "json", "yaml", "csv", "parquet")


def saved(rows, ending="jsonl"):
    path = Path(f"cases.{ending}")
    if ending == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif ending == "csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    else:
        text = {"jsonl": "\n".join(map(json.dumps, rows)), "json": json.dumps(rows), "yaml": yaml.safe_dump(rows)}
        path.write_text(text[ending])
    return path


def suite(cases, **top):
    agent = {"name": "x", "target": {"python": print}, "test_cases": cases}
    return Suite.of(AgentFile.of(agent | top)).cases


def says(*texts, first="user"):
    roles = [first] * (first == "system") + ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def test_a_plain_case_keeps_the_id_that_format_1_gave_it():
    assert suite([{"input": "a", "ground_truth": "b"}])[0].id == "465a685f333df03ab59ecb9d459afe06"


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_named_inputs_and_paths_read_the_same_in_every_format(ending, seed):
    pieces, chance = ["{{c}}", "é", '"', ",", "\n", "[0]", "${X}", "007", " "], random.Random(seed)
    texts = [f"q{''.join(chance.choices(pieces, k=5))}?" for _ in range(5)]
    rows = [{"inputs": {"q": q, "n": [1, 2]}, "c": "007", "outputs": [{"a": "x"}, {"a": q}]} for q in texts]
    columns = {"input": {"question": "inputs.q", "country": "c", "n": "inputs.n"}, "ground_truth": "outputs[-1].a"}
    cases = read_cases(saved(rows, ending), columns=columns | {"tags": "outputs[*].a"})
    assert [(case.turns[0].inputs, case.label, case.tags) for case in cases] == [
        ({"question": q, "country": "007", "n": [1, 2]}, q, ("x", q)) for q in texts
    ]


def test_a_column_may_be_named_like_a_path_and_an_input_may_be_missing():
    rows = [{"inputs.q": "a", "inputs": {"q": "no"}, "c": 1.5}, {"inputs.q": "b"}]
    cases = read_cases(saved(rows), columns={"input": {"q": "inputs.q", "c": "c"}})
    assert [case.turns[0].inputs for case in cases] == [{"q": "a", "c": "1.5"}, {"q": "b", "c": ""}]


def test_json_that_is_cut_off_in_one_cell_is_not_read_as_empty():
    rows = [{"q": "Q", "more": '{"c": "Peru"}'}, {"q": "R", "more": '{"c": "Pe'}]
    with pytest.raises(InputError, match=r"row 3: a path .* is not a JSON object or list"):
        read_cases(saved(rows, "csv"), columns={"input": {"q": "q", "c": "more.c"}})


def test_a_number_deep_in_yaml_stays_as_typed():
    Path("c.yaml").write_text("- {inputs: {price: 1.50}, out: [2.10]}")
    [case] = read_cases(Path("c.yaml"), columns={"input": {"price": "inputs.price"}, "expected": "out[0]"})
    assert (case.turns[0].inputs, case.label) == ({"price": "1.50"}, "2.10")


def test_one_row_can_hold_many_cases():
    asked = [{"question": f"q{n}", "answers": [{"text": "a"}, {"text": f"b{n}"}]} for n in range(2)]
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": c, "qas": asked} for c in "xy"]}]}))
    inputs = {"context": "paragraphs[].context", "question": "paragraphs[].qas[].question"}
    cases = read_cases(Path("squad.json"), columns={"input": inputs, "any_of": "paragraphs[].qas[].answers[*].text"})
    assert [(*case.turns[0].inputs.values(), case.turns[0].any_of) for case in cases] == [
        (context, f"q{n}", ("a", f"b{n}")) for context in "xy" for n in range(2)
    ]
    with pytest.raises(InputError, match=r"The row is \{paragraphs: \[\{context: text, qas: \[\{question"):
        read_cases(Path("squad.json"))


def test_a_mapping_is_named_inputs_only_where_the_agent_file_uses_names():
    rows = [{"input": {"a": 1}}]
    assert [(t.input, t.inputs) for t in suite(rows)[0].turns] == [('{"a": 1}', None)]
    assert suite(rows, prompt="{{a}}")[0].turns[0].inputs == {"a": "1"}


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("key", ["messages", "input"])
def test_a_final_assistant_message_is_the_ground_truth(ending, key):
    [case] = read_cases(saved([{key: says("Hi", "Hello", "Where?", "Pier 3")}], ending))
    [turn] = case.turns
    assert (turn.input, turn.ground_truth) == ("Where?", "Pier 3")
    assert turn.history == (LoggedMessage("user", "Hi"), LoggedMessage("assistant", "Hello"))


@pytest.mark.parametrize(
    "row",
    [
        {"input": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"input": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"input": {"messages": [{"type": "human", "content": "Q"}]}, "expected": "A"},
        {"messages": says([{"type": "text", "text": "Q"}], "what some model said"), "ground_truth": "A"},
        {"input": "Q", "messages": 12, "system": "crm", "ground_truth": "A"},
        {"input": [{"type": "human", "data": {"content": "Q"}}], "expected": {"type": "ai", "data": {"content": "A"}}},
        {"input": [{"lc": 1, "type": "constructor", "kwargs": {"type": "human", "content": "Q"}}], "expected": "A"},
        {"messages": says("Q", "what some model said"), "expected": says("Q", "A")},
    ],
)
def test_other_spellings_of_a_conversation(row):
    assert [(case.input, case.label) for case in read_cases(saved([row]))] == [("Q", "A")]


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}],
            },
            {"role": "tool", "content": "7"},
        ),
        (
            {"type": "function_call", "name": "f", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "output": 7},
        ),
        (
            {"role": "assistant", "content": [{"toolUse": {"name": "f", "input": {"a": 1}}}]},
            {"role": "user", "content": [{"toolResult": {"content": []}}]},
        ),
    ],
)
def test_tool_calls_after_the_question_are_expected(call, result):
    [case] = suite([{"messages": [*says("Q"), call, result, says("", "A")[1]]}])
    assert (case.label, case.turns[0].expected_tools) == ("A", (ExpectedTool("f", {"a": 1}),))


def test_bedrocks_images_are_read():
    image = {"image": {"format": "png", "source": {"bytes": base64.b64encode(png(1)).decode()}}}
    assert suite([{"messages": says([{"text": "Q"}, image])}])[0].media[0].read() == png(1)


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"input": "Q", "system": "S"}, None, "`system` goes only with `messages`"),
        ({"input": "Q", "s": "S"}, {"system": "s"}, "`system` goes only with `messages`"),
        ({"input": "Q", "messages": says("Q")}, None, "'messages' stands in place of the input"),
    ],
)
def test_a_field_that_would_be_dropped_is_refused(row, columns, message):
    with pytest.raises(InputError, match=message):
        suite([row], columns=columns)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_text_called_any_of_beside_a_ground_truth_must_be_named(ending):
    path = saved([{"input": "Q", "ground_truth": "A", "any_of": "B"}], ending)
    with pytest.raises(InputError, match="both a ground truth and a text under any_of"):
        read_cases(path)
    assert read_cases(path, columns={"any_of": "any_of"})[0].turns[0].any_of == ("A", "B")


def test_a_column_called_any_of_does_not_add_to_a_named_ground_truth():
    [case] = read_cases(saved([{"q": "Q", "a": "A", "any_of": "B"}]), columns={"input": "q", "ground_truth": "a"})
    assert (case.label, case.turns[0].any_of) == ("A", ())


def test_only_a_system_message_that_all_share_gives_way_to_the_instructions():
    same = suite([{"messages": says("Old prompt", f"q{n}", "a", first="system")} for n in range(3)])
    own = suite([{"system": f"Customer {n}", "messages": says("q", "a")} for n in range(3)])
    assert [case.turns[0].history for case in same] == [()] * 3
    assert [case.turns[0].history[0].text for case in own] == ["Customer 0", "Customer 1", "Customer 2"]
    assert len({case.id for case in own}) == 3


@pytest.mark.parametrize("ending", FORMATS)
def test_any_of(ending):
    [case] = read_cases(saved([{"input": "q", "any_of": ["Pier 3, north", "007"]}], ending))
    assert (case.label, case.turns[0].any_of) == ("Pier 3, north", ("Pier 3, north", "007"))


def test_an_image_is_the_same_however_it_is_given():
    Path("a.png").write_bytes(data := png(1))
    Path("b.jpg").write_bytes(data)
    text = base64.b64encode(data).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}},
        {"type": "input_image", "image_url": f"data:image/png;base64,{text}"},
        {"inlineData": {"mimeType": "image/png", "data": text}},
    ]
    files = ["a.png", [{"path": "b.jpg", "type": "image"}], {"bytes": data, "path": None}, [data]]
    rows = [{"input": "Q", "files": each} for each in files] + [{"messages": says([p, "Q"])} for p in parts]
    cases = suite(rows)
    assert len({case.id for case in cases}) == len({id(case.media[0]) for case in cases}) == 1
    assert (cases[0].media[0].type, cases[0].media[0].width, cases[0].media[0].read()) == ("image/png", 40, data)


def test_one_question_about_many_images_is_many_clusters():
    rows = [{"input": "What is shown in this picture of ours?", "files": png(n), "expected": "cat"} for n in range(40)]
    assert count_clusters(suite(rows)) == 40


def test_a_path_may_start_beside_the_case_file():
    Path("data").mkdir()
    Path("data/a.pdf").write_bytes(pdf(3))
    Path("data/c.csv").write_text("scan,expected\na.pdf,x\n")
    [case] = read_cases(Path("data/c.csv"), columns={"files": "scan"}, base=Path())
    assert (case.input, case.media[0].pages) == ("", 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: png(0, (8001, 1)), "limit of 8,000 pixels"),
        (lambda: png(0) + bytes(20 * 2**20), "limit of 20 MB"),
        (lambda: bytes(33 * 2**20), "limit of 32 MB"),
        (lambda: png(0)[:-20], "not a readable PNG"),
        (lambda: png(0, kind="TIFF"), "not a readable PNG"),
        (lambda: pdf(101), "101 pages"),
        (lambda: pdf()[:60], "damaged or has a password"),
    ],
)
def test_a_file_that_cannot_be_sent_is_refused_by_name(content, message):
    Path("a.png").write_bytes(content())
    with pytest.raises(InputError, match=rf"case 1: .*a\.png: .*{message}"):
        suite([{"input": "Q", "files": "a.png"}])


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"a": {"b": 1}}, {"input": "a.c"}, r"no row has 'a\.c'.*'a' is \{b: value\}"),
        ({"a": 1}, {"input": {"x": "a", "y": "b"}}, "no column 'b'"),
        ({"a": 1}, {"input": "a", "ground_truth": {"x": "a"}}, "Only `input` can name several"),
        ({"messages": says("", "A")}, None, "no message of the user's"),
        ({"messages": [*says("Q"), {"role": "narrator", "content": "x"}]}, None, "in message 2, the role"),
        ({"messages": says([{"type": "input_audio", "input_audio": {}}])}, None, "'input_audio' is not supported"),
        ({"messages": says([{"type": "image_url", "image_url": {"url": "https://a/b.png"}}])}, None, "Download it"),
        ({"messages": "Hello"}, None, "must be a list"),
        ({"turns": says("Q")}, None, "Call it `messages`"),
        ({"train": [["a", "b"]], "val": [["c", "d"]]}, None, r"several lists: \{train: \[\[text, text\]\], val"),
    ],
)
def test_what_cannot_be_read_is_named(row, columns, message):
    with pytest.raises(InputError, match=message):
        read_cases(saved([row]), columns=columns)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,__expected\nHi,icontains:hello\n", "promptfoo's assertions"),
        ("input,any_of\nHi,a; b\n", "one answer or several"),
    ],
)
def test_cells_that_could_be_misread_are_refused(text, message):
    Path("c.csv").write_text(text)
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read_cases(Path("c.csv"))


def test_parquet_values_and_class_labels():
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["neg", "pos"]}}}}
    table = pa.table({"day": [datetime.date(2026, 1, 2)], "label": [1], "image": [{"bytes": png(1), "path": "a"}]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), "c.parquet")
    [case] = read_cases(Path("c.parquet"), columns={"input": "day", "ground_truth": "label", "files": "image"})
    assert (case.input, case.label, case.media[0].read()) == ("2026-01-02", "pos", png(1))


@pytest.mark.parametrize(
    ("rows", "length", "message"), [(1_000_001, 1, "limit of 1,000,000"), (600, 10**6, "limit of 512 MB")]
)
def test_parquet_limits(rows, length, message):
    column = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), ["x" * length])
    pq.write_table(pa.table({"input": column}), "c.parquet", store_schema=False)
    with pytest.raises(InputError, match=message):
        read_cases(Path("c.parquet"))


def test_a_cut_off_parquet_file_is_refused():
    path = saved([{"input": "a"}], "parquet")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a readable Parquet"):
        read_cases(path)


class Row(BaseModel):
    input: str
    expected: int | None


@pytest.mark.parametrize(
    "rows",
    [
        lambda: pd.DataFrame({"id": [7, 8], "input": ["a", "b"], "expected": [3, None]}),
        lambda: pd.DataFrame({"input": ["a", "b"], "expected": pd.array([3, pd.NA])}).itertuples(index=False),
        lambda: pa.table({"id": [7, 8], "input": ["a", "b"], "expected": [3, None]}),
        lambda: (Row(input=text, expected=number) for text, number in [("a", 3), ("b", None)]),
        lambda: zip("ab", [3, None], strict=True),
    ],
)
def test_rows_from_python(rows):
    assert [(case.input, case.label) for case in suite(rows())] == [("a", "3"), ("b", None)]
