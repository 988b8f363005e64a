//! What a data server reports on `/metrics`.

use std::cell::Cell;

use fanfs_control::DriveCondition;
use fanfs_control::metrics::{IoBytes, io_bytes};
use fanfs_xdr::nfs3::Status;
use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramTimer, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec,
    Opts, Registry,
};

use super::drive::Health;

/// The number of calls for each one that is timed. Timing all would cost small reads two looks at the clock. It is a
/// prime, so as to follow no job's rhythm.
const CALLS_PER_TIMING: u32 = 17;
const CONDITIONS: [(DriveCondition, &str); 3] = [
    (DriveCondition::Healthy, "healthy"),
    (DriveCondition::Full, "full"),
    (DriveCondition::Failed, "failed"),
];

#[derive(Clone)]
pub struct Metrics {
    pub io_bytes: IoBytes,
    pub reads: Calls,
    pub writes: Calls,
    pub commits: Calls,
    pub end_questions: IntCounter,
    pub redirects: IntCounter,
    pub piped_bytes: IntCounter,
    engine: IntGaugeVec,
    syncs: IntCounterVec,
    copied_bytes: IntCounterVec,
    checksum_failures: IntCounterVec,
    drive_bytes: IntGaugeVec,
    drive_condition: IntGaugeVec,
}

/// The metrics of one procedure's calls. The counter of successes is looked up once.
#[derive(Clone)]
pub struct Calls {
    procedure: &'static str,
    all: IntCounterVec,
    succeeded: IntCounter,
    seconds: Histogram,
}

impl Calls {
    fn new(all: &IntCounterVec, seconds: &HistogramVec, procedure: &'static str) -> Self {
        let succeeded = all.with_label_values(&[procedure, "ok"]);
        Self { procedure, all: all.clone(), succeeded, seconds: seconds.with_label_values(&[procedure]) }
    }

    /// Times the call until the result is dropped, if it is one of those that are timed.
    pub fn time(&self) -> Option<Box<HistogramTimer>> {
        thread_local!(static TURN: Cell<u32> = const { Cell::new(0) });
        let turn = TURN.replace((TURN.get() + 1) % CALLS_PER_TIMING);
        (turn == 0).then(|| Box::new(self.seconds.start_timer()))
    }

    pub fn count(&self, failure: Option<Status>) {
        match failure {
            None => self.succeeded.inc(),
            Some(status) => {
                self.all.with_label_values(&[self.procedure, &format!("{status:?}").to_lowercase()]).inc();
            }
        }
    }
}

#[derive(Clone)]
pub struct DriveMetrics {
    pub journal_syncs: IntCounter,
    pub object_syncs: IntCounter,
    pub checkpoints: IntCounter,
    pub copied_bytes: IntCounter,
    pub checksum_failures: IntCounter,
    total_bytes: IntGauge,
    free_bytes: IntGauge,
    conditions: [(DriveCondition, IntGauge); 3],
}

impl DriveMetrics {
    pub fn show(&self, health: &Health) {
        self.total_bytes.set(health.total_bytes as i64);
        self.free_bytes.set(health.free_bytes as i64);
        for (condition, gauge) in &self.conditions {
            gauge.set((*condition == health.condition).into());
        }
    }
}

pub fn register<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> prometheus::Result<C> {
    registry.register(Box::new(collector.clone())).map(|()| collector)
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let counters =
            |name, help, labels| register(registry, IntCounterVec::new(Opts::new(name, help), labels)?);
        let gauges =
            |name, help, labels| register(registry, IntGaugeVec::new(Opts::new(name, help), labels)?);
        let calls = counters("fanfs_ds_calls_total", "NFSv3 calls answered.", &["procedure", "status"])?;
        let seconds =
            HistogramOpts::new("fanfs_ds_call_seconds", "Time to answer a sample of the NFSv3 calls.")
                .buckets(prometheus::exponential_buckets(25e-6, 4.0, 10)?);
        let seconds = register(registry, HistogramVec::new(seconds, &["procedure"])?)?;
        let end_questions = IntCounter::new(
            "fanfs_ds_end_questions_total",
            "Times that a READ asked the metadata server where its file ends.",
        )?;
        let redirects = IntCounter::new(
            "fanfs_ds_redirects_total",
            "Times that a writer's call asked the metadata server where its segment is now.",
        )?;
        let piped_bytes = IntCounter::new(
            "fanfs_ds_zero_copy_bytes_total",
            "Bytes sent straight from the page cache, where they were verified before.",
        )?;
        Ok(Self {
            piped_bytes: register(registry, piped_bytes)?,
            io_bytes: io_bytes(registry, "direct"),
            reads: Calls::new(&calls, &seconds, "read"),
            writes: Calls::new(&calls, &seconds, "write"),
            commits: Calls::new(&calls, &seconds, "commit"),
            redirects: register(registry, redirects)?,
            end_questions: register(registry, end_questions)?,
            engine: gauges("fanfs_ds_engine", "1 for the I/O engine in use.", &["engine"])?,
            syncs: counters(
                "fanfs_ds_syncs_total",
                "Waits for a drive to make data durable.",
                &["drive", "kind"],
            )?,
            copied_bytes: counters(
                "fanfs_ds_copied_bytes_total",
                "Bytes copied onto a drive from other objects.",
                &["drive"],
            )?,
            checksum_failures: counters(
                "fanfs_ds_checksum_failures_total",
                "Times that bytes or their checksums were wrong, missing or unreadable.",
                &["drive"],
            )?,
            drive_bytes: gauges("fanfs_ds_drive_bytes", "A drive's space.", &["drive", "kind"])?,
            drive_condition: gauges(
                "fanfs_ds_drive_condition",
                "1 for a drive's condition.",
                &["drive", "condition"],
            )?,
        })
    }

    pub fn show_engine(&self, name: &str) {
        self.engine.with_label_values(&[name]).set(1);
    }

    /// Removes a drive's metrics, so that one that the node no longer has sets off no alert.
    pub fn forget_drive(&self, path: &str) {
        for kind in ["total", "free"] {
            let _ = self.drive_bytes.remove_label_values(&[path, kind]);
        }
        for (_, condition) in CONDITIONS {
            let _ = self.drive_condition.remove_label_values(&[path, condition]);
        }
    }

    pub fn for_drive(&self, path: &str) -> DriveMetrics {
        let syncs = |kind| self.syncs.with_label_values(&[path, kind]);
        let bytes = |kind| self.drive_bytes.with_label_values(&[path, kind]);
        DriveMetrics {
            journal_syncs: syncs("journal"),
            object_syncs: syncs("object"),
            checkpoints: syncs("checkpoint"),
            copied_bytes: self.copied_bytes.with_label_values(&[path]),
            checksum_failures: self.checksum_failures.with_label_values(&[path]),
            total_bytes: bytes("total"),
            free_bytes: bytes("free"),
            conditions: CONDITIONS
                .map(|(condition, name)| (condition, self.drive_condition.with_label_values(&[path, name]))),
        }
    }
}
