import csv
import datetime
import io
import json
import random

import numpy as np
import openpyxl
import pytest
import yaml

from evaltune.errors import InputError
from evaltune.spec.case_files.reading import read_cases
from evaltune.spec.case_files.rows import parse_cases
from evaltune.spec.cases import ExpectedTool, Turn

HEADER = ["input", "ground_truth"]
ROWS = [["Where is it, please?", "007"], ['Café "crème"; yes', "1.50"], ["Two\nlines", "false"]]


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8", **options):
        path = tmp_path / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content.encode(encoding))
        return read_cases(path, **options)

    return read


def pairs(cases):
    return [[case.input, case.label] for case in cases]


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets, 1):
        page = book.create_sheet(f"Sheet {number}")
        for row in rows:
            page.append(row)
    return book


@pytest.mark.parametrize(
    "text", ["| input | expected |\n|:--|--:|\n| a | x |\n", "input,expected\n-----,--------\na,x\n"]
)
def test_a_rule_under_the_header_is_no_case(read, text):
    assert pairs(read("cases.txt", text)) == [["a", "x"]]


@pytest.mark.parametrize("seed", range(10))
def test_every_format_gives_the_same_cases(read, tmp_path, seed):
    rng = random.Random(seed)
    pieces = ["a", "é😀", ",", ";", "\t", '"', "'", "\n", " ", "|", "#", ": ", "\\", "\u2028", "input"]
    rows = [[f"q{''.join(rng.choices(pieces, k=6))}?", rng.choice(["007", "no", "1.50", "12:30"])] for _ in range(9)]
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    clean = parse_cases(records, "list", base=tmp_path)
    assert pairs(clean) == rows
    texts = {
        "cases.csv": table([HEADER, *rows], rng.choice(",;\t")),
        "CASES.TSV": table([HEADER, *rows], "\t"),
        "cases.json": json.dumps(rng.choice([records, {"test_cases": records}, {"v": 1, "data": records}]), indent=1),
        "cases.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        "cases.yaml": yaml.safe_dump(rng.choice([records, {"test_cases": records}])),
    }
    for name, text in texts.items():
        encoding, newline = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), rng.choice(["\n", "\r\n", "\r"])
        assert read(name, text.replace("\n", newline), encoding) == clean, name
    assert read("cases.xlsx", workbook([HEADER, *rows])) == clean


@pytest.mark.parametrize(
    "rows",
    [
        [[" INPUT ", "Ground Truth"], *ROWS],
        [["Input", "Expected"], *ROWS],
        [["Input"], ["Exported", "today", "by", "me"], [], HEADER, *ROWS],
        [["sep=;"], HEADER, [], ["", ""], *ROWS, [" ", ""]],
        [["", "id", *HEADER, ""], *(["", "1", *row, ""] for row in ROWS)],
        [HEADER, *([text.replace("é", "e\u0301"), label] for text, label in ROWS)],
        [HEADER, ROWS[0], HEADER, *ROWS[1:]],
        [HEADER, *([text, f" {label} "] for text, label in ROWS)],
    ],
)
def test_tables_as_people_keep_them(read, rows):
    assert pairs(read("cases.csv", table(rows))) == ROWS
    assert pairs(read("cases.csv", table(rows, ";"))) == ROWS
    assert pairs(read("cases.xlsx", workbook(rows))) == ROWS


def test_a_tsv_without_quoting_keeps_its_quotation_marks(read):
    assert pairs(read("cases.tsv", 'input\texpected\n"Hi" she said\ta\n')) == [['"Hi" she said', "a"]]


@pytest.mark.parametrize("typed", ["1.50", "false", "1e3", "12345678901234567890123"])
def test_numbers_and_booleans_stay_as_typed(read, typed):
    columns = {"input": "q", "expected": "a"}
    assert read("cases.jsonl", f'{{"input": "x", "expected": {typed}}}')[0].label == typed
    assert read("cases.yaml", f"- {{input: x, expected: {typed}}}")[0].label == typed
    assert read("cases.yaml", f"- {{q: x, a: {typed}, other: 1}}", columns=columns)[0].label == typed


def test_columns_replace_the_usual_names(read):
    text = "Text,input,name\nhello,ignored,greeting\n"
    [case] = read("cases.csv", text, columns={"input": "text", "ground_truth": "name", "group": "name"})
    assert (case.input, case.label, case.group) == ("hello", "greeting", "greeting")
    assert case.name == f"case-{case.id[:8]}"


