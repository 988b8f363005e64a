//! Requests and bytes, by the kind of source. Names of buckets and directories would be labels without a bound.

use fanfs_control::{Location, Original, RemoteFault, Source};
use prometheus::{IntCounterVec, Opts, Registry};

use crate::metrics::register;

/// The kind of a request, with the bytes of the object that it carries.
#[derive(Clone, Copy)]
pub enum Request {
    Read(u64),
    Write(u64),
    Check,
    Erase,
}

pub struct Metrics {
    requests: IntCounterVec,
    bytes: IntCounterVec,
}

impl Metrics {
    pub fn new(registry: &Registry) -> prometheus::Result<Self> {
        let counters =
            |name, help, labels| register(registry, IntCounterVec::new(Opts::new(name, help), labels)?);
        Ok(Self {
            requests: counters(
                "fanfs_ds_remote_requests_total",
                "Requests to buckets and imported sources.",
                &["kind", "op", "outcome"],
            )?,
            bytes: counters(
                "fanfs_ds_remote_bytes_total",
                "Bytes read from or written to buckets and imported sources.",
                &["kind", "op"],
            )?,
        })
    }

    pub fn count(&self, location: &Location, request: Request, fault: Option<&RemoteFault>) {
        let kind = match location {
            Location::Archived { .. } => "bucket",
            Location::Imported(Original { source: Source::Prefix(_), .. }) => "prefix",
            Location::Imported(Original { source: Source::Directory(_), .. }) => "folder",
        };
        let (op, bytes) = match request {
            Request::Read(bytes) => ("read", bytes),
            Request::Write(bytes) => ("write", bytes),
            Request::Check => ("check", 0),
            Request::Erase => ("erase", 0),
        };
        let outcome = match fault {
            None => "ok",
            Some(RemoteFault::Bad { .. }) => "bad",
            Some(RemoteFault::Away { .. }) => "away",
            Some(RemoteFault::Refused { .. }) => "refused",
        };
        self.requests.with_label_values(&[kind, op, outcome]).inc();
        if fault.is_none() && bytes > 0 {
            self.bytes.with_label_values(&[kind, op]).inc_by(bytes);
        }
    }
}
