//! Why a store did not open, or stopped. Each message is complete, for the operator.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::FORMAT_VERSION;

fn remedy(version: u32) -> &'static str {
    if version > FORMAT_VERSION {
        return "run a newer fanfs";
    }
    "that format was never released: copy the files out with the fanfs that wrote them"
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error(
        "the metadata store {0:?} is in use by another server; stop that one or choose another directory"
    )]
    Locked(PathBuf),
    #[error(
        "the metadata store {directory:?} has format version {version}, and this fanfs reads \
         version {FORMAT_VERSION}; {}", remedy(*.version)
    )]
    OtherFormat { directory: PathBuf, version: u32 },
    #[error(
        "the metadata store {directory:?} is damaged: {fault}; move it aside and run `fanfs recover`, or restore a backup"
    )]
    Damaged { directory: PathBuf, fault: String },
    #[error("another metadata server has taken over the store")]
    Fenced,
    #[error("{holder:?} is active on the metadata store; stop every metadata server first")]
    Leased { holder: String },
    #[error("the database has not answered for {} s", .0.as_secs())]
    CutOff(Duration),
    #[error("the metadata store is closed")]
    Closed,
    #[error(
        "the database has format version {version}, and this fanfs reads version {FORMAT_VERSION}; {}",
        remedy(*.version)
    )]
    OtherDatabase { version: u32 },
    #[error(
        "the database has lost changes that it had acknowledged, as after a failover to an asynchronous \
         replica; to go on without them, run `fanfs backup --offline` and restore that into a new database"
    )]
    Behind,
    #[error("`fanfs restore` or `fanfs recover` did not finish with the metadata store; run it again")]
    HalfRestored,
    #[error("another backup has begun, or the metadata changed faster than it was read")]
    ExportDropped,
    #[error("the copy has fallen too far behind the store")]
    CopyBehind,
    #[error(
        "its store has format version {version}, and this fanfs reads version {FORMAT_VERSION}; {}",
        remedy(*.version)
    )]
    OtherRows { version: u32 },
    #[error("the metadata store was given a {what} of {bytes} bytes; the limit is {bytes_max}")]
    TooLarge { what: &'static str, bytes: usize, bytes_max: usize },
    #[error("the metadata store could not {action}: {cause}")]
    Failed { action: String, cause: Arc<dyn Error + Send + Sync> },
}

impl StoreError {
    pub(super) fn failed(action: impl Into<String>, cause: impl Error + Send + Sync + 'static) -> Self {
        Self::Failed { action: action.into(), cause: Arc::new(cause) }
    }
}
