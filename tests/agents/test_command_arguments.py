"""A command that takes the case's input as an argument."""

import pytest

import evaltune
from tests.support.own_code import project


def test_the_input_arrives_as_one_argument_and_stays_text():
    texts = ["two words", "$(echo run) `echo run`; 'a' \"b\"", "{{input}}\nmore", "a\0b", "x" * 2**17]
    cases = [{"input": text, "ground_truth": text} for text in texts]
    target = {"command": ["sh", "-c", 'cat; printf %s "$1"', "sh", "{{input}}"]}
    result = evaltune.evaluate(project(target=target, cases=cases), workers=0)
    assert result.loss == pytest.approx(2 / 5) and result.failures["rejected"]["cases"] == 2


@pytest.mark.parametrize("command", [["{{input}}"], ["sh", "-c", "{{input}}"], ["sh", "-c", "echo {{input}}"]])
def test_the_input_is_never_run(command):
    with pytest.raises(evaltune.InputError, match="must be a whole argument"):
        evaltune.evaluate(project(target={"command": command}), workers=0)
