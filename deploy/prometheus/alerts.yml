# docs/monitoring.md has the reason for each threshold, and the remedy.
groups:
  - name: draftgate
    rules:
      - record: draftgate:serving
        expr: |
          min by (job, instance) (draftgate_ready)
            or min by (job, instance) (up{job="draftgate"}) * 0
      # A target that is under an hour old and has never served is on its first start, unless it
      # has crashed twice, or has not answered a scrape for ten minutes.
      - record: draftgate:first_start
        expr: |
          (max_over_time(draftgate:serving[1h]) == 0)
            unless draftgate:serving offset 1h
            unless on (job, instance) changes(process_start_time_seconds{job="draftgate"}[1h]) >= 2
            unless on (job, instance) (max_over_time(up{job="draftgate"}[10m]) == 0 and up offset 10m)
      # Absent unless at least one draft in five seconds is verified.
      - record: draftgate:first_token_acceptance:rate5m
        expr: |
          sum by (job, instance, model, method) (rate(draftgate_position_accepted_tokens_total{position="1"}[5m]))
            / (sum by (job, instance, model, method) (rate(draftgate_position_verified_tokens_total{position="1"}[5m])) > 0.2)
      # Absent unless the speed-up is known for a tenth of the time.
      - record: draftgate:speedup:rate5m
        expr: |
          sum by (job, instance, model, method) (rate(draftgate_baseline_seconds_total[5m]))
            / (sum by (job, instance, model, method) (rate(draftgate_estimated_seconds_total[5m])) > 0.1)
      # Absent unless over 80% of the steps carry a draft.
      - record: draftgate:tokens_per_drafting_step:rate5m
        expr: |
          sum by (job, instance, model, method) (rate(draftgate_decode_tokens_total[5m]))
            / sum by (job, instance, model, method) (rate(draftgate_decode_steps_total[5m]))
          and sum by (job, instance, model, method) (rate(draftgate_drafts_total[5m]))
            / sum by (job, instance, model, method) (rate(draftgate_decode_steps_total[5m])) > 0.8
      # Absent unless the engine takes a step in five seconds.
      - record: draftgate:steps_at_zero:rate5m
        expr: |
          sum by (job, instance, model, method) (rate(draftgate_steps_total{k="0"}[5m]))
            / (sum by (job, instance, model, method) (rate(draftgate_steps_total[5m])) > 0.2)
      # A head that learns from nothing stays at K=0, and its probes are rejected, until its first
      # promotion. A broken drafter looks the same, so the excuse ends a day after the start.
      - record: draftgate:new_head
        expr: |
          draftgate:steps_at_zero:rate5m > 0.5
            and on (job, instance) draftgate_learning_state{state="off"} == 0
            and on (job, instance) draftgate_drafter_swaps_total{outcome="promoted"} == 0
            and on (job, instance) time() - process_start_time_seconds{job="draftgate"} < 86400
      # Without the 429s, so that one key's flood does not hide the failures of the others.
      - record: draftgate:requests:rate5m
        expr: |
          sum by (job, instance, model, method) (rate(draftgate_requests_total{route!~"/health|/ready|/metrics",status!="429"}[5m]))

      - alert: DraftgateAcceptanceCollapsed
        # The lookup's hits can hide a drafter that is always wrong, so source="model" is checked too.
        # On V2, n-gram and suffix draft filler where nothing matches, so a low rate is normal.
        expr: |
          (draftgate:first_token_acceptance:rate5m{method!~"ngram|suffix"} < 0.1 or (
            sum by (job, instance, model, method) (rate(draftgate_source_accepted_tokens_total{source="model",method!~"ngram|suffix"}[5m]))
              / (sum by (job, instance, model, method) (rate(draftgate_source_draft_tokens_total{source="model"}[5m])) > 1) < 0.02
            and on (job, instance) draftgate_lookup_active == 1
          )) unless draftgate:new_head
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The target rejects nearly every draft on {{ $labels.instance }}.

      - alert: DraftgateSpeculationLosing
        # The estimate charges the drafter for its time at K=0, so a drafter that only idles can lose.
        expr: |
          (draftgate:speedup:rate5m < 0.95 or ((
            draftgate:tokens_per_drafting_step:rate5m{method!~"ngram|suffix"} < 1.25
              and draftgate:first_token_acceptance:rate5m >= 0.1
            or draftgate:tokens_per_drafting_step:rate5m{method=~"ngram|suffix"} < 1.03
              and draftgate:first_token_acceptance:rate5m
          ) unless draftgate:speedup:rate5m)) unless draftgate:new_head
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Drafting on {{ $labels.instance }} gains too few tokens to pay for its steps.

      - alert: DraftgateDrafterUnused
        expr: draftgate:steps_at_zero:rate5m > 0.9 unless draftgate:new_head
        for: 6h
        labels: {severity: info}
        annotations:
          summary: K has been 0 on {{ $labels.instance }} for hours, so its drafter only takes memory.

      - alert: DraftgatePolicyFailed
        expr: draftgate_policy_errors_total > 0 and draftgate_speculation_auto == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: K no longer follows the load on {{ $labels.instance }}, after an error.

      - alert: DraftgateLookupFailed
        expr: draftgate_lookup_errors_total > 0 and draftgate_lookup_active == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The lookup is off on {{ $labels.instance }}, after an error.

      - alert: DraftgateLearningFailed
        # The state can be `failed` for less than a scrape, so the errors are counted too. An hour
        # outlasts the longest wait between restarts. The last line is for an error that came before
        # the first scrape, which `increase` cannot see.
        expr: |
          max by (job, instance, model, method) (
            draftgate_learning_state{state="failed"} == 1
              or increase(draftgate_learning_errors_total[1h]) > 0
              or (draftgate_learning_errors_total > 0 unless draftgate_learning_errors_total offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: Learning has failed on {{ $labels.instance }} in the last hour, and serving goes on.

      - alert: DraftgateRollbacks
        # `increase` extrapolates, so two rollbacks can count as a little over 2.
        expr: increase(draftgate_drafter_swaps_total{outcome="rolled_back"}[6h]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps rolling back checkpoints that scored well but did worse live."

      - alert: DraftgateStartFellBack
        expr: draftgate_start_fallback == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs without {{ $labels.dropped }}, because its first start failed."
          description: "{{ $labels.cause }}"

      - alert: DraftgateKeyFileRefused
        expr: draftgate_key_file_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load its key file, so older keys are still valid."

      - alert: DraftgateEngineDown
        # The second line's last part keeps the first start's own minutes out of the mean.
        expr: |
          avg_over_time(draftgate:serving[5m]) < 0.5 and min_over_time(draftgate:serving[2m]) == 0
            unless (draftgate:first_start or draftgate:serving == 1 and count_over_time(draftgate:first_start[5m]))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not serving."

      - alert: DraftgateRefusals
        expr: |
          (sum by (job, instance, model, method, reason) (rate(draftgate_refusals_total{reason!~"not_ready|rate_limit"}[5m])) > 0.02)
            / ignoring (reason) group_left draftgate:requests:rate5m > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over 5% of its requests, for the reason {{ $labels.reason }}."

      - alert: DraftgateErrors
        expr: |
          sum by (job, instance, model, method) (rate(draftgate_requests_total{status=~"5..", status!="503"}[5m]))
            / draftgate:requests:rate5m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests to {{ $labels.instance }} fail in the server.
