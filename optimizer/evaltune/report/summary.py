"""summary.json, pairs.jsonl and steps.jsonl: what a finished run found, and what it cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from operator import itemgetter
from typing import Any

from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Pair, Scored, steps_of
from evaltune.report.side_effects import fallen_groups, paired_per_case, per_case
from evaltune.report.spending import spending
from evaltune.search.context import Context
from evaltune.search.gate import HELD_OUT
from evaltune.search.loop import SearchResult
from evaltune.search.suspect_labels import Suspect
from evaltune.spec.cases import Case
from evaltune.spec.splits import SPLIT_NAMES, count_clusters
from evaltune.stats.power import TYPICAL_VARIANCE, clusters_to_prove

_NO_TEST = {"cases": 0, "gain": 0.0, "low": 0.0, "high": 0.0}
_LONGEST_TEXT = 4000
# Of each kind in steps.jsonl.
_MOST_WITH_STEPS = 10
# Gains and losses that cancel leave a rounding error, which no number of cases would prove.
_TIE = 1e-6


def summarize(finding: SearchResult, context: Context) -> dict[str, Any]:
    spec, lead, look = context.spec, finding.lead, finding.look
    verdict = "improved" if finding.best.patch else "unproven" if lead.candidate.patch else "unchanged"
    validation = look.as_json() if look else None
    test = finding.test.as_json() if finding.test else None
    lead_loss = lead.loss if lead.scores else None
    held_out = {"validation": validation, "test": test}
    losses = {
        name: side and {who: side[who]["loss"] for who in ("original", "lead")} for name, side in held_out.items()
    }
    # With nothing to compare, the best agent is the original, and its gain is exactly nothing.
    untested = _NO_TEST if verdict == "unchanged" else {"cases": 0, "gain": None, "low": None, "high": None}
    pairs = [pair for found in _paired(finding).values() for pair in found]
    return {
        "verdict": verdict,
        "stop_reason": finding.stop_reason,
        "rule": spec.acceptance.rule,
        "goal": spec.goal,
        "tolerance": spec.tolerance,
        "min_delta": context.min_delta,
        "patch": dict(finding.best.patch),
        "candidate_patch": dict(lead.candidate.patch) if verdict == "unproven" else None,
        "losses": {"train": {"original": finding.original_train_loss, "lead": lead_loss}, **losses},
        "validation": validation,
        "test": test or untested,
        "metric_changes": {split: _metric_changes(pairs, context.loss) for split, pairs in _paired(finding).items()},
        "fell": fallen_groups(pairs, context.loss),
        "per_case": _per_case(finding, pairs),
        "saving": finding.test.saving if finding.test and spec.tolerance else None,
        "train_test_gap": test["lead"]["loss"] - lead.loss if test else None,
        "quarantined": [dict(each.lead.candidate.patch) for each in finding.looks if each.quarantined],
        "cases_to_settle": _cases_to_settle(finding, context) if verdict == "unproven" else None,
        "cases": sum(len(getattr(context.splits, name)) for name in SPLIT_NAMES),
        "pasted_cases": finding.pasted,
        "held_out_seen": _times_seen(context),
        "trials": finding.trials,
        "accepted": finding.accepted,
        "cycles": finding.cycles,
        "caps": spec.budget.caps,
        **spending(context.ledger),
    }


def pair_rows(finding: SearchResult, loss: Loss) -> Iterator[dict[str, Any]]:
    """Each case behind the verdict, as the original and the lead answered it."""
    for split, pairs in _paired(finding).items():
        for pair in pairs:
            yield _row(split, *pair, loss)


def suspect_row(suspect: Suspect) -> dict[str, Any]:
    return _about(suspect.case) | {key: getattr(suspect, key) for key in ("answer", "agreeing", "candidates")}


def step_rows(finding: SearchResult, loss: Loss) -> list[dict[str, Any]]:
    """The cases whose steps are most worth reading. The kinds take turns, so that any start of the list has all."""
    cases: list[tuple[str, Scored, Scored | None]]
    cases = [(split, *pair) for split, pairs in reversed(_paired(finding).items()) for pair in pairs]
    kinds: dict[str, list[tuple[float, str, Scored, Scored | None]]] = {"broken": [], "fixed": [], "lowest": []}
    for split, before, after in cases or [("train", scored, None) for scored in finding.original_scores]:
        old, new = loss.quality(before), loss.quality(after or before)
        if old is not None and new is not None and (steps_of(before) or steps_of(after or before)):
            kind = "lowest" if abs(new - old) <= _TIE else "fixed" if new > old else "broken"
            kinds[kind].append((old if kind == "lowest" else -abs(new - old), split, before, after))
    # A case that is right on both sides is worth showing only where there is no other.
    imperfect = [case for case in kinds["lowest"] if case[0] < 1]
    kinds["lowest"] = imperfect if imperfect or kinds["fixed"] or kinds["broken"] else kinds["lowest"][:1]
    rows = []
    for kind, found in kinds.items():
        for rank, (_, split, before, after) in enumerate(sorted(found, key=itemgetter(0))[:_MOST_WITH_STEPS]):
            row: dict[str, Any] = _row(split, before, after, loss) | {"kind": kind, "of": len(found)}
            for who, scored in (("original", before), ("lead", after)):
                if scored:
                    row[who]["steps"] = list(map(asdict, steps_of(scored)))
            rows.append((rank, row))
    return [row for _, row in sorted(rows, key=itemgetter(0))]


def _row(split: str, before: Scored, after: Scored | None, loss: Loss) -> dict[str, Any]:
    sides = {"original": _side(before, loss), "lead": after and _side(after, loss)}
    return {"split": split} | _about(before.case) | sides


def _about(case: Case) -> dict[str, Any]:
    expected = case.turns[-1].expected
    return {
        "name": case.name,
        "tags": case.tags,
        "input": case.transcript[:_LONGEST_TEXT],
        "expected": expected and expected[:_LONGEST_TEXT],
    }


def _paired(finding: SearchResult) -> dict[str, Sequence[Pair]]:
    evidence = {"validation": finding.look and finding.look.evidence, "test": finding.test}
    held_out = {split: found.pairs for split, found in evidence.items() if found}
    if held_out or not finding.best.patch:
        return held_out
    # The raw rule holds nothing out, and scores both on every case.
    return {"train": [Pair(*sides) for sides in zip(finding.original_scores, finding.lead.scores, strict=True)]}


def _per_case(finding: SearchResult, pairs: Sequence[Pair]) -> dict[str, Any] | None:
    if pairs:
        return paired_per_case(pairs, side_by_side=bool(finding.look or finding.test))
    if not finding.original_scores:
        return None
    # A lead that was never tested has only its train cases to go by.
    lead = per_case(finding.lead.scores) if finding.lead.candidate.patch and finding.lead.scores else None
    return {"original": per_case(finding.original_scores), "lead": lead, "latency_changed": False}


def _metric_changes(pairs: Sequence[Pair], loss: Loss) -> dict[str, dict[str, Any]]:
    """Every metric, in the loss or not. The parts of a metric get no interval."""
    before, after = (loss.metrics([pair[side] for pair in pairs]) for side in (0, 1))
    changes = {}
    for name in filter(before.__contains__, after):
        both = [pair for pair in pairs if name in pair.before.metrics and name in pair.after.metrics]
        low, high = replace(loss, weights={name: 1.0}).contrast(both).interval if both else (None, None)
        sides = {"original": before[name], "lead": after[name]}
        changes[name] = sides | {"gain": after[name] - before[name], "low": low, "high": high}
    return changes


def _times_seen(context: Context) -> int:
    own = (context.ledger.recall(HELD_OUT) or {}).keys()
    return sum(not own.isdisjoint(earlier) for earlier in context.ledger.recall_earlier(HELD_OUT))


def _side(scored: Scored, loss: Loss) -> dict[str, Any]:
    return {
        "answer": "\n".join(answer.text for answer in scored.answers)[:_LONGEST_TEXT],
        "quality": loss.quality(scored),
        "metrics": scored.metrics,
        "reasons": scored.reasons,
        "labels": next(iter(scored.labels.values()), ()),
        "failure": scored.failure and scored.failure._asdict(),
    }


def _cases_to_settle(finding: SearchResult, context: Context) -> int | None:
    """The size of suite that would prove the gain that the held-out cases show. None if more cannot help."""
    spec, splits = context.spec, context.splits
    if finding.look and any(guard.red for guard in finding.look.evidence.guards):
        return None
    seen = [pair for e in (finding.look and finding.look.evidence, finding.test) if e for pair in e.pairs]
    contrast = context.loss.contrast(seen)
    # With no held-out gain to go by, the train gain is a hopeful stand-in on a suite too small to tell.
    blind = contrast.gain == 0 and finding.look and not finding.look.quarantined
    gain = spec.tolerance + contrast.gain if spec.tolerance else finding.lead.standing if blind else contrast.gain
    if gain <= _TIE:
        return None
    variance = (contrast.variance * contrast.clusters + TYPICAL_VARIANCE * 4) / (contrast.clusters + 4)
    have = count_clusters(splits.validation)
    needed = max(clusters_to_prove(gain, spec.acceptance.alpha, variance), contrast.clusters + 1)
    return math.ceil(needed / have * (len(splits.train) + len(splits.validation) + len(splits.test)))
