"""The report.html of `eval` and `compare`. Its rows are data, and a script draws the few that are in view."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import orjson

from evaltune.report.escapes import escaped
from evaltune.report.html import render_page
from evaltune.report.wording import abridged

Row = dict[str, Any]

_MOST_CASES, _MOST_WITH_STEPS, _MOST_STEPS = 50_000, 1000, 24
# All texts together, so that the page opens at once. The longest ones give way.
_PAGE_CHARS = 12_000_000
_LONGEST, _SHORTEST = 20_000, 200


def render_cases(rows: Sequence[Row], media: Collection[str], result: Row) -> str:
    """`rows` are worst first, and `media` are the files that lie beside the page."""
    # A text that many cases have, such as a step's prompt, stands once.
    numbers: dict[str, int] = {"": 0}

    def text(value: str | None) -> int:
        return numbers.setdefault(value or "", len(numbers))

    def side(row: Row, with_steps: bool) -> Row:
        failure = row["failure"]
        steps = islice(_steps(row), _MOST_STEPS * with_steps)
        reasons = {name: why for name, why in row["reasons"].items() if not (failure and why == failure["message"])}
        return {
            "answer": text(row["answer"]),
            "quality": row["quality"],
            "metrics": [[text(name), round(value, 3)] for name, value in row["metrics"].items()],
            "failure": text(failure and f"{failure['kind']}: {failure['message']}"),
            "reasons": [[text(name), text(why)] for name, why in reasons.items()],
            "steps": [[text(title), [[name, text(each)] for name, each in parts if each]] for title, parts in steps],
        }

    cases = [
        {
            "name": text(row["name"]),
            "tags": list(map(text, row["tags"])),
            "input": text("\n".join(_named(row["inputs"])) if "inputs" in row else row["input"]),
            "expected": list(map(text, row.get("any_of") or filter(None, [row["expected"]]))),
            "files": [
                [text(each["name"]), each["stored"] * (each["stored"] in media)] for each in row.get("files", ())
            ],
            "sides": [side(each, rank < _MOST_WITH_STEPS) for each in ([row["a"], row] if "a" in row else [row])],
        }
        for rank, row in enumerate(rows[:_MOST_CASES])
    ]
    longest = _longest([len(each) for each in numbers])
    data = orjson.dumps({"cases": cases, "texts": [escaped(abridged(each, longest)) for each in numbers]})
    return render_page(
        "cases",
        images="'self'",
        # No text can then close the element that holds it.
        data=data.decode().replace("<", "\\u003c"),
        compared=bool(rows) and "a" in rows[0],
        left_out=max(0, len(rows) - _MOST_CASES),
        shortened_to=longest if any(len(each) > longest + 50 for each in numbers) else None,
        steps_on=_MOST_WITH_STEPS if any(row["steps"] or row["tools"] for row in rows[_MOST_WITH_STEPS:]) else None,
        **result,
    )


def _named(inputs: Row) -> Iterator[str]:
    for name, value in inputs.items():
        yield f"{name}: {value if isinstance(value, str) else orjson.dumps(value).decode()}"


def _steps(row: Row) -> Iterator[tuple[str, list[tuple[str, str | None]]]]:
    for step in row["steps"]:
        if "reported" in step:
            yield f"Step {step['name']}", [("Reported", step["reported"])]
            continue
        parts = [("Prompt", step["prompt"]), ("Input", step["input"]), ("Reply", step["reply"])]
        parts += [("Tool calls", "\n".join(step["tool_calls"])), ("Error", step["error"])]
        yield f"{step['name'] or 'A call'} on {step['model']}", parts
    for use in row["tools"]:
        arguments = orjson.dumps(use["args"]).decode()
        yield f"Tool {use['name']}", [("Arguments", arguments), ("Result", use["result"]), ("Error", use["error"])]


def _longest(lengths: list[int]) -> int:
    longest = _LONGEST
    while longest > _SHORTEST and sum(min(length, longest) for length in lengths) > _PAGE_CHARS:
        longest = longest * 3 // 4
    return longest
