"""Labels that nearly every candidate agrees against."""

import pytest

import evaltune
from tests.support.command import rows


@pytest.mark.parametrize(("dissenters", "listed"), [(1, ["0"]), (2, [])])
def test_nine_candidates_in_ten_are_enough_to_list_a_label(dissenters, listed):
    def answer(input, config):
        dissents = 0 < config.params["version"] <= dissenters
        return "odd" if int(input) % 2 or (input == "0" and dissents) or (input == "2" and dissents) else "even"

    cases = [{"name": str(n), "input": str(n), "expected": "odd" if n % 2 or n == 0 else "even"} for n in range(12)]
    search = {"acceptance": {"rule": "raw"}, "candidates": [{"params.version": n} for n in range(1, 10)]}

    result = evaltune.optimize(
        answer, cases=cases, metrics=["equality"], params={"version": 0}, search=search, workers=0
    )

    assert [row["name"] for path in result.folder.glob("suspect_labels.jsonl") for row in rows(path)] == listed
