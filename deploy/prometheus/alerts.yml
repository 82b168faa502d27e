# Alerts for a job that scrapes each site's /metrics under the name "hansa". See docs/monitoring.md.
groups:
  - name: hansa
    rules:
      - alert: HansaSiteDown
        expr: up{job="hansa"} == 0 or up{job="hansa"} unless on (instance) hansa_site
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, has no leader, or refuses our token"

      - alert: HansaReplicaDown
        expr: hansa_replica_up == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.instance }} is unreachable"

      - alert: HansaPeerUnreachable
        expr: hansa_peer_up == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.peer }}"

      - alert: HansaNodesUnreachable
        expr: hansa_nodes{state="unreachable"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes of {{ $labels.instance }} are unreachable"

      - alert: HansaFinding
        expr: hansa_findings{kind=~"alert|can_never_run|failing_collector|degraded_reservation|stuck_transfer|expiring_certificate|clock_skew|suspect_node|no_file_agent|undelivered_backlog"} > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has findings of the kind {{ $labels.kind }}; run hansa doctor"

      - alert: HansaIdleWhileJobsWait
        expr: >-
          hansa_longest_wait_seconds > 3600
          and on (instance) hansa_cpus{use="allocated"} < on (instance) 0.5 * hansa_cpus{use="capacity"}
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is half idle while jobs wait; run hansa doctor"
