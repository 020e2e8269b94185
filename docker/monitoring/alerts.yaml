# Prometheus alerting rules. They assume that the scrape job is named lossd.
groups:
  - name: lossd
    rules:
      - alert: LossdDown
        expr: up{job="lossd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not respond to scrapes."
      - alert: LossdInternalErrors
        expr: sum by (instance) (rate(lossd_errors_total{code="INTERNAL"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Calls fail inside {{ $labels.instance }}. Its log has the tracebacks."
      - alert: LossdRejectsCalls
        expr: >-
          sum by (instance) (rate(lossd_errors_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (instance) (rate(lossd_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} is full. Add replicas, or raise --memory-limit."
      - alert: LossdQueueIsSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (instance, le) (rate(lossd_queue_wait_seconds_bucket{method="Evaluate"}[5m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "5% of the evaluations on {{ $labels.instance }} are queued for more than 1 s."
      - alert: LossdCertificateExpiresSoon
        expr: lossd_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires within 14 days."
      - alert: LossdReloadFailed
        expr: lossd_reload_failed == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has an invalid token or TLS file. It uses the previous values, and cannot restart."
