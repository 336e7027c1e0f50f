"""No scorer pays for a wrong answer, or fails a right one for its spelling."""

import json
import tempfile
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evaltune
from evaltune.errors import InputError
from tests.support.server import ModelServer, Say
from tests.support.tools import calling, write_agent

STRIP = {"strip_punctuation": True}
LOOSE = STRIP | {"strip_whitespace": True, "case_insensitive": True}
DEEP = "[" * 300 + "]" * 300
LABELS = {"type": "string", "enum": ["billing", "sales"]}


def standard(metric, **options):
    return {"type": "standard", "metric": metric} | options


def run(server, cases, tools=(), **top):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "fns.py").write_text("def look(**arguments):\n    return 'ok'\n\nlook_away = look\n")
        agent = write_agent(Path(folder), server.url, list(tools), cases, **top)
        return evaltune.evaluate(agent, workers=0, output_dir=Path(folder) / "results")


def each(server, rows, **top):
    """The score of each (metric, answer, truth), as a suite of its own."""
    server.handler = lambda request: rows[int(request.input)][1]
    cases = [
        {"input": str(n), "ground_truth": truth, "evaluations": [metric | {"name": f"m{n}"}]}
        for n, (metric, _, truth) in enumerate(rows)
    ]
    scores = run(server, cases, **top).metrics
    return [scores[f"m{n}"] for n in range(len(rows))]


def check(server, metric, *, right=(), wrong=(), **top):
    pairs = [*right, *wrong]
    scores = each(server, [(metric, *pair) for pair in pairs], **top)
    assert dict(zip(pairs, scores, strict=True)) == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def suite(server, metric, pairs, **top):
    server.handler = lambda request: pairs[int(request.input.removeprefix("case"))][0]
    cases = [{"input": f"case{n}", "ground_truth": truth} for n, (_, truth) in enumerate(pairs)]
    return run(server, cases, metrics=[metric], **top)


DIFFERENT = [
    *[("8", "-8"), ("25", "2.5"), ("5", ".5"), ("12", "1/2"), ("330", "3:30"), ("15", "1,5"), ("1000", "1.000")],
    *[("8", "−8"), ("–8", "8"), ("$5", "-$5"), ("1e5", "1e-5"), ("1020", "10-20"), ("50", "50%"), ("25", "2\u066b5")],
    *[("C", "C#"), ("C#", "C++"), ("O", "O-"), ("x", "-x"), (":(", ":)"), ("3 * 4", "3 - 4"), ("温度8", "温度-8")],
    *[("[12]", "[1,2]"), ('{"a":8}', '{"a":-8}'), ('["a","b"]', '["ab"]')],
]


@pytest.mark.parametrize("metric", ["equality", "macro_f1", "contains"])
def test_stripping_punctuation_keeps_what_a_number_or_a_name_needs(server, metric):
    right = [("Paris.", "paris"), ("**-8**", "-8"), ("−8", "-8"), ("1,000", "1000"), ("2.50.", "2.5"), ("(8)", "8")]
    right += [('"Paris"', "Paris"), ("COVID-19", "covid19"), ("U.S.A.", "USA"), ("C#!", "c#"), ("10–20", "10-20")]
    check(server, standard(metric, **LOOSE), right=right, wrong=DIFFERENT)


def test_white_space_at_the_ends_counts_only_if_the_user_says_so(server):
    padded = [("billing\n", "billing"), (" 10\r\n", "10")]
    check(server, standard("equality"), right=padded, wrong=[("if a:\n  b", "if a:\nb")])
    check(server, standard("equality", strip_whitespace=False), wrong=padded)


@pytest.mark.parametrize("metric", ["equality", "macro_f1"])
def test_json_is_compared_by_value(server, metric):
    right = [('{"total": 10.0}', '{"total": 10}'), ('```json\n{"total": 10.0}\n```', '{"total": 10}'), ("-0", "0")]
    right += [("```\n[1, 2e0]\n```", "[1.0,2]"), ("10.0", "10"), ("```json\ntrue\n```", "true"), ("```7```", "7")]
    wrong = [("[true]", "[1]"), ("false", "0"), ('"10"', "10"), ("[1,2]", "[2,1]"), ("007", "7")]
    wrong += [(f"[{10**30 + 1}]", f"[{10**30}]"), ("[0.10000000000000000001]", "[0.1]"), ("[1e999]", "[2e999]")]
    wrong += [('```json\n{"a":1}\n```\n```json\n{"a":2}\n```', '{"a":1}'), ("[1e99999999999999999999]", "[1]")]
    check(server, standard(metric), right=right, wrong=wrong)


