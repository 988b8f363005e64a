//! The store's Prometheus metrics.

use prometheus::{Histogram, HistogramOpts, IntCounter, Registry, exponential_buckets};

use super::StoreError;

#[derive(Clone)]
pub struct Metrics {
    pub commits: IntCounter,
    pub commit_changes: Histogram,
    pub commit_seconds: Histogram,
    pub cache_hits: IntCounter,
    pub cache_misses: IntCounter,
}

impl Metrics {
    pub fn register(registry: &Registry) -> Result<Self, StoreError> {
        Self::build(registry).map_err(|error| StoreError::failed("register its metrics", error))
    }

    fn build(registry: &Registry) -> prometheus::Result<Self> {
        let counter = |name: &str, help: &str| {
            let counter = IntCounter::new(name, help)?;
            registry.register(Box::new(counter.clone())).map(|()| counter)
        };
        let histogram = |name: &str, help: &str, smallest| {
            let buckets = exponential_buckets(smallest, 2.0, 16)?;
            let histogram = Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets))?;
            registry.register(Box::new(histogram.clone())).map(|()| histogram)
        };
        Ok(Self {
            commits: counter("fanfs_store_commits_total", "Durable commits to the metadata store.")?,
            commit_changes: histogram("fanfs_store_commit_changes", "Keys changed by one commit.", 1.0)?,
            commit_seconds: histogram(
                "fanfs_store_commit_seconds",
                "Time to make one commit durable.",
                0.000_05,
            )?,
            cache_hits: counter("fanfs_store_cache_hits_total", "Point reads answered from memory.")?,
            cache_misses: counter("fanfs_store_cache_misses_total", "Point reads that went to the engine.")?,
        })
    }
}
