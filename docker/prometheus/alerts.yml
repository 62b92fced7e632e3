# Rules with a threshold end in "> NUMBER". Tune those to your hardware and your users.
# Full VRAM and rejected drafts raise nothing, because both are normal on a healthy server.
groups:
  - name: corral
    rules:
      - alert: CorralDown
        # With no pod to scrape, there is no series of `up` at all.
        expr: (1 - up{job="corral"} or absent(up{job="corral"})) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ if $labels.instance }}{{ $labels.instance }} cannot be scraped.{{ else }}There is no server to scrape.{{ end }}"
          action: Check that it is running, and that Prometheus has a valid API key.

      - alert: CorralModelCannotLoad
        expr: corral_model_state{state="failed"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} is in the failed state."
          action: Run corral ps for the cause.

      - alert: CorralWorkerCrashing
        expr: increase(corral_worker_crashes_total[15m]) > 1.5
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has crashed repeatedly in 15 minutes."
          action: The log has the worker's last words. If it was killed, look for a memory limit.

      - alert: CorralRequestsFailing
        expr: |
          sum without (outcome) (rate(corral_requests_total{outcome="error"}[5m]))
            / sum without (outcome) (rate(corral_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail."
          action: Search the log for error=.

      - alert: CorralRefusingWork
        expr: rate(corral_requests_rejected_total{reason="overloaded"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is refusing requests as overloaded."
          action: Add capacity, or raise limits.queue_depth or limits.requests_per_key.

      - alert: CorralQueueBacklog
        expr: corral_requests_waiting > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests are waiting for {{ $labels.model }}."
          action: If the KV cache is full, raise cache_tokens. Otherwise add a replica.

      - alert: CorralSlowFirstToken
        expr: histogram_quantile(0.95, rate(corral_time_to_first_token_seconds_bucket[5m])) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is slow to start its replies."
          action: The dashboard shows whether the time goes on waiting or on prefill.

      - alert: CorralCacheTooSmall
        expr: rate(corral_preemptions_total[5m]) * 60 > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps pausing replies for want of KV cells."
          action: Raise cache_tokens, or quantise the cache.

      - alert: CorralPoolThrashing
        expr: increase(corral_model_evictions_total{reason="room"}[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps being evicted and reloaded."
          action: Raise pool.max_models, pin the model, or use smaller ones.

      - alert: CorralSwapsCostly
        # The share of time spent on swaps. Taking turns costs about 0.1, unless loads are slow.
        expr: sum without (model) (rate(corral_model_swap_seconds_total[15m])) > 0.15
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} spends {{ $value | humanizePercentage }} of its time on swaps."
          action: Use models that fit together, or raise pool.swap_linger for longer turns.

      - alert: CorralLosingConversations
        # The share of time spent prefilling what the server once had. New and changed prompts are
        # the client's doing. `for` outlasts the window, so that one long prompt cannot raise it.
        expr: |
          sum without (cause) (
            rate(corral_prompt_cache_missed_tokens_total{cause!~"new|changed"}[15m])
          ) * rate(corral_prefill_seconds_total[15m]) / rate(corral_prefill_tokens_total[15m]) > 0.1
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} spends {{ $value | humanizePercentage }} of its time prefilling lost conversations."
          action: The dashboard's panel of cache misses gives the cause, and the setting to raise.

      - alert: CorralModelDegraded
        expr: corral_model_degraded > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} had to offload less or shrink its cache."
          action: Run corral plan to see what does not fit.

      - alert: CorralModelOnCpu
        # Only a machine with a GPU reports VRAM.
        expr: |
          corral_model_gpu_layers == 0
            and ignoring (state) corral_model_state{state="ready"} == 1
            and ignoring (model, gpu) corral_vram_total_bytes
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} runs on the CPU of a machine that has a GPU."
          action: Run corral devices to see whether this build can use the GPU.

      - alert: CorralGpuHot
        expr: corral_gpu_temperature_celsius > 88
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} is at {{ $value }} degrees."
          action: Check its cooling, since it slows itself down when hot.

      - alert: CorralReloadRefused
        expr: 1 - corral_config_last_reload_successful > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a reload, and keeps its old config and keys."
          action: The log has the cause. Fix the file and reload, since a restart may fail on it.

      - alert: CorralRestartNeeded
        expr: corral_config_needs_restart > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} still uses the old value of {{ $labels.setting }}."
          action: Restart it, or undo the change and reload.
