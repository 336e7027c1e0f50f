"""Combining the edits of two rewrites, and taking single edits back."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaltune.search.edits import merge, without_each_edit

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
        ("\n1. Look it up.\n2. Answer.", ["\n2. Answer.", "\n1. Look it up."]),
        ('\nReply so:\n{\n  "label": "x"\n}', [""]),
    ],
)
def test_only_whole_sentences_are_taken_back_singly(added, left):
    assert without_each_edit("Route it.", f"Route it.{added}") == [f"Route it.{rest}" for rest in left]