def test_numbers_keep_their_digits_through_response_format_and_response_path(server):
    right, wrong = [(f'{{"n": {10**30}.0}}', str(10**30))], [(f'{{"n": {10**30 + 1}}}', f'{{"n": {10**30}}}')]
    metric = standard("numeric", response_path="n")
    check(server, metric, right=right, wrong=wrong, response_format={"type": "object"})


def test_contains_needs_whole_words_and_numbers(server):
    wrong = [("unsafe", "safe"), ("safety", "safe"), ("not safe", "safe"), ("non-toxic", "toxic"), ("a_b", "a")]
    wrong += [("It isn't safe", "safe"), ("It ISN’T safe", "safe")]
    wrong += [(number, "4") for number in ("42", "14", "4.5", "0.4", ".4", "-4", "−4", "-$4", "4 000", "3/4")]
    wrong += [(number, "4") for number in ("4:30", "4e3", "1e-4", "4k", "4th", "4½", "4 1/2", "4.05")]
    wrong += [("10-4", "-4"), ("C++", "C"), ("C#", "C"), ("A+", "A"), ("दिल्ली", "दिल"), ("四十二", "四")]
    wrong += [("небезопасно", "безопасно"), ("答案是42", "4"), ("温度是-4", "4"), ("2.55", "2.5")]
    right = [("It is safe.", "safe"), ("_safe_", "safe"), ("unsafe? No, safe", "safe"), ("Denver's", "Denver")]
    right += [(text, "4") for text in ("4.", "$4.00", "(4)", "4kg", "4, I think", "- 4", "[3,4]", "是4个", "3-4")]
    right += [
        ("首都是北京市", "北京"),
        ("首都は東京です", "東京"),
        ("เมืองหลวงคือกรุงเทพนะ", "กรุงเทพ"),
        ("서울입니다", "서울"),
    ]
    right += [("بالقاهرة", "القاهرة"), ("用Python写", "Python"), ("Use C++.", "C++"), ('{"a":"b\\nParis"}', "Paris")]
    check(server, standard("contains"), right=right, wrong=wrong)
    check(server, standard("contains", **STRIP), right=[("Paris,France", "Paris"), ("Why?", "?")], wrong=[("No", "?")])


@pytest.mark.parametrize(
    ("labels", "copies", "answer"),
    [
        (["billing", "sales", "login"], 1, "billing, sales, login"),
        (["Billing", "Sales", "Login"], 1, "1. Billing\n2. Sales\n3. Login"),
        (["Billing", "Sales", "Login", "Refund", "Outage"], 2, "Billing, I think, but it could be Sales"),
        (["1", "2", "3", "4", "5"], 2, "maybe 1, perhaps 2, possibly 3"),
        (["A", "B", "C", "D"], 2, "A or B"),
        (["账单", "销售", "登录"], 2, "可能是账单也可能是销售"),
    ],
)
def test_an_answer_that_names_several_labels_scores_nothing(server, labels, copies, answer):
    assert suite(server, standard("contains"), [(answer, label) for label in labels * copies]).loss == 1


def test_a_label_may_be_part_of_another(server):
    labels = ["positive", "very positive", "negative"] * 2
    assert suite(server, standard("contains"), [(f"It is {label}.", label) for label in labels]).loss == 0
    always = suite(server, standard("contains"), [("It is very positive.", label) for label in labels])
    assert always.metrics["contains"] == pytest.approx(1 / 3)


def test_a_right_sentence_may_mention_the_answer_to_another_case(server):
    sentence = "The Denver Broncos beat the Carolina Panthers in Santa Clara, California."
    truths = ["Denver Broncos", "Broncos", "Carolina Panthers", "Santa Clara", "California"]
    assert suite(server, standard("contains"), [(sentence, truth) for truth in truths]).loss == 0
    sums = [(f"{a} + {b} = {a + b}", str(a + b)) for a in range(5) for b in range(5)]
    assert suite(server, standard("contains"), sums).loss == 0
    choices = [(f"{letter} is a good choice", letter) for letter in "BCDABCDA"]
    assert suite(server, standard("contains", case_insensitive=True), choices).loss == 0


