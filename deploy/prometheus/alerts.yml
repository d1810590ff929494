# `critical` means that work is being refused or cannot be placed.
groups:
  - name: agent-reach
    rules:
      - alert: AgentReachNoRouter
        expr: absent(up{job="agent-reach-router"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No router answers.}

      - alert: AgentReachProcessDown
        expr: up{job=~"agent-reach-.+"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped."}

      - alert: AgentReachJournalDown
        expr: agent_reach_journal_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write, and refuses new work."}

      - alert: AgentReachJournalSlow
        expr: |
          histogram_quantile(0.95, rate(agent_reach_journal_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Commits on {{ $labels.instance }} take over 250 ms."}

      - alert: AgentReachNoAgents
        expr: agent_reach_known_instances == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} knows of no agent."}

      - alert: AgentReachSnapshotStale
        expr: agent_reach_snapshot_age_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} reaches no registry, so sees no new agent."}

      - alert: AgentReachPeerSilent
        expr: agent_reach_peer_silence_seconds > 60
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has lost {{ $labels.peer }}."}

      - alert: AgentReachTasksFailing
        expr: |
          sum(rate(agent_reach_task_seconds_count{state=~"failed|timed_out|unrouted"}[10m]))
            / sum(rate(agent_reach_task_seconds_count[10m])) > 0.1
        for: 15m  # longer than the window, so that one failure on a quiet night wakes nobody
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of tasks end badly."}

      - alert: AgentReachTasksQueued
        expr: sum(agent_reach_tasks_queued) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: The queue has not emptied for 15 minutes; add instances.}

      - alert: AgentReachDeadLetters
        expr: max(agent_reach_backlog{kind="dead_letters"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Dead letters: {{ $value }}. See `agent-reach inbox`."}

      - alert: AgentReachWebhooksStuck
        expr: max(agent_reach_backlog{kind="webhooks"}) > 100
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} webhooks wait to be delivered."}

      - alert: AgentReachBreakerOpen
        # A breaker closes for a moment whenever it tries the target again.
        expr: max by (target_id) (max_over_time(agent_reach_breaker_open[2m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The target {{ $labels.target_id }} keeps failing."}

      - alert: AgentReachInternalErrors
        expr: increase(agent_reach_problems_total{code="internal_error"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} answered 500; see request_failed in its log."}