def test_lists_in_cells(read):
    rows = [
        ["input", "tags", "expected_tools", "retrieval_context"],
        ["a", "x, y", "search", "[1] One, two."],
        ["b", "['x', 'y']", '[{"name": "search"}]', '["[1] One, two."]'],
    ]
    found = [(c.tags, c.turns[0].expected_tools, c.turns[0].retrieval_context) for c in read("c.csv", table(rows))]
    assert found == [(("x", "y"), (ExpectedTool("search"),), ("[1] One, two.",))] * 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.csv", "text,category\na,b\n", "'text', 'category'.*columns:\n  input: text\n  ground_truth: category"),
        ("c.csv", "question,kind\nwhat is stdin?,input\n", "no 'input' column"),
        ("c.csv", "input,answer\na,b\n", "'answer' would be ignored.*ground_truth: answer"),
        ("c.csv", "input,ground_trth\na,b\n", "Did you mean 'ground_truth'"),
        ("c.csv", "input,expected,ground_truth\na,b,c\n", "both 'expected' and 'ground_truth'"),
        ("c.csv", "input,expected\nHello, you,b\n", "row 2: there are more cells"),
        ("c.csv", "input,expected\na,b\n1 row in all\n", "row 3: the row ends before the column 'expected'"),
        ("c.csv", 'input,expected\na,b\n"open,c\nd,e\n', "row 3: a quoted cell"),
        ("c.csv", "input,expected\n,b\n", "row 2: the input is empty"),
        ("c.csv", "input,expected\n", "no cases"),
        ("c.csv", "input,expected\na,1\nTotal,1\n", "row 3: this looks like a total"),
        ("c.csv", "input,expected\n#NAME?,b\n", "row 2: a cell holds the spreadsheet error"),
        ("c.csv", "", "no cases"),
        ("c.jsonl", '{"input": "a"}\n\n{"input": "b",}', "line 3, column 15: this is not valid JSON"),
        ("c.jsonl", '{"input": "a"}\n{"input": "b", "expectd": 1}', "line 2: .*Did you mean 'expected'"),
        ("c.jsonl", '{"input": "a", "input": "b"}', "'input' is set twice"),
        ("c.jsonl", '{"input": "\\ud83d"}', "cannot be stored"),
        ("c.json", '{"input": ["a", "b"], "expected": ["c", "d"]}', "laid out by column"),
        ("c.json", '["a"]', "case 1: a case must be a mapping"),
        ("c.yaml", "- inptu: a", "Did you mean 'input'"),
        ("c.yaml", "- {input: a, colour: red}", "'colour' is not a key of a case"),
        ("c.yaml", "- {input: a, turns: [{input: b}]}", "cannot have its own 'input'"),
        ("c.yaml", "- turns: [{input: a}, {input: b, expcted: c}]", "turn 2, .*Did you mean 'expected'"),
        ("c.yaml", "- {input: a, expected_tools: [{name: f, count: 0}]}", "whole number from 1"),
        ("c.yaml", "- {input: a, files: [{path: a.docx, type: word}]}", "type 'word' are not supported"),
        ("c.yaml", '- {input: a, files: [{url: "http://127.0.0.1/a", type: text}]}', "`url` is not supported"),
        ("c.yaml", "- {input: a, files: [{path: gone.txt, type: text}]}", "case 1: .*gone.txt: there is no such"),
        ("c.xlsx", "input\na\n", "not a readable xlsx"),
        ("c.xls", "", "Save it as"),
        pytest.param("c.json", "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("c.csv", "input\n" + "a" * 4_000_001, "limit of 4,000,000", id="long cell"),
        pytest.param("c.json", json.dumps([{"input": "a" * 4_000_001}]), "limit of 4,000,000", id="long case"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(read, name, text, message):
    with pytest.raises(InputError, match=f"(?s){name}.*{message}"):
        read(name, text)


@pytest.mark.parametrize(("name", "text"), [("c.csv", "q,answer\na,b"), ("c.jsonl", '{"q": "a", "answer": "b"}')])
def test_mistakes_in_columns_are_named(read, name, text):
    with pytest.raises(InputError, match=r"no column 'anser'.*Did you mean 'answer'"):
        read(name, text, columns={"input": "q", "ground_truth": "anser"})
    with pytest.raises(InputError, match="The field comes first"):
        read(name, text, columns={"q": "input"})


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (18.0, "General", "18"),
        (0.1 + 0.2, "General", "0.3"),
        (1.5, "0.00", "1.50"),
        (7, "000", "007"),
        (0.125, "0%", "13%"),
        (1200, '"$"#,##0.00', "$1,200.00"),
        (-3, "0.0#", "-3.0"),
        (False, "General", "FALSE"),
        (datetime.time(9, 30), "h:mm", "9:30"),
        (datetime.date(2024, 1, 2), "yyyy\\-mm\\-dd", "2024-01-02"),
    ],
)
def test_cells_read_as_the_spreadsheet_shows_them(read, value, number_format, shown):
    book = workbook([HEADER, ["a", value]])
    book.active["B2"].number_format = number_format
    assert read("cases.xlsx", book)[0].label == shown


