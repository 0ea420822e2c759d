# For `promtool test rules`. In each case "bad" must fire, and "good" comes close and must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a server that stays away, and one that is being upgraded
    interval: 1m
    input_series:
      - {series: 'up{job="telegpu", instance="bad"}', values: 1 0 0 0}
      - {series: 'up{job="telegpu", instance="good"}', values: 1 1 0 0}
      - {series: 'up{job="other", instance="good"}', values: 0 0 0 0}
    alert_rule_test:
      - alertname: TelegpuServerDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: telegpu, instance: bad}
            exp_annotations: {summary: "bad does not answer. Read its log, and run `telegpud doctor` there."}

  - name: a dead device, and one whose worker is being replaced
    interval: 1m
    input_series:
      - {series: 'telegpu_device_healthy{instance="bad", device="cuda:1"}', values: 1 0 0 0}
      - {series: 'telegpu_device_healthy{instance="good", device="cuda:1"}', values: 1 0 1 0}
    alert_rule_test:
      - alertname: TelegpuDeviceDead
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: "cuda:1"}
            exp_annotations: {summary: "cuda:1 on bad has no working worker. `telegpu doctor` says why."}

  - name: three new workers, and two
    interval: 1m
    input_series:
      - {series: 'telegpu_worker_restarts_total{instance="bad", device="cuda:0"}', values: 0x10 1 2 3x20}
      - {series: 'telegpu_worker_restarts_total{instance="good", device="cuda:0"}', values: 9x10 10 11x21}
    alert_rule_test:
      - alertname: TelegpuWorkerRestarting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: "cuda:0"}
            exp_annotations:
              summary: The worker of cuda:0 on bad keeps being replaced, which ends its leases. The log has the causes.
      - {alertname: TelegpuWorkerRestarting, eval_time: 30m, exp_alerts: []}

  - name: three starts, and two
    interval: 1m
    input_series:
      - {series: 'telegpu_start_time_seconds{instance="bad"}', values: 1 60 120 180}
      - {series: 'telegpu_start_time_seconds{instance="good"}', values: 1 60 60 180}
    alert_rule_test:
      - alertname: TelegpuServerRestarting
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "bad keeps restarting. Read its log, and check its memory limit."}

  - name: 2% of launches wait long, and 0.5%
    interval: 1m
    input_series:
      - {series: 'telegpu_queue_seconds_bucket{instance="bad", le="0.1"}', values: 0+980x15}
      - {series: 'telegpu_queue_seconds_bucket{instance="bad", le="1"}', values: 0+1000x15}
      - {series: 'telegpu_queue_seconds_bucket{instance="bad", le="+Inf"}', values: 0+1000x15}
      - {series: 'telegpu_queue_seconds_bucket{instance="good", le="0.1"}', values: 0+995x15}
      - {series: 'telegpu_queue_seconds_bucket{instance="good", le="1"}', values: 0+1000x15}
      - {series: 'telegpu_queue_seconds_bucket{instance="good", le="+Inf"}', values: 0+1000x15}
    alert_rule_test:
      - {alertname: TelegpuQueueSlow, eval_time: 5m, exp_alerts: []}
      - alertname: TelegpuQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: On bad, over 1% of launches wait more than 100 ms for a turn. `telegpu top` shows who is busy.

  - name: memory full of tensors, and of cached plans
    interval: 1m
    input_series:
      - {series: 'telegpu_memory_total_bytes{instance="bad", device="cuda:0"}', values: 100x10}
      - {series: 'telegpu_memory_free_bytes{instance="bad", device="cuda:0"}', values: 3x10}
      - {series: 'telegpu_cache_bytes{instance="bad", device="cuda:0"}', values: 1x10}
      - {series: 'telegpu_memory_total_bytes{instance="good", device="cuda:0"}', values: 100x10}
      - {series: 'telegpu_memory_free_bytes{instance="good", device="cuda:0"}', values: 3x10}
      - {series: 'telegpu_cache_bytes{instance="good", device="cuda:0"}', values: 3x10}
    alert_rule_test:
      - alertname: TelegpuMemoryLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: "cuda:0"}
            exp_annotations: {summary: "cuda:0 on bad has under 5% of its memory free. `telegpu top` shows who holds it."}

  - name: an uncorrected error, and none
    interval: 1m
    input_series:
      - {series: 'telegpu_gpu_uncorrected_ecc_errors{instance="bad", device="cuda:0"}', values: 0 1}
      - {series: 'telegpu_gpu_uncorrected_ecc_errors{instance="good", device="cuda:0"}', values: 0 0}
    alert_rule_test:
      - alertname: TelegpuMemoryErrors
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: "cuda:0"}
            exp_annotations:
              summary: cuda:0 on bad has uncorrected memory errors, so results may be wrong. Take it out with --devices.

  - name: files that stay broken, and files that are mended
    interval: 1m
    input_series:
      - {series: 'telegpu_reload_failing{instance="bad"}', values: 1x5}
      - {series: 'telegpu_reload_failing{instance="good"}', values: 1x4 0}
      - {series: 'telegpu_model_load_failing{instance="bad", model="minilm"}', values: 1x5}
      - {series: 'telegpu_model_load_failing{instance="good", model="minilm"}', values: 1x4 0}
    alert_rule_test:
      - alertname: TelegpuReloadFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "bad still uses its old users file or certificate. `telegpud check` says why."}
      - alertname: TelegpuModelFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, model: minilm}
            exp_annotations: {summary: "The model minilm on bad does not load. `telegpu model list` says why."}

  - name: a certificate with 13 days left, and one with 15
    interval: 1m
    input_series:
      - {series: 'telegpu_certificate_expiry_time_seconds{instance="bad"}', values: 1123200x1}
      - {series: 'telegpu_certificate_expiry_time_seconds{instance="good"}', values: 1296000x1}
    alert_rule_test:
      - alertname: TelegpuCertificateExpiring
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The certificate of bad expires within two weeks. Renew it; the server needs no restart."}