def test_numeric_is_exact(server):
    wrong = [("12345678901234567", "12345678901234568"), ("1e999", "2e999"), ("15", "#### 1.5"), ("0,125", "125")]
    wrong += [("1,234 567", "1234567"), ("1.0000011", "1"), ("1e99999999999", "1")]
    right = [("−8", "-8"), ("1.000001", "1"), ("7%", "0.07"), ("1,00,000", "#### 100,000"), ("1e999", "10e998")]
    metric = standard("numeric", accept_percent=True, accept_thousands_separators=True)
    check(server, metric, right=right, wrong=wrong)


@pytest.mark.parametrize(
    ("truth", "options", "advice"),
    [
        ("yes", {"accept_percent": True, "accept_thousands_separators": True}, "another metric, such as equality.$"),
        ("#### 1,5", {}, "Correct it"),
        ("5%", {}, "Set `accept_percent: true`.$"),
        ("1,200%", {"accept_percent": True}, "Set `accept_thousands_separators: true`.$"),
    ],
)
def test_numeric_advises_only_what_would_help(server, truth, options, advice):
    with pytest.raises(InputError, match=advice):
        each(server, [(standard("numeric", **options), "1", truth)])


def test_rouge_reads_whole_words_and_numbers(server):
    wrong = [("मारो दाल", "मेरा दिल"), ("பால்", "பல்"), ("8", "-8"), ("5.2", "2.5"), ("C#", "C++"), ("👎", "👍")]
    check(server, standard("rouge"), right=[("मेरा दिल।", "मेरा दिल"), ("?!", "?!")], wrong=wrong)


@pytest.mark.parametrize("metric", ["bleu", "rouge"])
def test_one_changed_word_costs_little_in_a_script_without_spaces(server, metric):
    sentences = [
        ("วันนี้ฉันไปตลาดเพื่อซื้อผลไม้และผักสดกับ{}", "แม่", "พ่อ"),
        ("ខ្ញុំចូលចិត្តញ៉ាំបាយជាមួយគ្រួសាររបស់ខ្ញុំនៅពេល{}", "ល្ងាច", "ព្រឹក"),
        ("わたしはまいにちこうえんで{}とさんぽをします", "いぬ", "ねこ"),
        ("我每天早上都和{}一起去公园散步", "妈妈", "爸爸"),
    ]
    scores = each(server, [(standard(metric), text.format(a), text.format(b)) for text, a, b in sentences])
    assert all(0.6 < score < 1 for score in scores), scores


@pytest.mark.parametrize("metric", ["equality", "macro_f1", "contains", "regex", "numeric", "rouge", "bleu"])
def test_an_optional_field_may_be_absent_from_both(server, metric):
    without, null, held = '{"id": 1}', '{"id": 2, "tip": null}', '{"id": 3, "tip": 5}'
    spec = standard(metric, response_path="tip")
    right = [(without, without), ('{"id": 9}', without), (null, without), (without, null), (held, held)]
    right += [('{"tip": ""}', '{"tip": ""}')]
    wrong = [(held, without), (without, held), ("no JSON", without), ('{"tip": "null and void"}', null)]
    check(server, spec, right=right, wrong=[*wrong, (held, '{"tip": ""}')])
    result = suite(server, spec, [("{}", without)] * 11 + [(held, held)])
    assert (result.loss, result.failed) == (0, 0)


def test_leaving_out_a_field_earns_nothing_where_the_truth_is_the_field_alone(server):
    truths = [json.dumps({"city": f"c{n}"}) for n in range(12)]
    metric = standard("equality", response_path="address")
    assert suite(server, metric, [(f'{{"address": {truth}}}', truth) for truth in truths]).loss == 0
    for answer in ("{}", '{"city": "any"}', '{"address": null}'):
        assert suite(server, metric, [(answer, truth) for truth in truths]).loss == 1


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "metric", "truth", "problem"),
    [
        (LABELS, standard("equality"), "Billing", "only billing, sales.*case_insensitive"),
        (LABELS, standard("contains"), "refund", "only billing, sales"),
        (record(queue=LABELS), standard("macro_f1", response_path="queue"), "Billing", "only billing, sales"),
        (record(queue=LABELS), standard("equality"), '{"queue": "Billing"}', "queue: 'Billing' is not one of"),
        (record(queue=LABELS), standard("equality"), "billing", "response_path"),
        (record(queue=LABELS), standard("equality", response_path="qeue"), "billing", "it has no qeue"),
        ({"type": "integer"}, standard("numeric"), "2.5", "not of type 'integer'"),
        ({"type": "boolean"}, standard("equality"), "yes", "only true, false"),
    ],
)
def test_a_truth_that_response_format_rules_out_is_refused_before_spending(server, schema, metric, truth, problem):
    with pytest.raises(InputError, match=f"no answer in response_format can match: .*{problem}"):
        each(server, [(metric, "billing", truth)], response_format=schema)
    assert not server.requests


