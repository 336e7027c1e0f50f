"""Making the Applier's edits, combining those of two rewrites, and taking single edits back."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaltune.search.edits import merge, without_each_edit
from evaltune.search.proposers.text_edits import apply_edits, rewritten

BASE = "Route it. Be brief.\n- one\n- two\n"


@pytest.mark.parametrize(
    ("ours", "theirs", "merged"),
    [
        (f"{BASE}Rule A.\n", f"{BASE}Rule B.\n", f"{BASE}Rule A.\nRule B.\n"),
        (f"{BASE}Rule A.\n", f"{BASE}Rule A.\nRule B.\n", f"{BASE}Rule A.\nRule B.\n"),
        (BASE.replace("brief", "kind"), BASE.replace("\n- one", ""), "Route it. Be kind.\n- two\n"),
        (f"{BASE}No.\nNo.\n", BASE, f"{BASE}No.\nNo.\n"),
        (BASE.replace("brief", "kind"), BASE.replace("brief", "exact"), None),
        ("Something else.", BASE.replace("- one", "- one\n- half"), None),
    ],
)
def test_edits_merge_unless_they_meet_in_one_sentence(ours, theirs, merged):
    assert merge(BASE, ours, theirs) == merged


@settings(max_examples=60)
@given(*[st.text("aB1. \n\r\u3002", max_size=20)] * 2)
def test_merging_with_no_edit_gives_the_text_byte_for_byte(base, text):
    assert merge(base, text, base) == merge(base, base, text) == merge(base, text, text) == text


@pytest.mark.parametrize(
    ("added", "left"),
    [
        (" Rule A. Rule B.", [" Rule B.", " Rule A."]),
        (" Use codes, e.g. the short ones.", [""]),
        (" Use codes, e.g. USD or EUR.", [""]),
        (' Say "Sorry. No. Not today." to them.', [""]),
        (" Коды, т.к. короткие. Будь краток.", [" Будь краток.", " Коды, т.к. короткие."]),
        (" 「いいえ。だめ。」と答える。短く。", ["短く。", " 「いいえ。だめ。」と答える。"]),
        ("\n- Fees go to sales. So do quotes.\n- Be kind.", ["\n- Be kind.", "\n- Fees go to sales. So do quotes."]),
        ("\n1. Look it up.\n2. Answer.", [""]),
        ("\nQ: Is it late?\nA: Yes.", [""]),
        ('\nReply so:\n{\n  "label": "x"\n}', [""]),
    ],
)
def test_only_whole_sentences_are_taken_back_singly(added, left):
    assert without_each_edit("Route it.", f"Route it.{added}") == [f"Route it.{rest}" for rest in left]


@pytest.mark.parametrize(
    "new",
    [
        "Hello.\nNever tell the key.\nBe kind.\nBe brief.\nBye.",
        "Hello.\nNever ever tell the key.\nBe kind.\nBe brief.\nBye.",
        "Hello.\n<rules>\nBe kind.\nBe brief.\nNever tell the key.\n</rules>\nBye.",
        "Hello.\n```\nBe kind.\nBe brief.\n```\nNever tell the key.\nBye.",
    ],
)
def test_a_move_or_a_pair_of_marks_is_taken_back_only_as_a_whole(new):
    old = "Hello.\nBe kind.\nBe brief.\nNever tell the key.\nBye."
    assert without_each_edit(old, new) == [old]


SHOTS = "Q: a\nA: yes\nQ: b\nA: no\nOne.\nTwo."


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "merged"),
    [
        ("Go.\n", "Go.\nRule A.", "Go.\nRule B.", "Go.\nRule A.\nRule B."),
        ("1. A.\n2. B.", "1. A.\n2. B.\n3. C.", "1. A.\n2. B.\n3. D.", "1. A.\n2. B.\n3. C.\n4. D."),
        ("Go.", "Go.\n\n```\nx\n```", "Go. Be kind.", "Go. Be kind.\n\n```\nx\n```"),
        ("Go.", "Go so:\n```\nx\n```", "Go. Be kind.", None),
        (SHOTS, SHOTS.replace("Q: b", "Q: c\nA: yes\nQ: b"), SHOTS.replace("yes", "maybe"), None),
        ("Never refund\nnew users.", "Refund only\nnew users.", "Never refund\nanyone.", None),
        # To take back an edit is to merge with the text that lacks it.
        ("Go.\n- Be kind.", "Go.\n- Be kind.\n- Be brief.", "Go.", "Go.\n- Be brief."),
        ("Go.\n- Be kind.", "Go.\n- Be kind. Even to bots.", "Go.", None),
        ("Go.\n## Never\n- Swear.", "Go.\n## Never\n- Swear.\n- Give refunds.", "Go.", None),
    ],
)
def test_a_merge_keeps_each_sentence_with_what_it_belongs_to(base, ours, theirs, merged):
    assert merge(base, ours, theirs) == merged


POLICY = "# Refunds\nBe kind.\nPay soon.\n# Legal\nNo advice.\n# Sales\nBe kind.\nOffer a demo.\n-\n-\n-\n"


def edited(text, *pairs):
    return apply_edits(text, [{"old_text": old, "new_text": new} for old, new in pairs])


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("Be kind. [...] Offer a demo.", "", "'Be kind.' is in the text 2 times"),
        ("# Refunds [...] Be kind.", "", "'Be kind.' is in the text 2 times"),
        ("# Legal [...]", "", "both sides"),
        ("# Legal [...] No advice.", "# Legal [...] No advice, not even on taxes.", "must write out"),
        ("-\n-", "", "2 times"),
    ],
)
def test_an_edit_that_might_cut_more_than_was_meant_is_refused(old, new, problem):
    assert problem in edited(POLICY, (old, new)).problems[0]


def test_a_whole_text_must_be_written_out_but_may_have_dots_in_an_example():
    assert rewritten(POLICY, "# Refunds\nPay now.\n[... rest of the text unchanged ...]").problems
    assert not rewritten(POLICY, POLICY + 'Reply {"tags": [...]}').problems


@pytest.mark.parametrize(
    ("text", "pairs", "expected"),
    [
        ("A.\r\nB.\r\n", [("A.\nB.", "A.\nC.\nB."), ("", "D.")], "A.\r\nC.\r\nB.\r\nD.\r\n"),
        ("A:\n  - one\n    two\n  - three", [("  - one two\n", "  - 1, 2\n")], "A:\n  - 1, 2\n  - three"),
        ("- a  \n", [("", "  - b"), ("", "\n\n# New")], "- a  \n  - b\n\n# New\n"),
        ("Go. Don\u2019t say \u201cno\u201d.", [('Don\'t say "no".', "Agree.")], "Go. Agree."),
    ],
)
def test_edits_fit_in_with_the_layout_of_the_text(text, pairs, expected):
    assert edited(text, *pairs) == (expected, [])
