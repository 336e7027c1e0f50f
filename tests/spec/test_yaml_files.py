import copy
import json
import random

import pytest
import yaml

from evaltune.errors import InputError
from evaltune.spec.files import read_text
from evaltune.spec.yaml_edit import set_values
from evaltune.spec.yaml_file import parse_yaml, read_yaml


def parse(text):
    return parse_yaml(text, "agent.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_saved_forms_give_the_same_data(tmp_path, encoding, newline):
    path = tmp_path / "agent.yaml"
    path.write_text("name: café\ninline: |\n  a\n  b\n", encoding=encoding, newline=newline)
    assert read_yaml(path) == {"name": "café", "inline": "a\nb\n"}


def test_unreadable_files_name_the_fix(tmp_path):
    (tmp_path / "cases.csv").write_bytes("input\ncafé\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"line 2: .* Save the file with the encoding UTF-8"):
        read_text(tmp_path / "cases.csv")
    with pytest.raises(InputError, match=r"no such file. Did you mean 'cases.csv'"):
        read_text(tmp_path / "case.csv")
    (tmp_path / "router").mkdir()
    (tmp_path / "router/agent.yaml").touch()
    with pytest.raises(InputError, match=r"no such file. Did you mean \S*/router/agent.yaml"):
        read_text(tmp_path / "agent.yaml")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
    with (tmp_path / "large.yaml").open("wb") as file:
        file.truncate(65 * 1024 * 1024)
    with pytest.raises(InputError, match="limit of 64 MB"):
        read_yaml(tmp_path / "large.yaml")


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        *[(text, text) for text in ("no", "on", "12:30", "007", "2024-01-02", "1_000", "1.2.3", "=", "${X}")],
        *[("1e-6", 1e-6), (".5", 0.5), ("-3", -3), ("0", 0), ("0x1f", 31), ("1.50", 1.5), ("-.inf", -1e999)],
        *[("true", True), ("FALSE", False), ("~", None), ("", None), ("'1'", "1"), ("!!str 1", "1")],
    ],
)
def test_scalars_follow_yaml_1_2(typed, value):
    assert repr(parse(f"key: {typed}")["key"]) == repr(value)


@pytest.mark.parametrize("typed", ["false", "1.50", "007", "12:30", "no", "1e3", "NULL"])
def test_text_is_kept_as_typed(typed):
    data = parse(f"x: &x {typed}\ncases: [{{input: *x, expected: {typed}, tags: [{typed}]}}]")
    assert data["cases"] == [{"input": typed, "expected": typed, "tags": [typed]}]


def test_free_form_blocks_keep_their_types():
    text = "params: {name: 1, deep: [{input: true}]}\nground_truth: {name: 2}\nexpected: [1]\ninline: null"
    assert parse(text) == yaml.safe_load(text)


def test_variables_parse_in_flow_collections():
    assert parse("{api_key: ${X}, urls: [${A}/v1, '${B}']}") == {"api_key": "${X}", "urls": ["${A}/v1", "${B}"]}


def test_merges_follow_their_precedence_and_share_nothing():
    text = "a: &a {x: 1, l: [1]}\nb: &b {x: 2, y: 2, z: 2}\nc: {z: 3, <<: [*a, *b]}"
    data = parse(text)
    assert data == yaml.safe_load(text)
    assert data["a"]["l"] is not data["c"]["l"]


ALIAS_GROWTH = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
ALIAS_DEPTH = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: the key 'a' is already set on line 1"),
        ("a:\n\tb: 1", "line 2: .*spaces, not tabs"),
        ("a: b: c", "line 1: .*in quotes"),
        ('a: "C:\\data"', "single quotes"),
        ("a: 1\n---\nb: 2", "line 3: a second document"),
        ("a: !include other.yaml", "tag '!include'"),
        ("a: 1\ninput: Where is order #123?", "line 2: .*cut this text short"),
        ("a:\n\xa0\xa0b: 1", "line 2: .*no-break space"),
        ("a: 1\nb:\xa02\nc: 3", "line 2: .*no-break space"),
        ("```yaml\na: 1\n```", "Remove the ```"),
        ("a: *missing", "&missing"),
        ("a: &a [*a]", "&a"),
        ("a: {{question}}", "a key must be text"),
        ("a: {<<: 1}", "only a mapping"),
        ("a: 1\nb: \x1b", r"line 2: .*U\+001B"),
        pytest.param("[" * 100_000, "limit of 64 levels", id="deep"),
        pytest.param(ALIAS_DEPTH, "limit of 64 levels", id="deep through aliases"),
        pytest.param(ALIAS_GROWTH, "aliases expand past the limit", id="growing"),
    ],
)
def test_bad_yaml_names_the_line_and_the_cause(text, message):
    with pytest.raises(InputError, match=f"agent.yaml, .*{message}"):
        parse(text)


