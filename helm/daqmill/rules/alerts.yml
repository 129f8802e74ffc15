groups:
  - name: daqmill
    rules:
      - alert: DaqmillControllerDown
        # Most other rules read the controller's metrics, so they are quiet without it. This fires
        # if other services are there, or if everything went away in the middle of a run.
        expr: |
          (
            max by (namespace, partition) (daqmill_services)
            or last_over_time(
              (max by (namespace, partition) (daqmill_state{state=~"starting|running|paused|draining"}))[12h:10s]
            ) == 1
          ) unless max by (namespace, partition) (daqmill_state)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The controller of partition {{ $labels.partition }} does not answer. Nothing is being written.

      - alert: DaqmillSourceSilent
        expr: max by (namespace, partition, source) (daqmill_source_silent) == 1
        for: 10s
        labels:
          severity: critical
        annotations:
          summary: Source {{ $labels.source }} of partition {{ $labels.partition }} is silent. Events are built without it.

      - alert: DaqmillBufferNearlyFull
        # A file's buffer is always full, since a file is read as fast as it can be.
        expr: |
          max by (namespace, partition, source) (
            daqmill_source_buffer_bytes / daqmill_source_buffer_capacity_bytes
            and daqmill_source_live == 1
          ) > 0.8
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: The buffer of source {{ $labels.source }} of partition {{ $labels.partition }} is nearly full. The builder is not keeping up.

      - alert: DaqmillNoCommits
        expr: |
          max by (namespace, partition) (daqmill_commit_age_seconds) > 60
          and on (namespace, partition) daqmill_state{state=~"running|draining"} == 1
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: Partition {{ $labels.partition }} has an open run, and has written nothing for over a minute.

      - alert: DaqmillIncompleteEvents
        expr: |
          max by (namespace, partition) (
            rate(daqmill_events_incomplete_total[2m]) / rate(daqmill_events_built_total[2m])
          ) > 0.01
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of the events of partition {{ $labels.partition }} lack a source.

      - alert: DaqmillDiskFilling
        expr: |
          max by (namespace, partition) (
            daqmill_disk_free_bytes / daqmill_disk_size_bytes < 0.05
            or daqmill_disk_free_bytes + 3600 * deriv(daqmill_disk_free_bytes[10m]) < 0
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The disk of partition {{ $labels.partition }} is nearly full, or will be within an hour.

      - alert: DaqmillRunFailed
        expr: max by (namespace, partition) (daqmill_state{state="failed"}) == 1
        labels:
          severity: critical
        annotations:
          summary: The run of partition {{ $labels.partition }} has failed. No data are being taken.

      - alert: DaqmillServiceAbsent
        expr: max by (namespace, partition) (daqmill_absent_services) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A service of partition {{ $labels.partition }} does not answer; daqmill status names it.