@pytest.mark.parametrize(
    ("value", "message"),
    [("=1+1", "B2 has no saved result"), ("#N/A", "B2 shows the error"), (datetime.date(2024, 1, 2), "as Text")],
)
def test_cells_of_unknown_text_are_refused(read, value, message):
    book = workbook([HEADER, ["a", value]])
    book.active["B2"].number_format = "mm-dd-yy"
    with pytest.raises(InputError, match=message):
        read("cases.xlsx", book)


def test_a_merged_cell_fills_all_its_rows(read):
    book = workbook([HEADER, ["a", "x"], ["b"], ["c"], ["d"]])
    book.active.merge_cells("B2:B4")
    assert [case.label for case in read("cases.xlsx", book)] == ["x", "x", "x", None]


def test_choosing_a_sheet(read):
    assert pairs(read("cases.xlsx", workbook([["Notes"]], [HEADER, *ROWS]))) == ROWS
    book = workbook([HEADER, ["a", "b"]], [HEADER, *ROWS])
    assert pairs(read("cases.xlsx", book, sheet="sheet 2")) == ROWS
    with pytest.raises(InputError, match=r"several sheets hold cases \(Sheet 1, Sheet 2\)"):
        read("cases.xlsx", book)
    with pytest.raises(InputError, match="Did you mean 'Sheet 2'"):
        read("cases.xlsx", book, sheet="Shet 2")


def test_a_conversation(read, tmp_path):
    (tmp_path / "notes.txt").write_text("Opens at 9.\n")
    text = """
    - name: 1.10
      evaluations: [{type: standard, metric: equality}]
      turns:
        - input: When?
          files: [{path: notes.txt, type: text, description: Hours}]
          expected_tools: [search, {name: hours, args: {name: 1}, count: 2}]
        - {input: Sure?, expected: no, evaluations: [{type: code}], turn_config: {input: 1.5}}
    """
    [case] = read("cases.yaml", text)
    assert case.name == "1.10"
    assert case.turns == (
        Turn(
            "File: notes.txt (Hours)\nOpens at 9.\n\nWhen?",
            expected_tools=(ExpectedTool("search"), ExpectedTool("hours", {"name": 1}, 2)),
            evaluations=({"type": "standard", "metric": "equality"},),
        ),
        Turn("Sure?", "no", evaluations=({"type": "code"},), turn_config={"input": 1.5}),
    )


def test_variables_in_cases_stay_as_written(read, monkeypatch):
    monkeypatch.setenv("X", "a value")
    assert read("cases.yaml", "- {input: ${X} $${X}}")[0].input == "${X} $${X}"
    assert read("cases.csv", "input\n${X}")[0].input == "${X}"


def test_python_values_become_text(tmp_path):
    values = [{"é": [1, None]}, 0, False, 1.5, np.int64(3), float("nan"), ""]
    cases = parse_cases(({"input": 0, "expected": value} for value in values), "cases", base=tmp_path)
    assert pairs(cases) == [["0", label] for label in ['{"é": [1, null]}', "0", "false", "1.5", "3", None, None]]


def test_names_are_unique_whatever_the_order(tmp_path):
    rows = [{"name": "same", "input": text, "group": group} for text, group in ["a1", "b1", "b2", "b2"]]
    rows += [{"input": "c"}, {"input": "c"}, {"name": "alone", "input": "c"}]
    cases = parse_cases(rows, "cases", base=tmp_path)
    assert len({case.name for case in cases}) == len(rows)
    assert (cases[0].name, cases[-1].name) == (f"same-{cases[0].id[:8]}", "alone")
    assert cases[-1].id == cases[-2].id
    assert set(parse_cases(rows[::-1], "cases", base=tmp_path)) == set(cases)
