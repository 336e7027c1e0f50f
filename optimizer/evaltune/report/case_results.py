"""What `eval` and `compare` leave in their folder: scores.jsonl, and the page that shows it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from evaltune.errors import counted
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored, steps_of
from evaltune.report.run_folder import MEDIA, RunFolder, write_whole
from evaltune.report.wording import clipped, printable
from evaltune.spec.cases import Case

Row = dict[str, Any]

SCORES, PAGE = "scores.jsonl", "report.html"
TIE = 1e-9
# The page shows the images of this many of the worst cases.
_MOST_WITH_MEDIA = 200
_WORST_SHOWN, _SHOWN_CHARS = 3, 100


def score_row(scored: Scored, loss: Loss) -> Row:
    case = scored.case
    row = {"name": case.name, "tags": list(case.tags), "input": case.transcript, "expected": case.label}
    only_some = {
        "inputs": case.turns[0].inputs,
        "any_of": list(case.turns[-1].any_of),
        "files": [{"name": each.title, "stored": each.file_name} for each in case.media],
    }
    return row | {key: value for key, value in only_some.items() if value} | _outcome(scored, loss)


def pair_row(pair: Pair, loss: Loss) -> Row:
    """B's row, with A's answer beside it."""
    row, before = score_row(pair.after, loss), _outcome(pair.before, loss)
    gain = None if None in (row["quality"], before["quality"]) else row["quality"] - before["quality"]
    return row | {"a": before, "gain": gain}


def worst_first(rows: Sequence[Row]) -> list[int]:
    """The rows' places: those that B broke, then by quality. A case that nothing graded comes before the right ones."""

    def rank(index: int) -> tuple[float, float]:
        row = rows[index]
        return min(row.get("gain") or 0, 0), 1 - TIE if row["quality"] is None else row["quality"]

    return sorted(range(len(rows)), key=rank)


def write_case_results(folder: RunFolder, rows: Sequence[Row], cases: Sequence[Case], result: Row) -> None:
    """`result` has the page's `title`, `lines` and `metrics`."""
    from evaltune.report.html.cases import render_cases

    folder.write_rows(SCORES, rows)
    order, stored = worst_first(rows), set()
    for media in (media for index in order[:_MOST_WITH_MEDIA] for media in cases[index].media):
        # One copy serves every report in the output folder.
        if not (path := folder.path.parent / MEDIA / media.file_name).exists():
            write_whole(path, media.read())
        stored.add(media.file_name)
    folder.write(PAGE, render_cases([rows[index] for index in order], stored, result).encode())


def worst_lines(rows: Sequence[Row]) -> Iterator[str]:
    """For the terminal."""
    compared = bool(rows) and "a" in rows[0]
    worst = [rows[index] for index in worst_first(rows) if is_broken(rows[index]) or not compared]
    if not (worst := [row for row in worst if row["quality"] is not None and row["quality"] < 1 - TIE]):
        return
    head = ("B scores lower on {}" if compared else "{} lost points").format(counted(len(worst), "case"))
    yield head + (f". The worst {_WORST_SHOWN}:" if len(worst) > _WORST_SHOWN else ":")
    for row in worst[:_WORST_SHOWN]:
        score = f"{row['a']['quality']:.2f} to " if compared else ""
        yield f"  {_line(row['name'])} ({score}{row['quality']:.2f}): {_line(row['input'])}"
        failure = row["failure"] and row["failure"]["message"]
        reason = next(iter(row["reasons"].values()), "")
        texts = {"expected": row["expected"], "answer": row["answer"], "why": failure or reason}
        if reason and not failure and min(len(row["expected"] or ""), len(row["answer"])) > _SHOWN_CHARS:
            # The beginnings of two long texts seldom show how they differ.
            texts = {"why": reason}
        yield from (f"    {title + ':':<10}{_line(text)}" for title, text in texts.items() if text)


def is_broken(row: Row) -> bool:
    return bool((row.get("gain") or 0) < -TIE)


def _line(text: str) -> str:
    return clipped(printable("; ".join(filter(None, text[: 10 * _SHOWN_CHARS].splitlines()))), _SHOWN_CHARS)


def _outcome(scored: Scored, loss: Loss) -> Row:
    """With repeats, the scores are their mean and the answer is the worst one."""
    tools = [use for answer in scored.answers for use in answer.tools]
    return {
        "answer": "\n".join(answer.text for answer in scored.answers),
        "quality": loss.quality(scored),
        "metrics": {**scored.metrics, **scored.parts},
        "failure": scored.failure and scored.failure._asdict(),
        "reasons": dict(scored.reasons),
        "tools": [{"name": use.name, "args": use.args, "result": use.result, "error": use.error} for use in tools],
        "steps": [{k: v for k, v in asdict(step).items() if k != "request"} for step in steps_of(scored)]
        + [{"name": name, "reported": text} for answer in scored.answers for name, text in answer.reported_steps],
        "usd": scored.usd,
        "seconds": scored.seconds,
    }
