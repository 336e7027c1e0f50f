"""report.md: the essentials, for a pull request. Whatever users and models wrote stays text."""

from collections.abc import Iterator, Mapping, Sequence

from evaltune.errors import counted
from evaltune.report import markdown_text as md
from evaltune.report.case_results import TIE, is_broken, worst_first
from evaltune.report.diffs import line_diff
from evaltune.report.escapes import escaped
from evaltune.report.record import Record, Row
from evaltune.report.steps import step_costs, step_price, step_spend
from evaltune.report.verdict import suspects_sentence
from evaltune.report.wording import (
    COST_GROUPS,
    LEAD_HOMES,
    PROGRAM_CALLS_NOTE,
    all_calls,
    clipped,
    dollars,
    points,
    shown_value,
    stop_sentence,
)

# GitHub takes 65,536 characters in a pull request.
_LONGEST_DIFFS, _LONGEST_NAME, _MOST_ROWS = 40_000, 80, 10


def render_markdown(record: Record) -> str:
    blocks = [
        f"# {md.text(record.manifest['agent'])}",
        f"**{md.text(record.headline)}** {md.text(record.cost)}",
        "\n".join(
            f"- {md.text(line)}" for line in [*(f"Changed {line}" for line in record.change_lines), *record.remarks]
        ),
        *map(md.step, record.next_steps),
        *_change(record),
        *_metrics(record),
        *_cases(record),
        *_suspects(record),
        *_judges(record),
        *_steps(record),
        *_cost(record),
        _closing(record),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_comparison(findings: Sequence[str], metrics: Mapping[str, Sequence[float]], rows: Sequence[Row]) -> str:
    head, *rest = findings
    scores = [[md.cell(name), f"{a:.3f}", f"{b:.3f}", points(b - a)] for name, (a, b) in metrics.items()]
    broken = [rows[index] for index in worst_first(rows) if is_broken(rows[index])]
    fixed = sum((row["gain"] or 0) > TIE for row in rows)
    texts = [
        [
            md.cell(text or "")
            for text in (row["name"], row["input"], row["expected"], row["a"]["answer"], row["answer"])
        ]
        for row in broken[:_MOST_ROWS]
    ]
    blocks = [
        f"**{md.text(head)}**",
        md.table(["Metric", "A", "B", "Change"], scores[: 5 * _MOST_ROWS]),
        "\n".join(f"- {md.text(line.strip())}" for line in rest),
        f"B scores higher on {counted(fixed, 'case')} and lower on {len(broken):,}."
        + " The worst of those:" * (len(broken) > _MOST_ROWS),
        md.table(["Case", "Input", "Expected", "A", "B"], texts) if texts else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _change(record: Record) -> Iterator[str]:
    if changes := record.changes(record.lead):
        yield f"## The change\n\n{LEAD_HOMES[record.verdict]}"
    for change in changes:
        before, after = (escaped(shown_value(value, change.path)) for value in (change.before, change.after))
        if "\n" not in before + after and max(len(before), len(after)) <= _LONGEST_NAME / 2:
            yield f"{md.code(change.path)}: {md.code(before)} → {md.code(after)}"
        else:
            diff = clipped(line_diff(before, after), _LONGEST_DIFFS // len(changes))
            fence = md.backticks(diff, 3)
            yield f"{md.code(change.path)}:\n\n{fence}diff\n{diff}\n{fence}"


def _metrics(record: Record) -> Iterator[str]:
    if not (summary := record.summary) or not record.lead:
        return
    yield "## Before and after"
    losses = [
        [split, f"{loss['original']:.3f}", f"{loss['lead']:.3f}", _gain(record, split, loss)]
        for split, loss in summary["losses"].items()
        if loss and None not in loss.values()
    ]
    yield md.table(["Loss on", "Original", "Lead", "Gain"], losses)
    for split, changes in list(record.metric_changes.items())[:1]:
        rows = [
            [
                md.cell(name),
                f"{change['original']:.3f}",
                f"{change['lead']:.3f}",
                points(change["gain"]),
                "" if change["low"] is None else f"{points(change['low'])} to {points(change['high'])}",
            ]
            for name, change in changes.items()
        ]
        yield md.table([f"Metric on {split}", "Original", "Lead", "Change", "95% interval"], rows)
    if guards := (summary["validation"] or {}).get("guards"):
        red = [f"{md.code(g['name'])} ({g['before']:.4g} to {g['after']:.4g})" for g in guards if g["red"]]
        yield f"Red guards: {', '.join(red)}." if red else "No guard is red."


def _gain(record: Record, split: str, loss: Row) -> str:
    # The race rotates its cases, so only the raw rule has a pair on train.
    return points(loss["original"] - loss["lead"]) if split in record.metric_changes else "different cases"


def _cases(record: Record) -> Iterator[str]:
    if record.pairs:
        fixed, broken = record.fixed, record.broken
        names = ", ".join(md.code(pair["name"]) for pair in broken[:_MOST_ROWS])
        yield (
            f"Of {counted(len(record.pairs), 'case')} that both answered, {counted(len(fixed), 'is', 'are')} fixed and "
            f"{len(broken):,} broken{': ' * bool(broken)}{names}{', …' if len(broken) > _MOST_ROWS else '.'}"
        )


def _suspects(record: Record) -> Iterator[str]:
    if suspects := record.suspects:
        rows = [
            [
                *(md.cell(row[key]) for key in ("name", "expected", "answer")),
                f"{row['agreeing']} of {row['candidates']}",
            ]
            for row in suspects[:_MOST_ROWS]
        ]
        yield f"## Labels to check\n\n{md.text(suspects_sentence(len(suspects)))}"
        yield md.table(["Case", "Ground truth", "Their answer", "Candidates"], rows)


def _judges(record: Record) -> Iterator[str]:
    if record.judges:
        yield "## Judges\n\n" + "\n".join(
            f"- {md.code(name)}: {'passed' if health['passed'] else 'failed'} calibration. "
            + md.text(" ".join(health["problems"]))
            for name, health in record.judges.items()
        )


def _steps(record: Record) -> Iterator[str]:
    costs, unpriced = step_costs(record.spending)[: 2 * _MOST_ROWS], record.spending.get("unpriced", ())
    sides = [who for who in ("original", "lead") if any(getattr(cost, who) for cost in costs)]

    def cell(step: Row | None) -> str:
        return f"{step_price(step, unpriced)} on {md.cell(', '.join(step['models']))}" if step else "not called"

    rows = [[md.cell(cost.name), *(cell(getattr(cost, who)) for who in sides), step_spend(cost.run)] for cost in costs]
    if rows:
        yield "## Cost by step\n\n" + md.table(["Step", *(f"A case, {who}" for who in sides), "The run spent"], rows)


def _cost(record: Record) -> Iterator[str]:
    rows = [
        [f"{title}: {md.cell(name)}", f"{all_calls(bill):,}", dollars(bill["usd"]), dollars(bill["list_usd"])]
        for key, title in COST_GROUPS.items()
        for name, bill in sorted(record.spending["cost_by"].get(key, {}).items(), key=lambda item: -item[1]["usd"])[
            :_MOST_ROWS
        ]
    ]
    if rows:
        yield "## Cost\n\n" + md.table(["", "Calls", "As billed", "Without the cache"], rows)
    if record.spending.get("program_calls"):
        yield PROGRAM_CALLS_NOTE


def _closing(record: Record) -> str:
    stop = f" {md.text(stop_sentence(record.summary['stop_reason']))}" if record.summary else ""
    run = f"Run {md.code(record.folder.run_id)}, {counted(len(record.trials), 'trial')}."
    return f"{run}{stop} `report.html` has the trials and the cases."
