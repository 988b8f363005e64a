//! Buckets and imported folders: the storage behind the drives.
//!
//! `bucket` and `folder` reach them, and `stamp` tells whether an imported file is still the same. `archive`
//! is the format of what fanfs stores in buckets, and `acl` converts the ACLs of other file systems.
//!
//! Every call ends within a bounded time, and fails with a [`RemoteFault`] that says whether waiting can help.

pub mod acl;
mod archive;
mod bucket;
mod credentials;
mod folder;
#[cfg(test)]
pub mod memory;
pub mod scan;
mod stamp;
mod storage_class;

use std::fmt::{self, Display};
use std::time::Duration;

pub use self::archive::{Archive, FRAME_BYTES};
pub use self::bucket::{Buckets, Prefix};
pub use self::folder::Folders;
pub use self::stamp::Witness;
use crate::control::RemoteFault;

/// Reasons quote other servers, which may say a lot.
const REASON_CHARACTERS_MAX: usize = 500;
const PATIENCE: Duration = Duration::from_secs(30);
const BYTES_PER_SECOND_MIN: u64 = 256 << 10;

pub struct Remotes {
    pub buckets: Buckets,
    pub folders: Folders,
}

impl Remotes {
    pub fn new(buckets: Buckets) -> Self {
        Self { buckets, folders: Folders::default() }
    }
}

/// Gives up on a request that takes longer than one which carries `bytes` should.
pub async fn in_time<T>(
    bytes: u64,
    request: impl Future<Output = Result<T, RemoteFault>>,
) -> Result<T, RemoteFault> {
    let limit = PATIENCE + Duration::from_secs(bytes / BYTES_PER_SECOND_MIN);
    let answer = tokio::time::timeout(limit, request).await;
    answer.unwrap_or_else(|_| Err(RemoteFault::away(format!("no answer within {} s", limit.as_secs()))))
}

/// A command's request to a bucket, [`in_time`] and with the fault in words.
pub async fn request<T>(
    bytes: u64,
    request: impl Future<Output = object_store::Result<T>>,
) -> anyhow::Result<T> {
    Ok(in_time(bytes, async { request.await.map_err(RemoteFault::from) }).await?)
}

impl RemoteFault {
    pub fn bad(reason: impl Display) -> Self {
        Self::Bad { reason: one_line(reason) }
    }

    pub fn away(reason: impl Display) -> Self {
        Self::Away { reason: one_line(reason) }
    }

    pub fn refused(reason: impl Display) -> Self {
        Self::Refused { reason: one_line(reason) }
    }

    /// Says what the fault is about.
    pub fn of(self, subject: impl Display) -> Self {
        match self {
            Self::Bad { reason } => Self::bad(format!("{subject}: {reason}")),
            Self::Away { reason } => Self::away(format!("{subject}: {reason}")),
            Self::Refused { reason } => Self::refused(format!("{subject}: {reason}")),
        }
    }
}

impl Display for RemoteFault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Bad { reason } | Self::Away { reason } | Self::Refused { reason }) = self;
        out.write_str(reason)
    }
}

impl std::error::Error for RemoteFault {}

fn one_line(reason: impl Display) -> String {
    let printable = |character: char| if character.is_control() { ' ' } else { character };
    reason.to_string().chars().take(REASON_CHARACTERS_MAX).map(printable).collect()
}
