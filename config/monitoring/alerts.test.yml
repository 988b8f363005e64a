# promtool test rules alerts.test.yml. Each rule is shown to fire, and to keep quiet just short of its cause.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: segments
    interval: 1m
    input_series:
      - {series: 'fanfs_mds_segments{job="fanfs", instance="m", state="lost"}', values: 0x9 3x50}
      - {series: 'fanfs_mds_segments{job="fanfs", instance="m", state="short_of_copies"}', values: 9x9 0x9 7x40}
      - {series: 'fanfs_mds_segments{job="fanfs", instance="m", state="undrained"}', values: 5x19 0 5x40}
    alert_rule_test:
      - {alertname: FanfsDataLost, eval_time: 9m}
      - alertname: FanfsDataLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: fanfs, severity: critical}
            exp_annotations:
              summary: "3 segments have no good copy within reach. `fanfs status` names their files."
      - {alertname: FanfsDataAtRisk, eval_time: 30m}
      - alertname: FanfsDataAtRisk
        eval_time: 36m
        exp_alerts:
          - exp_labels: {job: fanfs, severity: warning}
            exp_annotations:
              summary: "7 segments are short of copies. `fanfs status` says why."
      - {alertname: FanfsCheckpointUndrained, eval_time: 45m}
      - alertname: FanfsCheckpointUndrained
        eval_time: 55m
        exp_alerts:
          - exp_labels: {job: fanfs, severity: warning}
            exp_annotations:
              summary: "Local writes have been waiting to drain for 30 minutes. `fanfs status` names the files."

  - name: the metadata loses its copy, briefly and then for good
    interval: 1m
    input_series:
      - {series: 'fanfs_mds_metadata_copies_wanted{job="fanfs", instance="m"}', values: 2x30}
      - {series: 'fanfs_mds_metadata_copies{job="fanfs", instance="m"}', values: 2 1x3 2x4 1x20}
      - {series: 'fanfs_mds_metadata_copies_wanted{job="fanfs-alone", instance="a"}', values: 1x30}
      - {series: 'fanfs_mds_metadata_copies{job="fanfs-alone", instance="a"}', values: 1x30}
    alert_rule_test:
      - {alertname: FanfsMetadataAtRisk, eval_time: 4m}
      - {alertname: FanfsMetadataAtRisk, eval_time: 14m}
      - alertname: FanfsMetadataAtRisk
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: fanfs, severity: critical}
            exp_annotations:
              summary: "The metadata has one copy, so the loss of its disk would lose files. `fanfs status` says why."

  - name: a standby takes over, and is lost too
    interval: 1m
    input_series:
      - {series: 'up{job="fanfs", instance="a"}', values: 1x4 0x20}
      - {series: 'up{job="fanfs", instance="b"}', values: 1x25}
      - {series: 'up{job="other", instance="c"}', values: 0x25}
      - {series: 'fanfs_mds_active{job="fanfs", instance="a"}', values: 1x4 stale}
      - {series: 'fanfs_mds_active{job="fanfs", instance="b"}', values: 0x5 1x9 0x9}
      - {series: 'fanfs_mds_data_servers{job="fanfs", instance="b", state="down"}', values: 0 1 1 0 0 0 2x9}
      - {series: 'fanfs_config_current{job="fanfs", instance="b"}', values: 1 0 0 1 0x20}
    alert_rule_test:
      - {alertname: FanfsConfigNotInForce, eval_time: 7m}
      - alertname: FanfsConfigNotInForce
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: fanfs, instance: b, severity: warning}
            exp_annotations:
              summary: "b refused its file, or needs a restart for it. Its log says which."
      - {alertname: FanfsNoMetadataServer, eval_time: 6m}
      - alertname: FanfsNoMetadataServer
        eval_time: 18m
        exp_alerts:
          - exp_labels: {job: fanfs, severity: critical}
            exp_annotations:
              summary: "No metadata server is active, so every client waits."
      - {alertname: FanfsNodeNotScraped, eval_time: 8m}
      - alertname: FanfsNodeNotScraped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: fanfs, instance: a, severity: warning}
            exp_annotations:
              summary: "a does not answer Prometheus."
      - {alertname: FanfsNodeDown, eval_time: 2m}
      - alertname: FanfsNodeDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: fanfs, severity: warning}
            exp_annotations:
              summary: "Data servers down: 2. `fanfs status` names them."

  - name: clocks
    interval: 1m
    input_series:
      - {series: 'fanfs_mds_clock_offset_seconds{job="fanfs", instance="m", node="near"}', values: 5x20}
      - {series: 'fanfs_mds_clock_offset_seconds{job="fanfs", instance="m", node="slow"}', values: 0x4 -90x15}
    alert_rule_test:
      - {alertname: FanfsClockOff, eval_time: 9m}
      - alertname: FanfsClockOff
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: fanfs, node: slow, severity: warning}
            exp_annotations:
              summary: "The clocks of node slow and the metadata server are 90 s apart. Run NTP on both."

  - name: drives
    interval: 1m
    input_series:
      - {series: 'fanfs_ds_drive_bytes{drive="/steady", kind="total"}', values: 1000x100}
      - {series: 'fanfs_ds_drive_bytes{drive="/steady", kind="free"}', values: 100x100}
      - {series: 'fanfs_ds_drive_bytes{drive="/full", kind="total"}', values: 1000x100}
      - {series: 'fanfs_ds_drive_bytes{drive="/full", kind="free"}', values: 40x100}
      - {series: 'fanfs_ds_drive_bytes{drive="/filling", kind="total"}', values: 1000x100}
      - {series: 'fanfs_ds_drive_bytes{drive="/filling", kind="free"}', values: 520-2x100}
      - {series: 'fanfs_ds_drive_condition{drive="/bad", condition="failed"}', values: 0x9 1x90}
      - {series: 'fanfs_ds_drive_condition{drive="/bad", condition="healthy"}', values: 1x9 0x90}
      - {series: 'fanfs_ds_drive_bytes{drive="/cache", cache="yes", kind="total"}', values: 1000x100}
      - {series: 'fanfs_ds_drive_bytes{drive="/cache", cache="yes", kind="free"}', values: 20x100}
      - {series: 'fanfs_ds_drive_condition{drive="/full", condition="full"}', values: 1 1 0x9 1x80}
      - {series: 'fanfs_ds_checksum_failures_total{drive="/bad"}', values: 0x4 1x95}
    alert_rule_test:
      - {alertname: FanfsDriveFilling, eval_time: 20m}
      - alertname: FanfsDriveFilling
        eval_time: 60m
        exp_alerts:
          - exp_labels: {drive: /full, severity: warning}
            exp_annotations:
              summary: "Drive /full has 4% free. Free space or add a drive."
          - exp_labels: {drive: /filling, severity: warning}
            exp_annotations:
              summary: "Drive /filling has 40% free. Free space or add a drive."
      - {alertname: FanfsDriveFull, eval_time: 14m}
      - alertname: FanfsDriveFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {drive: /full, condition: full, severity: warning}
            exp_annotations:
              summary: "Drive /full refuses writes. Free space or add a drive."
      - {alertname: FanfsDriveFailed, eval_time: 9m}
      - alertname: FanfsDriveFailed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {drive: /bad, condition: failed, severity: warning}
            exp_annotations:
              summary: "Drive /bad has failed. See the node's log, then `fanfs remove` the drive."
      - alertname: FanfsCopiesDamaged
        eval_time: 6m
        exp_alerts:
          - exp_labels: {drive: /bad, severity: warning}
            exp_annotations:
              summary: "Drive /bad has returned bad data. Run `fanfs scrub`, and replace it if this recurs."
      - {alertname: FanfsCopiesDamaged, eval_time: 90m}

  - name: proxied data
    interval: 1m
    input_series:
      - {series: 'fanfs_io_bytes_total{job="fanfs", op="read", route="proxied"}', values: 0+600000000x30}
      - {series: 'fanfs_io_bytes_total{job="fanfs", op="read", route="direct"}', values: 0+1800000000x30}
      - {series: 'fanfs_io_bytes_total{job="fanfs-quiet", op="read", route="proxied"}', values: 0+6000x30}
      - {series: 'fanfs_io_bytes_total{job="fanfs-busy", op="read", route="proxied"}', values: 0+600000000x30}
      - {series: 'fanfs_io_bytes_total{job="fanfs-busy", op="read", route="direct"}', values: 0+60000000000x30}
    alert_rule_test:
      - alertname: FanfsClientsBypassPnfs
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: fanfs, severity: warning}
            exp_annotations:
              summary: "25% of the data crosses the metadata server. See PROXIED in `fanfs clients`."

  - name: idle GPUs with fast storage, slow data, slow metadata, and then busy GPUs
    interval: 1m
    input_series:
      - {series: 'DCGM_FI_DEV_GPU_UTIL{job="dcgm", gpu="0"}', values: 10x89 95x30}
      - {series: 'DCGM_FI_DEV_FB_USED{job="dcgm", gpu="0"}', values: 60000x120}
      - {series: 'DCGM_FI_DEV_GPU_UTIL{job="dcgm", gpu="1"}', values: 0x120}
      - {series: 'DCGM_FI_DEV_FB_USED{job="dcgm", gpu="1"}', values: 0x120}
      - {series: 'fanfs_ds_call_seconds_count{job="fanfs", instance="d", procedure="read"}', values: 0+100x120}
      - {series: 'fanfs_ds_call_seconds_sum{job="fanfs", instance="d", procedure="read"}', values: 0+1x29 50+30x19 700+1x70}
      - {series: 'fanfs_mds_compound_seconds_count{job="fanfs", instance="m"}', values: 0+100x120}
      - {series: 'fanfs_mds_compound_seconds_sum{job="fanfs", instance="m"}', values: 0x64 5+5x55}
    alert_rule_test:
      - {alertname: FanfsGpusIdleWhileStorageIsSlow, eval_time: 29m}
      - alertname: FanfsGpusIdleWhileStorageIsSlow
        eval_time: 48m
        exp_alerts: &idle
          - exp_labels: {job: fanfs, severity: warning}
            exp_annotations:
              summary: "GPUs that have a job but are mostly idle while storage is slow: 1. Run `fanfs top`."
      - {alertname: FanfsGpusIdleWhileStorageIsSlow, eval_time: 62m}
      - {alertname: FanfsGpusIdleWhileStorageIsSlow, eval_time: 85m, exp_alerts: *idle}
      - {alertname: FanfsGpusIdleWhileStorageIsSlow, eval_time: 110m}
