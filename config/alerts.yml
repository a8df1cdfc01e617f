# Prometheus alert rules for tpd. Add this file to `rule_files`, and scrape /metrics in a job named tpd.
groups:
  - name: tpd
    rules:
      - alert: TpdDown
        expr: up{job="tpd"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "tpd on {{ $labels.instance }} does not answer"
          description: "It may have used up its start limit. See `systemctl status tpd`."

      - alert: TpdUnhealthy
        expr: tpd_healthy == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "tpd on {{ $labels.instance }} has not been serving for 10 minutes"
          description: "`tpd status` shows whether it is still loading."

      - alert: TpdFault
        expr: increase(tpd_faults_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "tpd on {{ $labels.instance }} had a fault: {{ $labels.cause }}"
          description: "`tpd status` shows the incident and the rank to blame."

      - alert: TpdRestartingOften
        expr: increase(tpd_restarts_total[10m]) >= 5
        labels:
          severity: critical
        annotations:
          summary: "tpd on {{ $labels.instance }} keeps restarting"
          description: "systemd gives up after ten starts in ten minutes."

      - alert: TpdRequestCausesFaults
        expr: max_over_time(tpd_requests_quarantined_total[10m]) > 0 and time() - tpd_start_time_seconds < 900
        labels:
          severity: warning
        annotations:
          summary: "tpd on {{ $labels.instance }} is refusing a request that made it fail"
          description: "The log names the request, and the incidents show how it failed."

      - alert: TpdRejectingRequests
        expr: rate(tpd_requests_rejected_total[5m]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "tpd on {{ $labels.instance }} is answering 429"
          description: "Its queue is full. Add capacity, or raise max_queue."

      - alert: TpdRequestMemoryFull
        expr: rate(tpd_requests_over_budget_total{job="tpd"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "tpd on {{ $labels.instance }} is refusing requests for want of memory"
          description: "Look for a client that does not read its answers, or raise request_memory_mib."

      - alert: TpdRequestsNotKept
        expr: increase(tpd_requests_unkept_total{job="tpd"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "tpd on {{ $labels.instance }} has had requests that a restart would end"
          description: "Its log gives the cause."

      - alert: TpdCacheTooSmall
        expr: rate(vllm:num_preemptions_total{job="tpd"}[5m]) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "tpd on {{ $labels.instance }} keeps running out of KV pages"
          description: "Preempted requests are computed again. Lower max_sequences, or add memory."

      - alert: TpdSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            sum by (instance, le) (rate(vllm:time_to_first_token_seconds_bucket{job="tpd"}[5m]))) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "tpd on {{ $labels.instance }} takes over 10 s to start one answer in twenty"
          description: "Compare the requests that wait with those that run."
