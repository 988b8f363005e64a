//! The metrics that every call changes. Each thread counts by itself, and a scrape adds the counts up, since threads
//! that shared a counter would wait for its cache line at every operation.

use std::sync::Arc;
use std::time::Duration;

use fanfs_xdr::nfs4::{Opcode, Status};
use prometheus::core::{Collector, Desc};
use prometheus::local::LocalHistogram;
use prometheus::proto::MetricFamily;
use prometheus::{Histogram, HistogramOpts, IntCounterVec, Opts};

use crate::sharded::Sharded;

const OPCODES: usize = Opcode::RemoveXattr as usize + 1;

/// What one thread has counted since the last scrape.
struct Counts {
    /// The successes, by opcode.
    successes: [u64; OPCODES],
    seconds: LocalHistogram,
}

#[derive(Clone)]
pub struct CallMetrics {
    operations: IntCounterVec,
    seconds: Histogram,
    counts: Arc<Sharded<Counts>>,
}

impl CallMetrics {
    pub(super) fn new() -> prometheus::Result<Self> {
        let operations = Opts::new("fanfs_mds_operations_total", "NFSv4 operations, by outcome");
        let seconds = HistogramOpts::new("fanfs_mds_compound_seconds", "Time to answer a COMPOUND")
            .buckets(prometheus::exponential_buckets(25e-6, 4.0, 10)?);
        let (operations, seconds) =
            (IntCounterVec::new(operations, &["op", "status"])?, Histogram::with_opts(seconds)?);
        let counts = Arc::new(Sharded::new(|| Counts { successes: [0; OPCODES], seconds: seconds.local() }));
        Ok(Self { operations, seconds, counts })
    }

    /// Counts the operations of one COMPOUND. The last has ended with `status`, and the others have succeeded.
    pub fn count(&self, opcodes: &[Opcode], status: Status) {
        let mut succeeded = opcodes;
        if let Some((&last, others)) = opcodes.split_last().filter(|_| status != Status::Ok) {
            self.add(last, status, 1);
            succeeded = others;
        }
        let successes = &mut self.counts.of_this_thread().successes;
        for &opcode in succeeded {
            if let Some(count) = successes.get_mut(opcode as usize) {
                *count += 1;
            }
        }
    }

    pub fn time_compound(&self, took: Duration) {
        self.counts.of_this_thread().seconds.observe(took.as_secs_f64());
    }

    pub fn compound_count(&self) -> u64 {
        self.flush();
        self.seconds.get_sample_count()
    }

    fn add(&self, opcode: Opcode, status: Status, count: u64) {
        self.operations.with_label_values(&[format!("{opcode:?}"), format!("{status:?}")]).inc_by(count);
    }

    fn flush(&self) {
        let mut sums = [0; OPCODES];
        for mut counts in self.counts.each() {
            counts.seconds.flush();
            for (sum, count) in sums.iter_mut().zip(&mut counts.successes) {
                *sum += std::mem::take(count);
            }
        }
        for (number, sum) in (0..).zip(sums) {
            if let Some(opcode) = Opcode::from_number(number).filter(|_| sum > 0) {
                self.add(opcode, Status::Ok, sum);
            }
        }
    }
}

impl Collector for CallMetrics {
    fn desc(&self) -> Vec<&Desc> {
        [self.operations.desc(), self.seconds.desc()].concat()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        self.flush();
        [self.operations.collect(), self.seconds.collect()].concat()
    }
}

#[cfg(test)]
mod tests {
    use prometheus::TextEncoder;

    use super::*;

    #[test]
    fn a_scrape_shows_what_every_thread_has_counted() {
        let metrics = CallMetrics::new().unwrap();
        std::thread::scope(|threads| {
            for status in [Status::Ok, Status::Ok, Status::NoEnt] {
                let metrics = &metrics;
                threads.spawn(move || {
                    metrics.count(&[Opcode::PutFh, Opcode::Lookup], status);
                    metrics.time_compound(Duration::ZERO);
                });
            }
        });
        for _ in 0..2 {
            let text = TextEncoder::new().encode_to_string(&metrics.collect()).unwrap();
            for line in [
                r#"{op="PutFh",status="Ok"} 3"#,
                r#"{op="Lookup",status="Ok"} 2"#,
                r#"{op="Lookup",status="NoEnt"} 1"#,
                "seconds_count 3",
            ] {
                assert!(text.contains(line), "{text}");
            }
        }
    }
}
