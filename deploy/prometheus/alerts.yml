# Each alert has a section of its name in docs/operating/runbook.md.
groups:
  - name: keelrack
    rules:
      # From `up`, so that it also fires when no scheduler is left to report anything.
      - alert: KeelrackNoLeader
        expr: >-
          count by (cluster) (up{job="keelrack-scheduler"}) unless on (cluster) (keelrack_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler leads, so nothing is placed or repaired.

      - alert: KeelrackNoStandby
        expr: sum by (cluster) (up{job="keelrack-scheduler"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Only one scheduler runs.

      - alert: KeelrackLeaderFlapping
        expr: sum by (cluster) (increase(keelrack_takeovers_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: The lead has changed hands more than five times in 15 minutes.

      - alert: KeelrackServiceDown
        expr: up{job=~"keelrack-.+"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A service does not answer.

      - alert: KeelrackNoExecutor
        expr: sum by (cluster) (up{job="keelrack-executor"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No executor runs, and open commands will time out.

      - alert: KeelrackReplicaBehind
        expr: max by (cluster) (keelrack_replicas_behind and keelrack_leader == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A NATS server is down or behind, and losing another would stop scheduling.

      - alert: KeelrackInboxLag
        expr: max by (cluster) (keelrack_inbox_lag_seconds and keelrack_leader == 1) > 10
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Events wait more than 10 s to be decided.

      - alert: KeelrackInboxFilling
        expr: max by (cluster) (keelrack_inbox_fill_ratio and keelrack_leader == 1) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The inbox is over half full, and when full it refuses publishers.

      - alert: KeelrackStoreFilling
        expr: max by (cluster) (keelrack_store_fill_ratio) > 0.7
        labels: {severity: critical}
        annotations:
          summary: The store of NATS is over 70% full, and from 90% on no new job is taken.

      - alert: KeelrackBackupOld
        expr: time() - max by (cluster) (keelrack_backup_timestamp_seconds != 0) > 26 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daily backup is overdue, and a lost store would cost all that came after the last.

      - alert: KeelrackUnknownWork
        expr: max by (cluster) (keelrack_agents_unknown_ranks or keelrack_kubernetes_unknown_jobs) > 0
        labels: {severity: critical}
        annotations:
          summary: Nodes run work that the journal does not know, as after the loss of the store.

      - alert: KeelrackPolicyAlarm
        expr: sum by (cluster) (increase(keelrack_alarms_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The policy broke on an event, and nothing was decided on it.

      - alert: KeelrackClockWrong
        expr: >-
          max by (cluster, instance) (abs(keelrack_clock_offset_seconds)) > 5
          or max by (cluster, instance) (increase(keelrack_clock_steps_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A clock has stepped, or differs from the journal's time.

      - alert: KeelrackPaused
        expr: max by (cluster) (keelrack_paused) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The brake has been on for 30 minutes, and no job is repaired.

      # A busy cluster always has open commands. It is trouble when none of them ends.
      - alert: KeelrackCommandsStuck
        expr: >-
          max by (cluster) (min_over_time(keelrack_open_commands[5m])) > 0
          unless on (cluster) (increase(keelrack_executor_commands_total{result="succeeded"}[5m]) > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commands are open, and none has succeeded for 15 minutes.

      - alert: KeelrackCommandsFailing
        expr: sum by (cluster) (increase(keelrack_executor_commands_total{result="failed"}[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: More than ten commands have failed in 15 minutes.

      - alert: KeelrackSnapshotOld
        expr: max by (cluster) ((keelrack_journal_seq - keelrack_snapshot_seq) and keelrack_leader == 1) > 150000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Snapshots are not being saved, so a scheduler starts ever more slowly.

      - alert: KeelrackHistoryStale
        expr: time() - (keelrack_projector_as_of_timestamp_seconds and on (instance) up{job="keelrack-projector"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The DuckDB history is more than five minutes old.

      - alert: KeelrackHealthReportsHeld
        expr: max by (cluster) (keelrack_health_held_reports) > 0
        labels: {severity: critical}
        annotations:
          summary: So many nodes were reported faulty that the reports wait for an operator.

      - alert: KeelrackMassSilence
        expr: max by (cluster) (keelrack_agents_mass_silence) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: So many agents are silent that none of their nodes is being failed.

      - alert: KeelrackNodesSilent
        expr: max by (cluster) (keelrack_kubernetes_silent_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Kubernetes has lost touch with so many nodes that they are cordoned instead of failed.
