# Written by `python -m deploy.grafana.generate`.
groups:
- name: evaltune
  interval: 30s
  rules:
  - alert: EvaltuneRunStalled
    expr: time() - last_over_time(evaltune_last_progress_seconds[6h]) > 600 and last_over_time(evaltune_active[6h]) == 1
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ if $labels.sweep_id }}Sweep{{ else }}Run{{ end }} {{ $labels.run_id }} of {{ $labels.agent }} has had no answer for 10 minutes. It hangs, waits for a provider or a batch, or was killed.'
  - alert: EvaltuneFailureSpike
    expr: sum by (run_id, agent) (increase(evaltune_attempts_total{result!~"ok|throttled"}[5m])) / sum by (run_id, agent) (increase(evaltune_attempts_total{}[5m])) > 0.2 and sum by (run_id, agent) (increase(evaltune_attempts_total{result!~"ok|throttled"}[5m])) >= 10
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: '{{ if $labels.sweep_id }}Sweep{{ else }}Run{{ end }} {{ $labels.run_id }} of {{ $labels.agent }} had over 20% of its calls fail in the last 5 minutes.'
  - alert: EvaltuneBudgetNearlySpent
    expr: evaltune_budget_used / evaltune_budget_limit >= 0.9 and ignoring (cap) evaltune_active == 1
    for: 0s
    labels:
      severity: warning
    annotations:
      summary: '{{ if $labels.sweep_id }}Sweep{{ else }}Run{{ end }} {{ $labels.run_id }} of {{ $labels.agent }} has used 90% of {{ $labels.cap }}.'
