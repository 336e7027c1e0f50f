"""Pieces of Markdown in which whatever users and models wrote stays text."""

import re
from collections.abc import Sequence

from evaltune.report.advice import Step
from evaltune.report.wording import clipped, printable

_LONGEST_NAME = 80


def step(advice: Step) -> str:
    return f"{text(advice.text)}: {code(advice.code, len(advice.code))}" if advice.code else f"{text(advice.text)}."


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, [":--", *["--:"] * (len(head) - 1)], *rows])


def text(words: str) -> str:
    plain = re.sub(
        r"[\\`*\[\]<>|~&!#]|(?<![^\W_])_|_(?![^\W_])|\$(?![\d.,]+[\s,.]|[\d.,]+$)", r"\\\g<0>", printable(words)
    )
    # No escape keeps GitHub from making a mention, a reference or a link of these. A word joiner does.
    return re.sub(r"@|#|:(?=//)|www(?=\.)", "\\g<0>\u2060", plain, flags=re.IGNORECASE)


def code(text: str, most: int = _LONGEST_NAME) -> str:
    line = clipped(printable(text), most)
    fence, padding = backticks(line, 1), " " * ("`" in line or not line)
    return f"{fence}{padding}{line}{padding}{fence}"


def cell(text: str) -> str:
    # A table is split at its bars before code spans are read.
    return code(text).replace("|", "¦")


def backticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
