# Prometheus alert rules for fanfs. After a change: promtool test rules alerts.test.yml
groups:
  - name: fanfs-data
    rules:
      - alert: FanfsDataLost
        expr: max by (job) (fanfs_mds_segments{state="lost"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} segments have no good copy within reach. `fanfs status` names their files."

      - alert: FanfsDataAtRisk
        expr: max by (job) (fanfs_mds_segments{state="short_of_copies"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} segments are short of copies. `fanfs status` says why."

      - alert: FanfsMetadataAtRisk
        expr: max by (job) (fanfs_mds_metadata_copies_wanted - fanfs_mds_metadata_copies) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The metadata has one copy, so the loss of its disk would lose files. `fanfs status` says why."

      - alert: FanfsCheckpointUndrained
        expr: max by (job) (fanfs_mds_segments{state="undrained"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Local writes have been waiting to drain for 30 minutes. `fanfs status` names the files."

      - alert: FanfsCopiesDamaged
        expr: increase(fanfs_ds_checksum_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.drive }} has returned bad data. Run `fanfs scrub`, and replace it if this recurs."

  - name: fanfs-nodes
    rules:
      - alert: FanfsNoMetadataServer
        expr: count by (job) (up{job=~"fanfs.*"}) unless on (job) fanfs_mds_active == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No metadata server is active, so every client waits."

      - alert: FanfsNodeDown
        expr: max by (job) (fanfs_mds_data_servers{state="down"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Data servers down: {{ $value }}. `fanfs status` names them."

      # Also covers a standby, which the active server's metrics do not.
      - alert: FanfsNodeNotScraped
        expr: up{job=~"fanfs.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."

      - alert: FanfsConfigNotInForce
        expr: fanfs_config_current == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its file, or needs a restart for it. Its log says which."

      - alert: FanfsClockOff
        expr: max by (job, node) (abs(fanfs_mds_clock_offset_seconds)) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The clocks of node {{ $labels.node }} and the metadata server are {{ $value }} s apart. Run NTP on both."

      - alert: FanfsDriveFailed
        expr: fanfs_ds_drive_condition{condition="failed"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.drive }} has failed. See the node's log, then `fanfs remove` the drive."

      - alert: FanfsDriveFull
        expr: fanfs_ds_drive_condition{condition="full"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.drive }} refuses writes. Free space or add a drive."

      # Nearly full, or half full and on course to be full within six hours. A cache fills its drives on purpose.
      - alert: FanfsDriveFilling
        expr: |
          fanfs_ds_drive_bytes{kind="free", cache=""} / ignoring (kind) fanfs_ds_drive_bytes{kind="total"} < 0.05
          or
          fanfs_ds_drive_bytes{kind="free", cache=""} / ignoring (kind) fanfs_ds_drive_bytes{kind="total"} < 0.5
            and ignoring (kind) predict_linear(fanfs_ds_drive_bytes{kind="free"}[1h], 6 * 3600) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.drive }} has {{ $value | humanizePercentage }} free. Free space or add a drive."

  - name: fanfs-speed
    rules:
      # Above 5% of the data, and above 1 MiB/s.
      - alert: FanfsClientsBypassPnfs
        expr: |
          sum by (job) (rate(fanfs_io_bytes_total{route="proxied"}[5m])) / sum by (job) (rate(fanfs_io_bytes_total[5m])) > 0.05
          and sum by (job) (rate(fanfs_io_bytes_total{route="proxied"}[5m])) > 2 ^ 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the data crosses the metadata server. See PROXIED in `fanfs clients`."

      # A GPU that holds over 1 GiB has a job. Slow is a mean of 100 ms on a data server, or 20 ms for metadata.
      - alert: FanfsGpusIdleWhileStorageIsSlow
        expr: |
          count(avg_over_time(DCGM_FI_DEV_GPU_UTIL[5m]) < 50 and DCGM_FI_DEV_FB_USED > 1024)
          * on () group_right ()
          group by (job) (
            sum by (job, instance) (rate(fanfs_ds_call_seconds_sum[5m]))
              / sum by (job, instance) (rate(fanfs_ds_call_seconds_count[5m])) > 0.1
            or rate(fanfs_mds_compound_seconds_sum[5m]) / rate(fanfs_mds_compound_seconds_count[5m]) > 0.02
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPUs that have a job but are mostly idle while storage is slow: {{ $value }}. Run `fanfs top`."
