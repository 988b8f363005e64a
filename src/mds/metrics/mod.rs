//! The metadata server's Prometheus metrics. Every label value comes from a fixed set or the configuration.

mod calls;

use fanfs_control::reports::{Backlog, MetadataCopyReport, MetadataCopyState, NodeState, StatusReport};
use fanfs_xdr::nfs4::{CbOpcode, Status};
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

use self::calls::CallMetrics;
use crate::state::StateTables;

pub struct Metrics {
    pub calls: CallMetrics,
    callbacks: IntCounterVec,
    pub layout_errors: IntCounter,
    pub moved_bytes: IntCounter,
    pub scrubbed_bytes: IntCounter,
    pub evicted_bytes: IntCounter,
    undrained_bytes: IntGauge,
    bucket_bytes: IntGaugeVec,
    backlog: IntGaugeVec,
    held: IntGaugeVec,
    nodes: IntGaugeVec,
    clock_offsets: IntGaugeVec,
    space: IntGaugeVec,
    files: IntGauge,
    /// The number of metadata replicas. It has no labels, and is absent for a store in a database.
    metadata_copies: IntGaugeVec,
    metadata_copies_wanted: IntGaugeVec,
    grace: IntGauge,
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        fn add<M: prometheus::core::Collector + Clone + 'static>(
            registry: &Registry,
            metric: M,
        ) -> prometheus::Result<M> {
            registry.register(Box::new(metric.clone())).map(|()| metric)
        }
        let gauges = |name, help, label| add(registry, IntGaugeVec::new(Opts::new(name, help), &[label])?);
        let optional = |name, help| add(registry, IntGaugeVec::new(Opts::new(name, help), &[])?);
        let callbacks = Opts::new("fanfs_mds_callbacks_total", "Calls to clients, by outcome");
        Ok(Self {
            calls: add(registry, CallMetrics::new()?)?,
            callbacks: add(registry, IntCounterVec::new(callbacks, &["op", "status"])?)?,
            layout_errors: add(
                registry,
                IntCounter::new("fanfs_mds_layout_errors_total", "Data-server errors that clients reported")?,
            )?,
            moved_bytes: add(
                registry,
                IntCounter::new("fanfs_mds_moved_bytes_total", "Bytes copied to make new copies")?,
            )?,
            scrubbed_bytes: add(
                registry,
                IntCounter::new("fanfs_mds_scrubbed_bytes_total", "Bytes read to verify copies")?,
            )?,
            evicted_bytes: add(
                registry,
                IntCounter::new(
                    "fanfs_mds_evicted_bytes_total",
                    "Bytes of cached copies dropped to make room",
                )?,
            )?,
            undrained_bytes: add(
                registry,
                IntGauge::new("fanfs_mds_undrained_bytes", "Bytes written locally that have yet to drain")?,
            )?,
            bucket_bytes: gauges("fanfs_mds_bucket_bytes", "Bytes kept in each bucket", "bucket")?,
            backlog: gauges("fanfs_mds_segments", "Segments that are not as their policy asks", "state")?,
            held: gauges("fanfs_mds_client_state", "Entries in the tables of client state", "kind")?,
            nodes: gauges("fanfs_mds_data_servers", "Known data servers", "state")?,
            clock_offsets: gauges(
                "fanfs_mds_clock_offset_seconds",
                "How far each data server's clock is ahead",
                "node",
            )?,
            space: gauges("fanfs_mds_space_bytes", "Space on the drives that serve", "kind")?,
            files: add(registry, IntGauge::new("fanfs_mds_files", "Inodes in the volume")?)?,
            metadata_copies: optional(
                "fanfs_mds_metadata_copies",
                "Current copies of the embedded store, itself included",
            )?,
            metadata_copies_wanted: optional(
                "fanfs_mds_metadata_copies_wanted",
                "2 if the cluster has a second failure domain, or else 1",
            )?,
            grace: add(
                registry,
                IntGauge::new("fanfs_mds_grace", "1 while clients may reclaim state after a restart")?,
            )?,
        })
    }

    pub fn count_callback(&self, opcode: CbOpcode, status: Option<Status>) {
        let status = status.map_or("Unanswered".to_owned(), |status| format!("{status:?}"));
        self.callbacks.with_label_values(&[format!("{opcode:?}"), status]).inc();
    }

    pub fn observe(&self, state: &StateTables, status: &StatusReport) {
        for (kind, count) in state.census() {
            self.held.with_label_values(&[kind]).set(count as i64);
        }

        for (label, state) in
            [("up", NodeState::Up), ("down", NodeState::Down), ("draining", NodeState::Draining)]
        {
            self.nodes
                .with_label_values(&[label])
                .set(status.nodes.iter().filter(|node| node.state == state).count() as i64);
        }
        // A node that has been removed must not keep its last figure.
        self.clock_offsets.reset();
        for node in &status.nodes {
            self.clock_offsets.with_label_values(&[&node.name]).set(node.clock_offset_seconds);
        }
        let Backlog { lost, short_of_copies, undrained, misplaced, uncached } = status.segments;
        for (label, count) in [
            ("lost", lost),
            ("short_of_copies", short_of_copies),
            ("undrained", undrained),
            ("misplaced", misplaced),
            ("uncached", uncached),
        ] {
            self.backlog.with_label_values(&[label]).set(count as i64);
        }
        self.space.with_label_values(&["total"]).set(status.total_bytes as i64);
        self.space.with_label_values(&["free"]).set(status.free_bytes as i64);
        self.undrained_bytes.set(status.undrained_bytes as i64);
        for bucket in &status.buckets {
            self.bucket_bytes.with_label_values(&[&bucket.name]).set(bucket.used_bytes as i64);
        }
        if let Some(MetadataCopyReport { state, .. }) = status.metadata_copy {
            let set = |gauge: &IntGaugeVec, is_two: bool| {
                gauge.with_label_values(&[""; 0]).set(1 + i64::from(is_two))
            };
            set(&self.metadata_copies, state == MetadataCopyState::Current);
            set(&self.metadata_copies_wanted, state != MetadataCopyState::OneDomain);
        }
        self.files.set(status.files as i64);
        self.grace.set(state.grace().lasts().into());
    }
}