def test_a_truth_that_the_metric_forgives_is_not_refused(server):
    schema = record(queue={"$ref": "#/$defs/queue"}, n={"type": "integer"}, code={"type": "string"})
    schema |= {"$defs": {"queue": LABELS}}
    answer = '{"queue": "billing", "n": 2, "code": "42"}'
    rows = [
        (standard("equality", case_insensitive=True), answer, answer.replace("billing", "Billing")),
        (standard("equality", case_insensitive=True, response_path="queue"), answer, "Billing"),
        (standard("equality", response_path="code"), answer, "42"),
        (standard("numeric", absolute_tolerance=0.5, response_path="n"), answer, "2.25"),
        (standard("contains"), answer, "billing"),
    ]
    assert each(server, rows, response_format=schema) == [1] * len(rows)


def function(name="look", **parameters):
    block = {"type": "function", "name": name, "description": "Looks.", "file": "fns.py", "function": name}
    return block | {"parameters": parameters}


def number(request):
    return int(next(message["content"] for message in request.body["messages"] if message["role"] == "user"))


def tool_scores(server, pairs):
    """The score of each (argument given, argument wanted)."""
    server.handler = lambda request: calling(("look", {"x": pairs[number(request)][0]}))(request)
    cases = [
        {
            "input": str(n),
            "expected_tools": [{"name": "look", "args": {"x": wanted}}],
            "evaluations": [standard("expected_tools", name=f"m{n}")],
        }
        for n, (_, wanted) in enumerate(pairs)
    ]
    scores = run(server, cases, [function(x={})]).metrics
    return [scores[f"m{n}"] for n in range(len(pairs))]


def test_tool_arguments_are_compared_as_exactly(server):
    wrong = [("1,5", "15"), ("1 2", "12"), (10**17 + 1, 10**17), (1e-10, 2e-10), ("room 1,5", "room 15"), (True, 1)]
    right = [("−8", -8), ("7%", 0.07), ({"b": 1.0, "a": "X"}, {"a": "x", "b": 1}), ("1 250", "1,250")]
    pairs = [(given, {"fuzzy": wanted}) for given, wanted in wrong + right]
    pairs += [(5.0, {"regex": "5"}), (True, {"regex": "true"})]
    assert tool_scores(server, pairs) == [0] * len(wrong) + [1] * (len(right) + 2)


def test_a_call_of_one_function_is_no_call_of_another(server):
    server.handler = calling(("look_away", {}))
    cases, tools = [{"input": "go", "expected_tools": ["look"]}], [function(), function("look_away")]
    assert run(server, cases, tools, metrics=[standard("expected_tools")]).loss == 1


@pytest.mark.parametrize("where", ["pattern", "truth", "expected_tools", "response_format", "keys", "tool"])
def test_every_pattern_of_the_user_has_a_time_limit(server, monkeypatch, where):
    monkeypatch.setattr("evaltune.spec.patterns._MAX_SECONDS", 0.05)
    pattern, text = "^(a|aa)+$", "a" * 80 + "!"
    attempts = {
        "pattern": lambda: each(server, [(standard("regex", pattern=pattern), text, "x")]),
        "truth": lambda: each(server, [(standard("regex"), text, pattern)]),
        "expected_tools": lambda: tool_scores(server, [(text, {"regex": pattern})]),
        "response_format": lambda: each(
            server, [(standard("equality"), text, "a")], response_format={"type": "string", "pattern": pattern}
        ),
        "keys": lambda: each(
            server,
            [(standard("equality"), json.dumps({text: 1}), "{}")],
            response_format={"type": "object", "additionalProperties": False, "patternProperties": {pattern: {}}},
        ),
        "tool": lambda: run(server, [{"input": "go", "ground_truth": "x"}], [function(x={"pattern": pattern})]),
    }
    server.handler = calling(("look", {"x": text}))
    with pytest.raises(InputError, match="time limit") as caught:
        attempts[where]()
    assert pattern in str(caught.value)


@pytest.mark.timeout(30)
def test_a_pattern_that_backtracks_over_words_is_simply_scored(server):
    sentence = "The quick brown fox jumps over the lazy dog again and again until the evening comes"
    check(server, standard("regex", pattern=r"^(\w+\s?)+$"), right=[(sentence, "x")], wrong=[(f"{sentence}!", "x")])


