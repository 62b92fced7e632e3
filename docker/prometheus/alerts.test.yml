# promtool test rules alerts.test.yml. In each test one series must fire, and the rest must not.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="corral", instance="a"}
        values: 1x5 0x20
      - series: up{job="corral", instance="b"}
        values: 1x10 0 1x10
    alert_rule_test:
      - alertname: CorralDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: corral, instance: a}
            exp_annotations:
              summary: a cannot be scraped.
              action: Check that it is running, and that Prometheus has a valid API key.

  # b replaces a after a short gap, and then goes too.
  - interval: 1m
    input_series:
      - series: up{job="corral", instance="a"}
        values: 1x4 stale
      - series: up{job="corral", instance="b"}
        values: _x6 1x4 stale
      - series: up{job="other", instance="c"}
        values: 1x20
    alert_rule_test:
      - {alertname: CorralDown, eval_time: 6m, exp_alerts: []}
      - {alertname: CorralDown, eval_time: 10m, exp_alerts: []}
      - alertname: CorralDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, job: corral}
            exp_annotations:
              summary: There is no server to scrape.
              action: Check that it is running, and that Prometheus has a valid API key.

  - interval: 1m
    input_series:
      - series: corral_model_state{model="a", state="failed"}
        values: 1x20
      - series: corral_model_state{model="b", state="failed"}
        values: 0x20
      - series: corral_model_state{model="b", state="ready"}
        values: 1x20
    alert_rule_test:
      - alertname: CorralModelCannotLoad
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, model: a, state: failed}
            exp_annotations:
              summary: a is in the failed state.
              action: Run corral ps for the cause.

  - interval: 1m
    input_series:
      - series: corral_worker_crashes_total{model="a"}
        values: 0x5 1x5 2x10
      - series: corral_worker_crashes_total{model="b"}
        values: 0x5 1x20
    alert_rule_test:
      - alertname: CorralWorkerCrashing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations:
              summary: a has crashed repeatedly in 15 minutes.
              action: The log has the worker's last words. If it was killed, look for a memory limit.

  - interval: 1m
    input_series:
      - series: corral_requests_total{model="a", outcome="error"}
        values: 0+10x20
      - series: corral_requests_total{model="a", outcome="success"}
        values: 0+90x20
      - series: corral_requests_total{model="b", outcome="error"}
        values: 0+1x20
      - series: corral_requests_total{model="b", outcome="invalid"}
        values: 0+99x20
      - series: corral_requests_total{model="idle", outcome="error"}
        values: 0x20
    alert_rule_test:
      - alertname: CorralRequestsFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, model: a}
            exp_annotations:
              summary: 10% of requests to a fail.
              action: Search the log for error=.

  - interval: 1m
    input_series:
      - series: corral_requests_rejected_total{instance="a", reason="overloaded"}
        values: 0+1x20
      - series: corral_requests_rejected_total{instance="b", reason="overloaded"}
        values: 0x12 50x8
      - series: corral_requests_rejected_total{instance="b", reason="unauthorized"}
        values: 0+9x20
    alert_rule_test:
      - alertname: CorralRefusingWork
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: overloaded}
            exp_annotations:
              summary: a is refusing requests as overloaded.
              action: Add capacity, or raise limits.queue_depth or limits.requests_per_key.

  - interval: 1m
    input_series:
      - series: corral_requests_waiting{model="a"}
        values: 25x20
      - series: corral_requests_waiting{model="b"}
        values: 0x12 500x8
    alert_rule_test:
      - alertname: CorralQueueBacklog
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: 25 requests are waiting for a.
              action: If the KV cache is full, raise cache_tokens. Otherwise add a replica.

  - interval: 1m
    input_series:
      - series: corral_time_to_first_token_seconds_bucket{model="a", le="20"}
        values: 0+80x20
      - series: corral_time_to_first_token_seconds_bucket{model="a", le="40"}
        values: 0+100x20
      - series: corral_time_to_first_token_seconds_bucket{model="a", le="+Inf"}
        values: 0+100x20
      - series: corral_time_to_first_token_seconds_bucket{model="b", le="20"}
        values: 0+99x20
      - series: corral_time_to_first_token_seconds_bucket{model="b", le="40"}
        values: 0+100x20
      - series: corral_time_to_first_token_seconds_bucket{model="b", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - alertname: CorralSlowFirstToken
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: a is slow to start its replies.
              action: The dashboard shows whether the time goes on waiting or on prefill.

  - interval: 1m
    input_series:
      - series: corral_preemptions_total{model="a"}
        values: 0+3x20
      - series: corral_preemptions_total{model="b"}
        values: 0x5 1x5 2x10
    alert_rule_test:
      - alertname: CorralCacheTooSmall
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: a keeps pausing replies for want of KV cells.
              action: Raise cache_tokens, or quantise the cache.

  - interval: 1m
    input_series:
      - series: corral_model_evictions_total{model="a", reason="room"}
        values: 0+1x20
      - series: corral_model_evictions_total{model="b", reason="idle"}
        values: 0+1x20
      - series: corral_model_evictions_total{model="b", reason="room"}
        values: 0x5 3x15
    alert_rule_test:
      - alertname: CorralPoolThrashing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: a, reason: room}
            exp_annotations:
              summary: a keeps being evicted and reloaded.
              action: Raise pool.max_models, pin the model, or use smaller ones.

  # Neither of a's models passes the threshold alone. b takes turns, and c has one slow swap.
  - interval: 1m
    input_series:
      - series: corral_model_swap_seconds_total{instance="a", model="x"}
        values: 0+6x40
      - series: corral_model_swap_seconds_total{instance="a", model="y"}
        values: 0+6x40
      - series: corral_model_swap_seconds_total{instance="b", model="x"}
        values: 0+3x40
      - series: corral_model_swap_seconds_total{instance="b", model="y"}
        values: 0+3x40
      - series: corral_model_swap_seconds_total{instance="c", model="x"}
        values: 0x22 300x18
    alert_rule_test:
      - alertname: CorralSwapsCostly
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a spends 20% of its time on swaps.
              action: Use models that fit together, or raise pool.swap_linger for longer turns.

  # Only a loses much time: fast prefills the same tokens quickly, client's misses are not the
  # server's doing, and once has a single slow prompt.
  - interval: 1m
    input_series:
      - series: corral_prompt_cache_missed_tokens_total{model="a", cause="evicted"}
        values: 0+4000x40
      - series: corral_prompt_cache_missed_tokens_total{model="a", cause="unloaded"}
        values: 0+4000x40
      - series: corral_prompt_cache_missed_tokens_total{model="a", cause="no_checkpoint"}
        values: 0+4000x40
      - series: corral_prefill_tokens_total{model="a"}
        values: 0+24000x40
      - series: corral_prefill_seconds_total{model="a"}
        values: 0+24x40
      - series: corral_prompt_cache_missed_tokens_total{model="fast", cause="evicted"}
        values: 0+12000x40
      - series: corral_prefill_tokens_total{model="fast"}
        values: 0+24000x40
      - series: corral_prefill_seconds_total{model="fast"}
        values: 0+3x40
      - series: corral_prompt_cache_missed_tokens_total{model="client", cause="new"}
        values: 0+12000x40
      - series: corral_prompt_cache_missed_tokens_total{model="client", cause="changed"}
        values: 0+12000x40
      - series: corral_prompt_cache_missed_tokens_total{model="client", cause="evicted"}
        values: 0x40
      - series: corral_prefill_tokens_total{model="client"}
        values: 0+24000x40
      - series: corral_prefill_seconds_total{model="client"}
        values: 0+24x40
      - series: corral_prompt_cache_missed_tokens_total{model="once", cause="evicted"}
        values: 0x22 20000x18
      - series: corral_prefill_tokens_total{model="once"}
        values: 0x22 20000x18
      - series: corral_prefill_seconds_total{model="once"}
        values: 0x22 400x18
    alert_rule_test:
      - alertname: CorralLosingConversations
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: a spends 20% of its time prefilling lost conversations.
              action: The dashboard's panel of cache misses gives the cause, and the setting to raise.

  - interval: 1m
    input_series:
      - series: corral_model_degraded{model="a"}
        values: 1x20
      - series: corral_model_degraded{model="b"}
        values: 0x20
    alert_rule_test:
      - alertname: CorralModelDegraded
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, model: a}
            exp_annotations:
              summary: a had to offload less or shrink its cache.
              action: Run corral plan to see what does not fit.

  - interval: 1m
    input_series:
      - series: corral_vram_total_bytes{instance="gpu", gpu="nvidia0"}
        values: 8000000000x20
      - series: corral_model_gpu_layers{instance="gpu", model="a"}
        values: 0x20
      - series: corral_model_state{instance="gpu", model="a", state="ready"}
        values: 1x20
      - series: corral_model_gpu_layers{instance="gpu", model="offloaded"}
        values: 33x20
      - series: corral_model_state{instance="gpu", model="offloaded", state="ready"}
        values: 1x20
      - series: corral_model_gpu_layers{instance="gpu", model="unloaded"}
        values: 0x20
      - series: corral_model_state{instance="gpu", model="unloaded", state="ready"}
        values: 0x20
      - series: corral_model_gpu_layers{instance="cpu", model="a"}
        values: 0x20
      - series: corral_model_state{instance="cpu", model="a", state="ready"}
        values: 1x20
    alert_rule_test:
      - alertname: CorralModelOnCpu
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gpu, model: a}
            exp_annotations:
              summary: a runs on the CPU of a machine that has a GPU.
              action: Run corral devices to see whether this build can use the GPU.

  - interval: 1m
    input_series:
      - series: corral_gpu_temperature_celsius{gpu="nvidia0"}
        values: 92x20
      - series: corral_gpu_temperature_celsius{gpu="nvidia1"}
        values: 70x20
    alert_rule_test:
      - alertname: CorralGpuHot
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, gpu: nvidia0}
            exp_annotations:
              summary: nvidia0 is at 92 degrees.
              action: Check its cooling, since it slows itself down when hot.

  # b was fixed, and c is still being edited.
  - interval: 1m
    input_series:
      - series: corral_config_last_reload_successful{instance="a"}
        values: 1x5 0x15
      - series: corral_config_last_reload_successful{instance="b"}
        values: 0x10 1x10
      - series: corral_config_last_reload_successful{instance="c"}
        values: 1x13 0x7
    alert_rule_test:
      - alertname: CorralReloadRefused
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a refused a reload, and keeps its old config and keys.
              action: The log has the cause. Fix the file and reload, since a restart may fail on it.

  # b was restarted, and c was changed a short while ago.
  - interval: 1m
    input_series:
      - series: corral_config_needs_restart{instance="a", setting="server.port"}
        values: 1x70
      - series: corral_config_needs_restart{instance="b", setting="server.port"}
        values: 1x62 stale
      - series: corral_config_needs_restart{instance="c", setting="server.port"}
        values: _x40 1x30
    alert_rule_test:
      - alertname: CorralRestartNeeded
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, setting: server.port}
            exp_annotations:
              summary: a still uses the old value of server.port.
              action: Restart it, or undo the change and reload.
