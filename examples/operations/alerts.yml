# Prometheus rules. Every node reports the whole site, hence max. docs/operations.md says what to do about each.
groups:
  - name: wardwire
    rules:
      - alert: WardwireDown
        expr: up{job="wardwire"} == 0
        for: 2m
      - alert: FeedSilent
        expr: time() - max by (source) (wardwire_feed_heard_timestamp_seconds) > 3600
      - alert: BacklogOld
        expr: max(wardwire_backlog_seconds) > 120
        for: 2m
      - alert: ConnectionFailing
        expr: max(wardwire_failing_connections) > 0
        for: 10m
      - alert: DeadLetters
        expr: max(wardwire_dead_letters) > 0
      - alert: Quarantine
        expr: max(delta(wardwire_quarantined[1h])) > 0
      - alert: NewUnmappedCodes
        expr: max(delta(wardwire_unmapped_codes[1d])) > 0
      - alert: ModelAlarm
        expr: max by (model) (wardwire_model_alarm) == 1
