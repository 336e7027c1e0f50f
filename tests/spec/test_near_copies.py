"""Variants of one question are one unit, so that learning the question by heart is no gain."""

import json
import os
import random
import re
import string
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evaltune
from evaltune.spec.case_files.reading import read_cases
from evaltune.spec.case_files.rows import parse_cases
from evaltune.spec.identity import digest
from evaltune.spec.splits import clustered
from tests.support import router
from tests.support.command import cli
from tests.support.own_code import numbers
from tests.support.variants import CHANGES, name, typo

ROOT = Path(__file__).parents[2]
COMMON = ("my", "the", "is", "to", "a", "can", "why", "how", "not", "card", "with", "for")


def words(chance, count):
    return ["".join(chance.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def sentence(chance, count=6, end="?"):
    found = words(chance, count) + chance.sample(COMMON, 3)
    return " ".join(chance.sample(found, len(found))).capitalize() + end


def passage(chance):
    return " ".join(sentence(chance, 8, ".") for _ in range(6))


def variants(vary, questions=30, each=10, answers=4, text=sentence):
    chance = random.Random(0)
    asked = [text(chance) for _ in range(questions)]
    return [
        {"input": vary(question, chance), "ground_truth": f"desk {'abcd'[n % answers]}x" if answers else None}
        for n, question in enumerate(asked)
        for _ in range(each)
    ]


def groups(rows):
    return [case.group for case in clustered(parse_cases(rows, "rows", base=Path()))]


def assert_clusters_of(each, rows):
    found = groups(rows)
    assert [len(set(found[at : at + each])) for at in range(0, len(rows), each)] == [1] * (len(rows) // each)
    assert len(set(found)) == len(rows) // each


def assert_no_copies(rows):
    """Each cluster is named by its input alone, as stored runs and their splits expect."""
    assert groups(rows) == [digest([" ".join(row["input"].casefold().split())]) for row in rows]


def by_heart(request):
    """An agent that is right only on the questions that a demo shows it."""
    plain = [re.sub(r"\d", "", turn) for turn in request.turns]
    return dict(zip(plain[:-1:2], request.turns[1::2], strict=True)).get(plain[-1], "other")


def test_demos_that_help_only_their_own_question_do_not_ship(tmp_path, server):
    server.handler = by_heart
    agent = router.agent(server.url, axes={"demos": {"max": 8}}, max_cycles=1, budget={"max_calls": 400})
    path = router.write_project(tmp_path, agent, variants(CHANGES["an order number"]))

    result = evaltune.optimize(path, workers=0)

    assert result.summary["verdict"] != "improved" and not result.patch


def test_plan_says_what_was_merged_and_what_left_train_for_it(tmp_path, server):
    server.handler = by_heart
    rows = [row | {"name": f"c{n}"} for n, row in enumerate(variants(CHANGES["an order number"], 40, 2))]
    files = {"train": rows[:40] + rows[41::2], "validation": rows[40:60:2], "test": rows[60::2]}
    for part, cases in files.items():
        (tmp_path / f"{part}.jsonl").write_text("\n".join(map(json.dumps, cases)))
    agent = router.agent(server.url, split={part: f"{part}.jsonl" for part in files})
    del agent["test_cases_file"]

    done = cli("plan", router.write_project(tmp_path, agent, []), "--workers", "0")

    said = " ".join((done.stdout + done.stderr).split())
    assert f'80 cases form 40 clusters, such as c0 ("{rows[0]["input"][:30]}' in said
    assert ") and c1 (" in said
    assert "a near-copy or a group with a more held-out file: 20 cases" in said


@pytest.mark.parametrize("answers", [4, 0])
@pytest.mark.parametrize("text", [sentence, passage])
@pytest.mark.parametrize("change", CHANGES)
def test_variants_of_a_question_are_one_cluster(change, text, answers):
    assert_clusters_of(10, variants(CHANGES[change], answers=answers, text=text))


@pytest.mark.parametrize("change", ["an order number", "a greeting and a signature", "a typo"])
@pytest.mark.parametrize(("questions", "each"), [(100, 2), (5, 100), (3, 20), (2, 10), (400, 5)])
def test_few_or_many_variants(change, questions, each):
    assert_clusters_of(each, variants(CHANGES[change], questions, each))


@pytest.mark.parametrize("change", CHANGES)
def test_a_few_copies_in_a_suite_of_distinct_cases(change):
    chance = random.Random(1)
    found = groups(variants(CHANGES[change], 2) + [{"input": sentence(chance)} for _ in range(300)])

    assert sorted(Counter(found).values()) == [1] * 300 + [10, 10]


@pytest.mark.parametrize(("first", "letters"), [(0x4E00, 2000), (0x0E01, 46)])
def test_scripts_without_spaces(first, letters):
    def text(chance):
        return "".join(chr(first + chance.randrange(letters)) for _ in range(20))

    def vary(question, chance):
        at = chance.randrange(20)
        return f"{question[:at]}{text(chance)[0]}{question[at + 1 :]}{chance.randrange(10**5)}"

    assert_clusters_of(10, variants(vary, text=text))
    assert_no_copies(variants(lambda question, _: question, 300, 1, text=text))


def test_a_question_of_one_word_in_a_frame():
    rows = variants(
        lambda thing, chance: f"Where is my {thing}? Order {chance.randrange(10**6)}", text=lambda c: words(c, 1)[0]
    )
    assert_clusters_of(10, rows)


def test_conversations():
    rows = variants(CHANGES["a name"])
    assert_clusters_of(10, [{"turns": [{"input": f"Chat {n}"}, row]} for n, row in enumerate(rows)])


def test_answers_that_repeat_what_varies():
    chance, rows = random.Random(0), []
    for number, row in enumerate(variants(lambda question, _: question), 1000):
        who = name(chance)
        answer = f"{row['ground_truth']} has order {number} for {who}."
        rows.append({"input": f"{row['input']} Order {number}, for {who}.", "ground_truth": answer})
    assert_clusters_of(10, rows)


@pytest.mark.parametrize("passages", [1, 5])
def test_copies_behind_a_shared_passage(passages):
    texts = [passage(random.Random(f"passage {n}")) for n in range(passages)]
    rows = variants(typo, answers=0)
    assert_clusters_of(10, [{"input": f"{texts[n // 10 % passages]}\n{row['input']}"} for n, row in enumerate(rows)])


def test_another_answer_is_another_case():
    rows = variants(CHANGES["an order number"], each=2)
    assert_no_copies([row | {"ground_truth": "+-"[n % 2]} for n, row in enumerate(rows)])


def frames():
    chance = random.Random(0)
    sums = [(a, b) for a in range(15) for b in range(15)]
    texts, phrases = [passage(chance) for _ in range(30)], [" ".join(words(chance, 4)) for _ in range(6)]
    stories = [sentence(chance) for _ in range(8)]
    suites = {
        "tickets": [(row["input"], row["ground_truth"]) for row in router.tickets(120)],
        **{f"{n} judged tickets": [(row["input"], None) for row in router.tickets(n)] for n in (2, 7, 12, 40)},
        "judged tickets": [(row["input"], None) for row in router.tickets(120)],
        "a rare label": [(f"Ticket {n} is about {t}", t) for n, t in enumerate(["fraud"] * 9 + ["sales"] * 200)],
        "a word for each part": [
            (f"{part} {n} {n < hard}", "hard" if n < hard else "easy")
            for part, hard in (("train", 30), ("validation", 4), ("test", 4))
            for n in range(30)
        ],
        "numbers": [(row["input"], "yes") for row in numbers(100)],
        "a prefix": [(f"Ticket {n}: {sentence(chance)}", "billing") for n in range(200)],
        "sums": [(f"What is {a} + {b}?", a + b) for a, b in sums],
        "judged sums": [(f"What is {a} + {b}?", None) for a, b in sums],
        "word problems": [(f"{story} {a} and {b}", a + b) for story in stories for a, b in sums],
        "a preamble": [(f"{texts[0]} {sentence(chance, 2)}", "yes") for _ in range(200)],
        "passages": [(f"{text}\n{sentence(chance, 2)}", None) for text in texts for _ in range(5)],
        "long passages": [(f"{text}\n{sentence(chance, 2)}", "yes") for text in texts[:5] for _ in range(40)],
        "a phrase for each label": [(" ".join([phrases[n % 6], *words(chance, 3)]), n % 6) for n in range(300)],
    }
    return {key: [{"input": text, "ground_truth": answer} for text, answer in pairs] for key, pairs in suites.items()}


@pytest.mark.parametrize("rows", [pytest.param(rows, id=key) for key, rows in frames().items()])
def test_a_shared_frame_is_no_copy(rows):
    assert_no_copies(rows)


def chain():
    """Within a label, each case is one word away from several others, and far from most."""
    chance = random.Random(0)
    slots = [[words(chance, 3) for _ in range(6)] for _ in range(6)]
    return [{"input": " ".join(map(chance.choice, slots[n % 6])), "ground_truth": n % 6} for n in range(1800)]


def test_a_label_is_not_chained_into_one_cluster():
    assert max(Counter(groups(chain())).values()) <= 15


@pytest.mark.parametrize("path", ["demo/cases.jsonl", "starter/cases.csv"])
def test_the_examples_have_no_copies(path):
    path = ROOT / "optimizer/evaltune/examples" / path
    cases = read_cases(path, columns=None, sheet=None, base=path.parent)
    assert_no_copies([{"input": case.input, "ground_truth": case.label} for case in cases])


def test_a_written_group_decides():
    rows = variants(CHANGES["an order number"])
    assert_clusters_of(1, [row | {"group": f"g{n}"} for n, row in enumerate(rows)])
    assert_clusters_of(10, [row | {"group": None if n % 10 else f"g{n}"} for n, row in enumerate(rows)])
    found = groups([row | {"group": f"g{n}" if n % 10 < 2 else None} for n, row in enumerate(rows)])
    assert found[0] != found[1] and len(set(found)) == 60


def mixed_suite():
    chance = random.Random(0)
    rows = [row for vary in CHANGES.values() for row in variants(vary, 12, 2)] + chain()[::10]
    return [row | {"group": chance.choice([f"g{n}", *[None] * 9])} for n, row in enumerate(rows)]


def test_clusters_depend_on_neither_order_nor_process():
    rows = mixed_suite()
    found = groups(rows)
    assert len(set(found)) < 0.7 * len(rows)
    order = random.Random(0).sample(range(len(rows)), len(rows))
    assert groups([rows[n] for n in order]) == [found[n] for n in order]
    code = f"import json, {__name__} as t; print(json.dumps(t.groups(t.mixed_suite())))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "5"})
    assert json.loads(printed) == found


TEXTS = st.lists(st.sampled_from([*COMMON, "Anna", "7", "x2", "?", "hi", "字", "é"]) | st.text(max_size=3)).map(
    " ".join
)


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(TEXTS.filter(str.strip), st.sampled_from([None, "7", "+"])), min_size=1, max_size=30))
def test_any_text_is_clustered_the_same_backwards(pairs):
    rows = [{"input": text, "ground_truth": answer} for text, answer in pairs]
    assert groups(rows) == groups(rows[::-1])[::-1]


def test_very_long_texts():
    def text(chance):
        return " ".join(sentence(chance, 8, ".") for _ in range(3000))

    assert_clusters_of(2, variants(lambda text, chance: f"{text} {words(chance, 1)[0]}", 4, 2, text=text))
