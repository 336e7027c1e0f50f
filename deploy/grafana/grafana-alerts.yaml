# Written by `python -m deploy.grafana.generate`.
apiVersion: 1
groups:
- orgId: 1
  name: evaltune
  folder: evaltune
  interval: 30s
  rules:
  - uid: EvaltuneRunStalled
    title: EvaltuneRunStalled
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: time() - last_over_time(evaltune_last_progress_seconds[6h]) > 600 and last_over_time(evaltune_active[6h]) == 1
        instant: true
    - refId: B
      datasourceUid: __expr__
      model:
        refId: B
        type: threshold
        expression: A
        conditions:
        - evaluator:
            type: gt
            params:
            - 0
    noDataState: OK
    execErrState: Error
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ if $labels.sweep_id }}Sweep{{ else }}Run{{ end }} {{ $labels.run_id }} of {{ $labels.agent }} has had no answer for 10 minutes. It hangs, waits for a provider or a batch, or was killed.'
  - uid: EvaltuneFailureSpike
    title: EvaltuneFailureSpike
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: sum by (run_id, agent) (increase(evaltune_attempts_total{result!~"ok|throttled"}[5m])) / sum by (run_id, agent) (increase(evaltune_attempts_total{}[5m])) > 0.2 and sum by (run_id, agent) (increase(evaltune_attempts_total{result!~"ok|throttled"}[5m])) >= 10
        instant: true
    - refId: B
      datasourceUid: __expr__
      model:
        refId: B
        type: threshold
        expression: A
        conditions:
        - evaluator:
            type: gt
            params:
            - 0
    noDataState: OK
    execErrState: Error
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ if $labels.sweep_id }}Sweep{{ else }}Run{{ end }} {{ $labels.run_id }} of {{ $labels.agent }} had over 20% of its calls fail in the last 5 minutes.'
  - uid: EvaltuneBudgetNearlySpent
    title: EvaltuneBudgetNearlySpent
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: evaltune_budget_used / evaltune_budget_limit >= 0.9 and ignoring (cap) evaltune_active == 1
        instant: true
    - refId: B
      datasourceUid: __expr__
      model:
        refId: B
        type: threshold
        expression: A
        conditions:
        - evaluator:
            type: gt
            params:
            - 0
    noDataState: OK
    execErrState: Error
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ if $labels.sweep_id }}Sweep{{ else }}Run{{ end }} {{ $labels.run_id }} of {{ $labels.agent }} has used 90% of {{ $labels.cap }}.'
