"""The alert rules, once for Prometheus and once for Grafana's provisioning."""

from typing import Any, NamedTuple


class Alert(NamedTuple):
    name: str
    # Gives a positive value for each run or sweep that is in trouble, and nothing otherwise.
    query: str
    wait: str
    summary: str


# A run that was killed says no more, so its last word is looked for well into the past.
_UNFINISHED = "last_over_time(evaltune_active[6h]) == 1"
_TRIES = "sum by (run_id, agent) (increase(evaltune_attempts_total{%s}[5m]))"
_FAILED = _TRIES % 'result!~"ok|throttled"'
_SUBJECT = "{{ if $labels.sweep_id }}Sweep{{ else }}Run{{ end }} {{ $labels.run_id }} of {{ $labels.agent }}"

ALERTS = (
    Alert(
        "EvaltuneRunStalled",
        f"time() - last_over_time(evaltune_last_progress_seconds[6h]) > 600 and {_UNFINISHED}",
        "1m",
        "has had no answer for 10 minutes. It hangs, waits for a provider or a batch, or was killed.",
    ),
    Alert(
        "EvaltuneFailureSpike",
        f"{_FAILED} / {_TRIES % ''} > 0.2 and {_FAILED} >= 10",
        "1m",
        "had over 20% of its calls fail in the last 5 minutes.",
    ),
    Alert(
        "EvaltuneBudgetNearlySpent",
        "evaltune_budget_used / evaltune_budget_limit >= 0.9 and ignoring (cap) evaltune_active == 1",
        "0s",
        "has used 90% of {{ $labels.cap }}.",
    ),
)


def for_prometheus() -> dict[str, Any]:
    rules = [{"alert": alert.name, "expr": alert.query, **_common(alert)} for alert in ALERTS]
    return {"groups": [{"name": "evaltune", "interval": "30s", "rules": rules}]}


def for_grafana() -> dict[str, Any]:
    group = {"orgId": 1, "name": "evaltune", "folder": "evaltune", "interval": "30s"}
    return {"apiVersion": 1, "groups": [group | {"rules": list(map(_grafana_rule, ALERTS))}]}


def _common(alert: Alert) -> dict[str, Any]:
    summary = f"{_SUBJECT} {alert.summary}"
    return {"for": alert.wait, "labels": {"severity": "warning"}, "annotations": {"summary": summary}}


def _grafana_rule(alert: Alert) -> dict[str, Any]:
    query = {"refId": "A", "expr": alert.query, "instant": True}
    above_zero = {"evaluator": {"type": "gt", "params": [0]}}
    threshold = {"refId": "B", "type": "threshold", "expression": "A", "conditions": [above_zero]}
    lately = {"from": 600, "to": 0}
    return {
        "uid": alert.name,
        "title": alert.name,
        "condition": "B",
        "data": [
            {"refId": "A", "datasourceUid": "prometheus", "relativeTimeRange": lately, "model": query},
            {"refId": "B", "datasourceUid": "__expr__", "model": threshold},
        ],
        "noDataState": "OK",
        "execErrState": "Error",
        **_common(alert),
    }
