//! Buckets and imported directories: the storage behind the drives.
//!
//! `bucket` and `directory` reach them, and `scan` lists them. `archive` is the format of what fanfs stores in buckets.
//!
//! Every call ends within a bounded time, and fails with a [`RemoteFault`] that says whether waiting can help.

mod archive;
mod bucket;
mod credentials;
mod directory;
#[cfg(test)]
mod fuzz;
#[cfg(any(test, feature = "sim"))]
pub mod memory;
pub mod scan;
mod storage_class;

use std::time::Duration;

use fanfs_control::RemoteFault;

pub use self::archive::{Archive, FRAME_BYTES};
pub use self::bucket::{Buckets, Prefix, bucket_fault, stamp_of_object};
pub use self::directory::Directories;

const TIMEOUT: Duration = Duration::from_secs(30);
const BYTES_PER_SECOND_MIN: u64 = 256 << 10;

pub struct Remotes {
    pub buckets: Buckets,
    pub directories: Directories,
}

impl Remotes {
    pub fn new(buckets: Buckets) -> Self {
        Self { buckets, directories: Directories::default() }
    }
}

/// Gives up on a request that takes longer than one which carries `bytes` should.
pub async fn in_time<T>(
    bytes: u64,
    request: impl Future<Output = Result<T, RemoteFault>>,
) -> Result<T, RemoteFault> {
    let limit = TIMEOUT + Duration::from_secs(bytes / BYTES_PER_SECOND_MIN);
    let answer = tokio::time::timeout(limit, request).await;
    answer.unwrap_or_else(|_| Err(RemoteFault::away(format!("no answer within {} s", limit.as_secs()))))
}

/// Runs a command's request to a bucket, [`in_time`] and with the fault in words.
pub async fn request<T>(
    bytes: u64,
    request: impl Future<Output = object_store::Result<T>>,
) -> anyhow::Result<T> {
    Ok(in_time(bytes, async { request.await.map_err(bucket_fault) }).await?)
}
