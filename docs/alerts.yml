# Example Prometheus rules. how-to/runbook.md says what to do about each alert.
# Every web process reports the same figures, hence `max`.
groups:
  - name: interlock
    rules:
      - alert: InterlockDown
        expr: max(up{job="interlock"}) == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "No web process answers, or Postgres is down."}
      - alert: InterlockRedisDown
        expr: max(interlock_redis_up) == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "Redis is down. Runs are accepted, but none starts."}
      - alert: InterlockNoWorker
        expr: max by (graph) (interlock_graph_served) == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "No worker takes runs of {{ $labels.graph }}."}
      - alert: InterlockSilentWorker
        expr: max(interlock_silent_locks) > 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $value }} threads are held by a silent worker."}
      - alert: InterlockUnknownOutcome
        expr: max(interlock_unknown_outcomes) > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "{{ $value }} effects may or may not have happened."}
      - alert: InterlockUnfinishedAction
        expr: max(interlock_unfinished_actions) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $value }} approved actions have not been carried out."}
      - alert: InterlockQueueOld
        expr: max by (graph) (interlock_queue_age_seconds) > 300
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "Runs of {{ $labels.graph }} wait more than five minutes."}
      - alert: InterlockRunsFailing
        expr: >
          max by (graph) (rate(interlock_run_failures_total[10m]))
          / max by (graph) (rate(interlock_runs_total[10m])) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "More than a tenth of the runs of {{ $labels.graph }} fail."}
      - alert: InterlockQuarantine
        expr: max(interlock_quarantined_threads) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "{{ $value }} threads do not fit the deployed code."}
      - alert: InterlockApprovalOld
        expr: max(interlock_pending_action_age_seconds) > 86400
        labels: {severity: ticket}
        annotations: {summary: "An action has waited more than a day for a decision."}
