//! Latency in bounded memory, and the CPU time of processes.

use std::time::Duration;

use anyhow::Context;
use hdrhistogram::Histogram;

/// The precision of the latency histogram. It keeps a quantile within 1%.
const SIGNIFICANT_DIGITS: u8 = 2;
/// The unit of times in `/proc`, whatever the kernel's own tick.
const PROC_TICK: Duration = Duration::from_millis(10);

/// A histogram of latencies, in nanoseconds.
pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(u64::MAX, SIGNIFICANT_DIGITS).expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration) {
        self.0.saturating_record(u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX));
    }

    /// The latency that `per_mille` of the operations did not exceed; zero if there were none.
    pub fn quantile(&self, per_mille: u64) -> Duration {
        Duration::from_nanos(self.0.lowest_equivalent(self.0.value_at_quantile(per_mille as f64 / 1000.0)))
    }
}

/// The user and system CPU time that all threads of `processes` have used so far.
pub fn cpu_time(processes: &[u32]) -> anyhow::Result<Duration> {
    let of = |process| {
        let path = format!("/proc/{process}/stat");
        let stat = std::fs::read(&path).with_context(|| format!("cannot read {path}"))?;
        parse_cpu_time(&String::from_utf8_lossy(&stat)).with_context(|| format!("{path} is malformed"))
    };
    processes.iter().map(of).sum()
}

/// Adds up `utime` and `stime`, the 12th and 13th fields after the command, which may hold any character.
fn parse_cpu_time(stat: &str) -> Option<Duration> {
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    let mut time = || Some(PROC_TICK * fields.next()?.parse::<u32>().ok()?);
    Some(time()? + time()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_two_percent() {
        for step in [Duration::from_nanos(1), Duration::from_micros(37), Duration::from_secs(1)] {
            let mut latencies = Latencies::default();
            for steps in 1..=1000 {
                latencies.record(step * steps);
            }
            for percent in [1, 50, 99, 100] {
                let ratio = latencies.quantile((percent * 10).into()).div_duration_f64(step * percent * 10);
                assert!((0.98..=1.0).contains(&ratio), "p{percent} in steps of {step:?}: {ratio}");
            }
        }
    }

    #[test]
    fn extreme_latencies_fit() {
        let mut latencies = Latencies::default();
        assert_eq!(latencies.quantile(500), Duration::ZERO);
        latencies.record(Duration::ZERO);
        latencies.record(Duration::MAX);
        assert_eq!(latencies.quantile(500), Duration::ZERO);
        assert!(latencies.quantile(990) > Duration::from_secs(1 << 33));
    }

    #[test]
    fn cpu_time_is_found_after_an_odd_command_name() {
        let stat = "12 (a) b (c) S 1 12 12 0 -1 4194560 100 0 0 0 250 31 7 7 20 0 3 0";
        assert_eq!(parse_cpu_time(stat), Some(Duration::from_millis(2810)));
        assert_eq!(parse_cpu_time("12 (a) S 1"), None);
    }
}
