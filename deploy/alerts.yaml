# Example Prometheus rules. They expect the pods' `metrics` port to be scraped as the job "vknode".
groups:
  - name: vknode
    rules:
      - alert: VknodeNoLeader
        expr: absent(vknode_leader{job="vknode"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No agent leads, so nothing keeps the node Ready or looks after its pods.
      - alert: VknodeNoStandby
        expr: absent(vknode_leader{job="vknode"} == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No agent stands by to take over.
      - alert: VknodeLeaseStale
        expr: vknode_lease_age_seconds > 30
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not renewing the node's Lease. The node turns Unknown at 40 to 50s."
      - alert: VknodeBackEndDown
        expr: |
          rate(vknode_pings_total{result="failure"}[2m]) > 0
            unless ignoring (result) rate(vknode_pings_total{result="success"}[2m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The provider of {{ $labels.instance }} fails every ping, so the node is NotReady."
      - alert: VknodeProviderErrors
        expr: rate(vknode_provider_call_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The provider of {{ $labels.instance }} keeps failing in {{ $labels.method }}."
      - alert: VknodeApiErrors
        expr: sum without (verb) (rate(vknode_api_requests_total{code=~"error|401|403|429|5.."}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests from {{ $labels.instance }} to the API server keep ending in {{ $labels.code }}."
      - alert: VknodeEventLoopSlow
        expr: histogram_quantile(0.99, rate(vknode_event_loop_lag_seconds_bucket[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, or its provider blocks the event loop."
