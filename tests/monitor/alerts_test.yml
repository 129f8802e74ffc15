# For `promtool test rules`. Each alert fires for one series, and is quiet for those beside it.
rule_files:
  - ../../helm/daqmill/rules/alerts.yml
evaluation_interval: 10s

tests:
  - name: a source is silent for two minutes
    interval: 10s
    input_series:
      - series: 'daqmill_source_silent{partition="main", source="left"}'
        values: 0x5 1x11 0x12
      - series: 'daqmill_source_silent{partition="main", source="right"}'
        values: 0x30
    alert_rule_test:
      - alertname: DaqmillSourceSilent
        eval_time: 50s
        exp_alerts: []
      - alertname: DaqmillSourceSilent
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, partition: main, source: left}
            exp_annotations:
              summary: Source left of partition main is silent. Events are built without it.
      - alertname: DaqmillSourceSilent
        eval_time: 4m
        exp_alerts: []

  - name: a live source's buffer fills, and a file's is full all along
    interval: 10s
    input_series:
      - series: 'daqmill_source_buffer_bytes{partition="main", source="left"}'
        values: 50x5 90x24
      - series: 'daqmill_source_buffer_capacity_bytes{partition="main", source="left"}'
        values: 100x30
      - series: 'daqmill_source_live{partition="main", source="left"}'
        values: 1x30
      - series: 'daqmill_source_buffer_bytes{partition="main", source="file"}'
        values: 100x30
      - series: 'daqmill_source_buffer_capacity_bytes{partition="main", source="file"}'
        values: 100x30
      - series: 'daqmill_source_live{partition="main", source="file"}'
        values: 0x30
    alert_rule_test:
      - alertname: DaqmillBufferNearlyFull
        eval_time: 70s
        exp_alerts: []
      - alertname: DaqmillBufferNearlyFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, partition: main, source: left}
            exp_annotations:
              summary: The buffer of source left of partition main is nearly full. The builder is not keeping up.

  - name: commits stop in a run, and in a pause
    interval: 10s
    input_series:
      - series: 'daqmill_commit_age_seconds{partition="main"}'
        values: 0+10x30
      - series: 'daqmill_state{partition="main", state="running"}'
        values: 1x30
      - series: 'daqmill_commit_age_seconds{partition="paused"}'
        values: 0+10x30
      - series: 'daqmill_state{partition="paused", state="running"}'
        values: 0x30
      - series: 'daqmill_state{partition="paused", state="paused"}'
        values: 1x30
      - series: 'daqmill_commit_age_seconds{partition="good"}'
        values: 1x30
      - series: 'daqmill_state{partition="good", state="running"}'
        values: 1x30
    alert_rule_test:
      - alertname: DaqmillNoCommits
        eval_time: 1m
        exp_alerts: []
      - alertname: DaqmillNoCommits
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, partition: main}
            exp_annotations:
              summary: Partition main has an open run, and has written nothing for over a minute.

  - name: one event in ten is incomplete, or one in a thousand
    interval: 10s
    input_series:
      - series: 'daqmill_events_built_total{partition="main", level="event"}'
        values: 0+1000x36
      - series: 'daqmill_events_incomplete_total{partition="main", level="event"}'
        values: 0x11 0+100x24
      - series: 'daqmill_events_built_total{partition="good", level="event"}'
        values: 0+1000x36
      - series: 'daqmill_events_incomplete_total{partition="good", level="event"}'
        values: 0+1x36
    alert_rule_test:
      - alertname: DaqmillIncompleteEvents
        eval_time: 2m
        exp_alerts: []
      - alertname: DaqmillIncompleteEvents
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, partition: main}
            exp_annotations:
              summary: Over 1% of the events of partition main lack a source.

  - name: a disk fills fast, is nearly full, or fills slowly
    interval: 10s
    input_series:
      - series: 'daqmill_disk_free_bytes{partition="fast"}'
        values: 50000-200x36
      - series: 'daqmill_disk_size_bytes{partition="fast"}'
        values: 100000x36
      - series: 'daqmill_disk_free_bytes{partition="full"}'
        values: 4000x36
      - series: 'daqmill_disk_size_bytes{partition="full"}'
        values: 100000x36
      - series: 'daqmill_disk_free_bytes{partition="slow"}'
        values: 50000-10x36
      - series: 'daqmill_disk_size_bytes{partition="slow"}'
        values: 100000x36
    alert_rule_test:
      - alertname: DaqmillDiskFilling
        eval_time: 1m
        exp_alerts: []
      - alertname: DaqmillDiskFilling
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, partition: fast}
            exp_annotations:
              summary: The disk of partition fast is nearly full, or will be within an hour.
          - exp_labels: {severity: critical, partition: full}
            exp_annotations:
              summary: The disk of partition full is nearly full, or will be within an hour.

  - name: a run fails
    interval: 10s
    input_series:
      - series: 'daqmill_state{partition="main", state="failed"}'
        values: 0x5 1x12
      - series: 'daqmill_state{partition="main", state="running"}'
        values: 1x5 0x12
    alert_rule_test:
      - alertname: DaqmillRunFailed
        eval_time: 50s
        exp_alerts: []
      - alertname: DaqmillRunFailed
        eval_time: 70s
        exp_alerts:
          - exp_labels: {severity: critical, partition: main}
            exp_annotations:
              summary: The run of partition main has failed. No data are being taken.

  - name: a service restarts, and later stays away
    interval: 10s
    input_series:
      - series: 'daqmill_absent_services{partition="main"}'
        values: 0 1 1 0x8 1x24
    alert_rule_test:
      - alertname: DaqmillServiceAbsent
        eval_time: 20s
        exp_alerts: []
      - alertname: DaqmillServiceAbsent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, partition: main}
            exp_annotations:
              summary: A service of partition main does not answer; daqmill status names it.

  - name: a controller dies alone, or with all in a run, beside a sound one and one that was shut down
    interval: 10s
    input_series:
      - series: 'daqmill_services{namespace="alone", partition="main", role="tap"}'
        values: 1x60
      - series: 'daqmill_state{namespace="alone", partition="main", state="running"}'
        values: 0x5 stale
      - series: 'daqmill_state{namespace="all", partition="main", state="running"}'
        values: 1x5 stale
      - series: 'daqmill_services{namespace="sound", partition="main", role="tap"}'
        values: 1x60
      - series: 'daqmill_state{namespace="sound", partition="main", state="running"}'
        values: 1x60
      - series: 'daqmill_state{namespace="down", partition="main", state="running", pod="first"}'
        values: 1x2 stale
      - series: 'daqmill_state{namespace="down", partition="main", state="running", pod="second"}'
        values: _ _ _ 1 0 0 stale
    alert_rule_test:
      - alertname: DaqmillControllerDown
        eval_time: 90s
        exp_alerts: []
      - alertname: DaqmillControllerDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: all, partition: main}
            exp_annotations:
              summary: The controller of partition main does not answer. Nothing is being written.
          - exp_labels: {severity: critical, namespace: alone, partition: main}
            exp_annotations:
              summary: The controller of partition main does not answer. Nothing is being written.