@pytest.mark.parametrize(
    ("before", "path", "value", "after"),
    [
        ("é: 😀\nt:   0.3  # why\n", ("t",), 1e-6, "é: 😀\nt:   1.0e-06  # why\n"),
        ("t: 0.50\n", ("t",), 0.5, "t: 0.50\n"),
        ("m: {k: ${KEY}, t: 1}\n", ("m", "t"), 2, "m: {k: ${KEY}, t: 2}\n"),
        ("m: {k: ${KEY}}\n", ("m", "t"), True, "m: {k: ${KEY}, t: true}\n"),
        ("m:\n    k: 1 # c\n\n# d\nz: 1\n", ("m", "t"), 2, "m:\n    k: 1 # c\n    t: 2\n\n# d\nz: 1\n"),
        ("a: 1", ("m", "t"), 2, "a: 1\nm:\n  t: 2"),
        ("m: # c\nz: 1\n", ("m", "t"), 2, "m: # c\n  t: 2\nz: 1\n"),
        ("l:\n- k: 1\n- k: 2\n", ("l", 1, "t"), 3, "l:\n- k: 1\n- k: 2\n  t: 3\n"),
        ("s: 'old'\n", ("s",), "it's", "s: 'it''s'\n"),
        ("s: old\n", ("s",), "no", 's: "no"\n'),
        ("s: old\n", ("s",), "Be brief, and don't guess!", "s: Be brief, and don't guess!\n"),
        ("s: | # c\n  old\n\nz: 1\n", ("s",), "new", "s: |- # c\n  new\n\nz: 1\n"),
        ("s: |\n    old\n", ("s",), "a\nb\n", "s: |\n    a\n    b\n"),
        ("\ufeffs: a # c\r\nz: 1\r\n", ("s",), "${X}\nb\n", "\ufeffs: | # c\r\n  ${X}\r\n  b\r\nz: 1\r\n"),
        ("demos: [] # c\n", ("demos",), [{"input": "a", "output": "7"}], 'demos: # c\n  - input: a\n    output: "7"\n'),
        ("m: &m\n  t: 1\ne: *m\n", ("m", "t"), 2, "m: &m\n  t: 2\ne: {t: 1}\n"),
        ("m: &m {t: 1}\ne: *m\n", ("e", "t"), 2, "m: &m {t: 1}\ne: {t: 2}\n"),
        ("m: &m {t: 1}\ne:\n  <<: *m\n", ("e", "t"), 2, "m: &m {t: 1}\ne:\n  <<: *m\n  t: 2\n"),
    ],
)
def test_an_edit_changes_only_its_value(before, path, value, after):
    assert set_values(before, {path: value}) == after


@pytest.mark.parametrize("path", [("l", 2), ("l", "key"), ("s", "key"), ("missing", 0)])
def test_a_path_that_does_not_fit_is_refused(path):
    with pytest.raises(InputError, match="no place for"):
        set_values("l: [1]\ns: text\n", {path: 1})


HAND_WRITTEN = """\
# keep 1
---
model: &model   # keep 2
    title: "é 😀"
    heat: &heat 0.3
    stop: &stop [a, 'b: c']
    deep: {x: 1, y: , z}
prompt:
  # keep 3
  folded: >-  # keep 4
    one
    two

  kept: |+
    text

  below:
    # keep 5
    a plain text
    on two lines
  empty:
  tagged: !!str 12
      # keep 6
tools:
- top_k: 3
  words: *stop
-   - nested
    - [pair: 1]
-
  late: 1
judge: *model
merged:
  <<: [*model]
  own: *heat # keep 7
last: |
  the end
"""
PIECES = [
    *["word", "é😀", " ", "  ", "\n", "\n", "\n\n", "\t", "#", " #", ": ", "- ", "'", '"', "\\", "{", "]", ","],
    *["no", "1e3", "007", "12:30", "null", "~", "---", "|", "*a", "&a", "<<", "${X}", "2024-01-02", "?", "="],
    *["\r", "\x00", "\x1b", "\x85", "\u2028", "\ufeff", "\xa0"],
]


def random_value(rng, depth=0):
    kind = rng.randrange(8 if depth < 2 else 6)
    if kind < 5:
        return "".join(rng.choices(PIECES[: rng.choice([8, len(PIECES)])], k=rng.randrange(6)))
    if kind == 5:
        return rng.choice([0, -7, 0.25, 1e-9, 1e22, True, False, None])
    if kind == 6:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_value(rng, depth + 1) for key in rng.sample(["a", "b c", "on", "1"], rng.randrange(3))}


def random_change(rng, data):
    """Changes `data` in place and returns what was changed."""
    path, value = [], random_value(rng)
    while True:
        key = rng.choice([*data, "new"] if isinstance(data, dict) else range(len(data)))
        path.append(key)
        if key == "new" and key not in data and rng.random() < 0.5:
            data[key] = {}
        child = data.get(key) if isinstance(data, dict) else data[key]
        if not isinstance(child, dict | list) or child == [] or rng.random() < 0.15:
            data[key] = copy.deepcopy(value)
            return tuple(path), value
        data = child


@pytest.mark.parametrize("seed", range(8))
def test_random_edits_read_back_under_both_parsers(seed):
    rng = random.Random(seed)
    for _ in range(20):
        text = HAND_WRITTEN
        if rng.random() < 0.3:
            style, indent = rng.choice([True, False, None]), rng.choice([2, 4])
            text = yaml.safe_dump(yaml.safe_load(text), default_flow_style=style, indent=indent)
        newline, mark = rng.choice(["\n", "\r\n"]), rng.choice(["", "\ufeff"])
        text = mark + rng.choice([text, text.rstrip()]).replace("\n", newline)
        wanted = parse(text)
        for _ in range(4):
            path, value = random_change(rng, wanted)
            before, text = text, set_values(text, {path: value})
            for data in (parse(text), yaml.safe_load(text)):
                assert json.dumps(data, sort_keys=True) == json.dumps(wanted, sort_keys=True)
            assert text.startswith(mark)
            assert newline == "\n" or "\n" not in text.replace("\r\n", "")
            assert len(path) == 1 or text.count("# keep") == before.count("# keep")
