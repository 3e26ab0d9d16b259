# Prometheus rules for one deployment, whose `metrics` port is scraped as the job "vknode".
# They hold for a single agent, for an election and for a fleet.
groups:
  - name: vknode
    rules:
      - alert: VknodeNoLeader
        expr: absent(vknode_leader{job="vknode"}) or max by (job) (vknode_leader{job="vknode"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No agent leads, so nothing keeps the nodes Ready or looks after their pods.
          runbook_url: docs/troubleshooting.md#vknodenoleader
      - alert: VknodeReplicaDown
        # The replicas that were seen within a day, less those that lead now, while any does.
        expr: |
          group by (job, node_name) (last_over_time(vknode_agent_info{job="vknode"}[1d]))
            unless on (job, node_name)
              (vknode_agent_info{job="vknode"} and on (instance) vknode_leader{job="vknode"} == 1)
            and on (job) vknode_leader{job="vknode"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The fleet's replica {{ $labels.node_name }} is down, and its nodes with it."
          runbook_url: docs/troubleshooting.md#vknodereplicadown
      - alert: VknodeNoStandby
        expr: count by (job, node_name) (vknode_agent_info{job="vknode", leader_elect="true"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "No agent stands by to take over {{ $labels.node_name }}."
          runbook_url: docs/troubleshooting.md#vknodenostandby
      - alert: VknodeLeaseStale
        expr: vknode_lease_age_seconds{job="vknode"} > 30
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not renewing a Lease. Its node turns Unknown at 40 to 50s."
          runbook_url: docs/troubleshooting.md#vknodeleasestale
      - alert: VknodeNodesNotReady
        expr: vknode_nodes{job="vknode", ready="false"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the nodes of {{ $labels.instance }} are not Ready."
          runbook_url: docs/troubleshooting.md#vknodenodesnotready
      - alert: VknodeBackEndDown
        expr: |
          rate(vknode_pings_total{job="vknode", result="failure"}[2m]) > 0
            unless ignoring (result) rate(vknode_pings_total{job="vknode", result="success"}[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The provider of {{ $labels.instance }} fails every ping, so no pod can start."
          runbook_url: docs/troubleshooting.md#vknodebackenddown
      - alert: VknodeProviderErrors
        expr: rate(vknode_provider_call_errors_total{job="vknode"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The provider of {{ $labels.instance }} keeps failing in {{ $labels.method }}."
          runbook_url: docs/troubleshooting.md#vknodeprovidererrors
      - alert: VknodeStatusWritesFailing
        expr: rate(vknode_status_write_errors_total{job="vknode"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to write the status of a {{ $labels.kind }}."
          runbook_url: docs/troubleshooting.md#vknodestatuswritesfailing
      - alert: VknodeApiErrors
        expr: |
          sum without (verb) (
            rate(vknode_api_requests_total{job="vknode", code=~"error|401|403|429|5.."}[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests from {{ $labels.instance }} to the API server keep ending in {{ $labels.code }}."
          runbook_url: docs/troubleshooting.md#vknodeapierrors
      - alert: VknodeEventLoopSlow
        expr: histogram_quantile(0.99, rate(vknode_event_loop_lag_seconds_bucket{job="vknode"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, or its provider blocks the event loop."
          runbook_url: docs/troubleshooting.md#vknodeeventloopslow
