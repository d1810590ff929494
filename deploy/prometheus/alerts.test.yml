# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a restart, a burst and a lone failure raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="agent-reach-router", instance="a"}', values: 1x9 0 1x20}
      - {series: 'agent_reach_journal_up{instance="a"}', values: 1x9 0 1x20}
      - {series: 'agent_reach_known_instances{instance="a"}', values: 3x9 0 3x20}
      - {series: 'agent_reach_snapshot_age_seconds{instance="a"}', values: 10x9 70 10x20}
      - {series: 'agent_reach_peer_silence_seconds{instance="r", peer="p"}', values: 10x9 70 10x20}
      - {series: 'agent_reach_journal_commit_seconds_bucket{le="0.25"}', values: 0+99x30}
      - {series: 'agent_reach_journal_commit_seconds_bucket{le="1"}', values: 0+100x30}
      - {series: 'agent_reach_journal_commit_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'agent_reach_task_seconds_count{state="failed"}', values: 0x9 1x20}
      - {series: 'agent_reach_tasks_queued{instance="a"}', values: 0x4 500x10 0x15}
      - {series: 'agent_reach_backlog{kind="dead_letters"}', values: 0x9 1 0x20}
      - {series: 'agent_reach_backlog{kind="webhooks"}', values: 5x30}
      - {series: 'agent_reach_backlog{kind="held_tasks"}', values: 500x30}
      - {series: 'agent_reach_breaker_open{target_id="t"}', values: 0x9 1 0x20}
      - {series: 'agent_reach_problems_total{code="internal_error"}', values: 0x30}
      - {series: 'agent_reach_problems_total{code="not_found"}', values: 0+5x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: each lasting fault raises its alert, once however many routers report it
    interval: 1m
    input_series:
      - {series: 'up{job="agent-reach-router", instance="a"}', values: 0x30}
      - {series: 'agent_reach_journal_up{instance="a"}', values: 0x30}
      - {series: 'agent_reach_known_instances{instance="a"}', values: 0x30}
      - {series: 'agent_reach_snapshot_age_seconds{instance="a"}', values: 0+60x30}
      - {series: 'agent_reach_peer_silence_seconds{instance="r", peer="p"}', values: 0+60x30}
      - {series: 'agent_reach_journal_commit_seconds_bucket{le="0.25"}', values: 0+50x30}
      - {series: 'agent_reach_journal_commit_seconds_bucket{le="1"}', values: 0+100x30}
      - {series: 'agent_reach_journal_commit_seconds_bucket{le="+Inf"}', values: 0+100x30}
      - {series: 'agent_reach_task_seconds_count{state="succeeded"}', values: 0+30x30}
      - {series: 'agent_reach_task_seconds_count{state="unrouted"}', values: 0+10x30}
      - {series: 'agent_reach_tasks_queued{instance="a"}', values: 1+1x30}
      - {series: 'agent_reach_backlog{kind="dead_letters", instance="a"}', values: 2x30}
      - {series: 'agent_reach_backlog{kind="dead_letters", instance="b"}', values: 2x30}
      - {series: 'agent_reach_backlog{kind="webhooks"}', values: 200x30}
      - {series: 'agent_reach_breaker_open{target_id="t", instance="a"}', values: 1x27 0 1 1}
      - {series: 'agent_reach_problems_total{code="internal_error"}', values: 0x25 1x4}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="AgentReachNoRouter"}', value: 1}
          - {labels: '{alertname="AgentReachProcessDown"}', value: 1}
          - {labels: '{alertname="AgentReachJournalDown"}', value: 1}
          - {labels: '{alertname="AgentReachJournalSlow"}', value: 1}
          - {labels: '{alertname="AgentReachNoAgents"}', value: 1}
          - {labels: '{alertname="AgentReachSnapshotStale"}', value: 1}
          - {labels: '{alertname="AgentReachPeerSilent"}', value: 1}
          - {labels: '{alertname="AgentReachTasksFailing"}', value: 1}
          - {labels: '{alertname="AgentReachTasksQueued"}', value: 1}
          - {labels: '{alertname="AgentReachDeadLetters"}', value: 1}
          - {labels: '{alertname="AgentReachWebhooksStuck"}', value: 1}
          - {labels: '{alertname="AgentReachBreakerOpen"}', value: 1}
          - {labels: '{alertname="AgentReachInternalErrors"}', value: 1}
    alert_rule_test:
      - alertname: AgentReachTasksFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 25% of tasks end badly.}
      - alertname: AgentReachDeadLetters
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Dead letters: 2. See `agent-reach inbox`."}
