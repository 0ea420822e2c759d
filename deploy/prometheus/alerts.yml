groups:
  - name: telegpu
    rules:
      - alert: TelegpuServerDown
        expr: up{job="telegpu"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log, and run `telegpud doctor` there."

      - alert: TelegpuDeviceDead
        expr: telegpu_device_healthy == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has no working worker. `telegpu doctor` says why."

      - alert: TelegpuWorkerRestarting
        expr: increase(telegpu_worker_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.device }} on {{ $labels.instance }} keeps being replaced, which ends its leases. The log has the causes."

      - alert: TelegpuServerRestarting
        expr: changes(telegpu_start_time_seconds[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Read its log, and check its memory limit."

      - alert: TelegpuQueueSlow
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(telegpu_queue_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, over 1% of launches wait more than 100 ms for a turn. `telegpu top` shows who is busy."

      # Cached plans give way by themselves, so they count as free.
      - alert: TelegpuMemoryLow
        expr: (telegpu_memory_free_bytes + telegpu_cache_bytes) / telegpu_memory_total_bytes < 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has under 5% of its memory free. `telegpu top` shows who holds it."

      - alert: TelegpuMemoryErrors
        expr: telegpu_gpu_uncorrected_ecc_errors > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} has uncorrected memory errors, so results may be wrong. Take it out with --devices."

      - alert: TelegpuReloadFailing
        expr: telegpu_reload_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} still uses its old users file or certificate. `telegpud check` says why."

      - alert: TelegpuCertificateExpiring
        expr: telegpu_certificate_expiry_time_seconds - time() < 14 * 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within two weeks. Renew it; the server needs no restart."

      - alert: TelegpuModelFailing
        expr: telegpu_model_load_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The model {{ $labels.model }} on {{ $labels.instance }} does not load. `telegpu model list` says why."