@pytest.mark.parametrize("schema", [None, {}, {"type": ["array", "object"], "items": {"$ref": "#/$defs/any"}}])
def test_an_answer_nested_too_deeply_is_only_wrong(server, schema):
    top = {} if schema is None else {"response_format": schema | {"$defs": {"any": {"items": {"$ref": "#"}}}}}
    answers = [DEEP, f'{{"a": {DEEP}}}', "[" * 99 + "]" * 99, "[" * 5000, '["\\ud800"]']
    metrics = [standard("equality"), standard("contains"), standard("equality", response_path="a")]
    rows = [(metric, Say(answer), "[1]") for metric in metrics for answer in answers]
    assert each(server, rows, **top) == [0] * len(rows)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_tool_arguments_nested_too_deeply_only_lose_the_case(server, provider):
    server.handler = calling(("look", {"x": json.loads(DEEP)}))
    assert run(server, [{"input": "go", "ground_truth": "ok"}], [function(x={})], provider=provider).loss == 1


@pytest.fixture(scope="module")
def shared_server():
    with ModelServer(lambda _: "") as running:
        yield running


@st.composite
def different_numbers(draw):
    """Two numbers that a careless reading would confuse, further apart than the default tolerance."""
    whole = draw(st.integers(1, 999) | st.integers(10**15, 10**40))
    digits = str(whole)
    cut = draw(st.integers(0, len(digits) - 1))
    others = [f"-{digits}", f"−{digits}", f"{digits[:cut]}.{digits[cut:]}", f"{digits}0", f"1{digits}", str(whole + 1)]
    others += [f"{digits}.5", f"{digits}.00001", f"{digits}e1", f"{digits}e-1"]
    other = draw(st.sampled_from(others))
    assert abs(Decimal(other.replace("−", "-")) - whole) > Decimal("1e-6")
    return draw(st.permutations([digits, other]))


OPTIONS = st.fixed_dictionaries(
    {}, optional=dict.fromkeys([*LOOSE, "accept_percent", "accept_thousands_separators"], st.booleans())
)
SCORERS = ["equality", "macro_f1", "contains", "numeric", "rouge", "bleu"]


@settings(max_examples=8)
@given(st.lists(st.tuples(different_numbers(), OPTIONS), min_size=8, max_size=8))
def test_no_scorer_equates_two_different_numbers(shared_server, drawn):
    rows = [(standard(metric, **options), a, b) for (a, b), options in drawn for metric in SCORERS]
    in_json = [(f'{{"n": [{a}]}}', f'{{"n": [{b}]}}', options) for (a, b), options in drawn]
    rows += [(standard("equality", **options), a, b) for a, b, options in in_json]
    assert [row for row, score in zip(rows, each(shared_server, rows), strict=True) if score > 0.999] == []
    assert not any(tool_scores(shared_server, [(a, {"fuzzy": b}) for (a, b), _ in drawn]))


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats(-1e300, 1e300) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)


def respelled(value, random):
    """The same JSON value, with other spacing, key order, escapes and forms of numbers."""
    if isinstance(value, dict):
        pairs = random.sample(list(value.items()), len(value))
        return "{\n" + " ,".join(f"{respelled(key, random)} : {respelled(item, random)}" for key, item in pairs) + "}"
    if isinstance(value, list):
        return "[ " + ",\n".join(respelled(item, random) for item in value) + "]"
    if type(value) in (int, float):
        plain = format(Decimal(repr(value)), "f")
        return random.choice([plain + ("0" if "." in plain else ".0"), format(Decimal(plain), "E")])
    return json.dumps(value, ensure_ascii=random.random() < 0.5)


@settings(max_examples=8)
@given(st.lists(st.tuples(JSON_VALUES, OPTIONS), min_size=10, max_size=10), st.randoms(use_true_random=False))
def test_no_scorer_of_json_fails_two_equal_values(shared_server, drawn, random):
    rows = []
    for value, options in drawn:
        fence = random.choice(["{}", "```json\n{}\n```", "```\n{}\n```"])
        answer, truth = fence.format(respelled(value, random)), json.dumps(value)
        rows += [(standard(metric, **options), answer, truth) for metric in ("equality", "macro_f1", "contains")]
        field = standard("equality", response_path="a", **options)
        rows.append((field, fence.format(respelled({"a": value}, random)), json.dumps({"a": value})))
        if type(value) in (int, float):
            rows.append((standard("numeric", **options), answer, truth))
    assert [row for row, score in zip(rows, each(shared_server, rows), strict=True) if score < 1] == []
