//! The store's directory: the names in it, and the lock that keeps a second server out. Other names are left alone.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Fault, StoreError};

pub const DATABASE: &str = "database";
pub const GUARD: &str = "guard";
pub const BALLAST: &str = "ballast";

/// A killed server can hold its lock for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

pub struct Directory {
    pub path: PathBuf,
    /// The lock is on the directory itself, so taking it changes nothing.
    handle: File,
}

impl Directory {
    /// Creates the directory if it is missing.
    pub fn lock(path: &Path) -> Result<Self, StoreError> {
        let failed = |error| StoreError::failed(format!("open {path:?}"), error);
        create(&std::path::absolute(path).map_err(failed)?).map_err(failed)?;
        let handle = File::open(path).map_err(failed)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match handle.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(LOCK_RETRY_INTERVAL)
                }
                Err(TryLockError::WouldBlock) => return Err(StoreError::Locked(path.into())),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
            }
        }
        Ok(Self { path: path.into(), handle })
    }

    pub fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    pub fn error(&self, action: &str, fault: Fault) -> StoreError {
        explain(&self.path, action, fault)
    }
}

pub fn explain(directory: &Path, action: &str, fault: Fault) -> StoreError {
    match fault {
        Fault::Damaged(fault) => StoreError::Damaged { directory: directory.into(), fault },
        Fault::OtherFormat(version) => StoreError::OtherFormat { directory: directory.into(), version },
        other => StoreError::failed(format!("{action} {directory:?}"), other),
    }
}

/// Makes the directory and its missing parents, durably: a store that vanished would be made anew.
fn create(path: &Path) -> io::Result<()> {
    let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    if missing > 0 {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    }
    path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}
