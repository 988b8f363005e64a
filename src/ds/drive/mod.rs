//! One drive: objects as plain files or in [`bundles`], and a journal for what the files cannot say.
//!
//! A write goes to the file first and is journalled after; a truncation or removal is journalled first. Either way
//! a checkpoint that syncs the file system after copying the table needs no earlier record.
//!
//! After a failed sync the kernel has dropped pages that nobody can name, and a second sync would succeed.
//! So the first one fails the drive. It serves again after a restart, which redoes the journal and changes
//! the write verifier, so that both stable and unstable bytes are written again.

mod audit;
mod body;
mod bulk;
mod bundles;
mod changes;
mod descriptors;
mod error;
mod identity;
mod integrity;
mod intents;
mod listing;
mod objects;
mod open_files;
mod reads;
mod reattach;
mod recovery;
#[cfg(any(test, feature = "sim"))]
pub mod replicas;
mod resum;
mod space;
mod streams;
mod sums;
mod table;
#[cfg(test)]
mod tests;
mod upkeep;
mod writes;

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use fanfs_control::{ChangeLog, DriveCondition, DriveIdentity};
use fanfs_layout::{Epoch, ObjectId};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use self::bundles::Bundles;
pub use self::bundles::Bundling;
use self::descriptors::Descriptors;
pub use self::error::DriveError;
pub use self::objects::{Found, Ticket};
pub use self::recovery::{Loaded, format};
use self::space::Space;
pub use self::space::journal_bytes;
#[cfg(any(test, feature = "sim"))]
pub use self::sums::INLINE_COVERED_BYTES;
use self::sums::{INLINE_SUMS_BYTES_MAX, Packs};
use self::table::Table;
pub use self::writes::Journalling;
pub use self::writes::Persistence;
use super::clock::ClusterClock;
use super::disk::{Disk, Watched};
use super::journal::{Entry, Journal, PLAIN_RECORD_BYTES_MAX, Record, Redo, Shape};
use super::metrics::DriveMetrics;

/// How many objects' truncations, removals and syncs overlap.
const PARALLEL_OBJECTS_MAX: usize = 64;

/// How many objects enter or leave bundles at once.
const MOVES_MAX: usize = 256;
/// The room that a move takes in a snapshot, in plain records: one with its checksums, and one for its extent.
const RECORDS_PER_MOVE: usize = 2 + INLINE_SUMS_BYTES_MAX / PLAIN_RECORD_BYTES_MAX as usize;

/// What a drive gets from its server.
#[derive(Clone)]
pub struct Setting {
    /// The drive's path, for messages.
    pub path: String,
    pub descriptors_max: usize,
    /// The most entries of open objects. A small journal lowers this and the next.
    pub open_entries_max: usize,
    /// The most entries of closed objects. More cost memory, and fewer put handles out of date more often.
    pub closed_entries_max: usize,
    pub journalling: Journalling,
    pub bundling: Bundling,
    /// Is notified when the drive's condition changes.
    pub changed: Arc<Notify>,
    pub clock: Arc<ClusterClock>,
    pub metrics: DriveMetrics,
}

/// How the records that fit a snapshot are shared out.
struct TableLimits {
    open_max: usize,
    closed_max: usize,
    moves_max: usize,
}

impl TableLimits {
    fn new(shape: Shape, setting: &Setting) -> Self {
        let moves_max = MOVES_MAX.min(shape.snapshot_records_max() / 8 / RECORDS_PER_MOVE);
        // The floor, the bundles' end and the unfinished steps have records too.
        let entries_max =
            shape.snapshot_records_max() - 2 - PARALLEL_OBJECTS_MAX - moves_max * RECORDS_PER_MOVE;
        let closed_max = setting.closed_entries_max.min(entries_max / 4);
        Self { open_max: setting.open_entries_max.min(entries_max - closed_max), closed_max, moves_max }
    }
}

enum Failure {
    /// The disk hangs. This ends if it answers again.
    Hang,
    Lasting(String),
}

pub struct Health {
    pub condition: DriveCondition,
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub is_saturated: bool,
    pub is_slow: bool,
}

pub struct Drive<D: Disk> {
    disk: Watched<D>,
    identity: DriveIdentity,
    setting: Setting,
    limits: TableLimits,
    journal: Journal<Watched<D>>,
    packs: Packs<Watched<D>>,
    bundles: Bundles<Watched<D>>,
    /// The objects' entries. Records are appended under this lock, so the journal has them in the table's order.
    table: Mutex<Table>,
    descriptors: Mutex<Descriptors<D::File>>,
    changes: Mutex<ChangeLog>,
    space: Mutex<Space>,
    failure: OnceLock<Failure>,
    intents: Semaphore,
    checkpointing: tokio::sync::Mutex<()>,
    checkpoint_wanted: Notify,
}

impl<D: Disk> Drive<D> {
    pub fn identity(&self) -> DriveIdentity {
        self.identity
    }

    pub fn metrics(&self) -> &DriveMetrics {
        &self.setting.metrics
    }

    pub fn path(&self) -> &str {
        &self.setting.path
    }

    pub fn newest_epoch(&self) -> Epoch {
        self.table.lock().newest_epoch()
    }

    pub fn newest_object(&self) -> Option<ObjectId> {
        self.table.lock().newest_object()
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(|failure| match failure {
            Failure::Hang => "its disk does not answer",
            Failure::Lasting(reason) => reason.as_str(),
        })
    }

    pub fn health(&self) -> Health {
        let is_saturated = self.table.lock().open_count() >= self.limits.open_max;
        let space = self.space.lock();
        let (condition, free_bytes) = match self.failure() {
            Some(_) => (DriveCondition::Failed, 0),
            None if space.is_full() => (DriveCondition::Full, 0),
            None => (DriveCondition::Healthy, space.free_bytes),
        };
        Health {
            condition,
            total_bytes: space.total_bytes,
            free_bytes,
            is_saturated,
            is_slow: self.disk.is_slow(),
        }
    }

    fn fail(&self, what: &str, cause: impl Display) -> DriveError {
        self.stop_serving(Failure::Lasting(format!("{what}: {cause}")))
    }

    fn stop_serving(&self, failure: Failure) -> DriveError {
        let until = match failure {
            Failure::Hang => "for now",
            Failure::Lasting(_) => "until this server is restarted",
        };
        if self.failure.set(failure).is_ok() {
            let (path, reason) = (&self.setting.path, self.failure().unwrap_or_default());
            tracing::error!("drive {path:?} serves nothing {until}: {reason}");
            self.journal.close();
            self.disk.give_up();
            self.setting.changed.notify_one();
        }
        DriveError::Failed
    }

    fn check_working(&self) -> Result<(), DriveError> {
        self.failure().map_or(Ok(()), |_| Err(DriveError::Failed))
    }

    /// Changes an entry and queues its record. The caller holds the object's lock.
    fn record(&self, object: ObjectId, redo: Redo, change: impl FnOnce(&mut Entry)) {
        let mut table = self.table.lock();
        let entry = table.update(object, change);
        match &redo {
            Redo::Truncate { .. } | Redo::Unbundle { .. } => table.begin(object, redo.clone()),
            Redo::Bundle { extent, inline, .. } => {
                table.extend_bundles(extent.end());
                // A checkpoint syncs the data before its snapshot carries this step.
                table.begin(
                    object,
                    Redo::Bundle { extent: *extent, inline: inline.clone(), data: Bytes::new() },
                );
            }
            Redo::Remove => {
                table.begin(object, Redo::Remove);
                table.set_inline_sums(object, Bytes::new());
                table.trust(object);
            }
            Redo::Synced => table.finish(object),
            Redo::Nothing | Redo::Write { .. } => {}
        }
        self.journal.append(&Record::Object { object, entry, redo });
        if table.closed_count() > self.limits.closed_max {
            table.shrink(self.limits.closed_max / 2);
            self.journal.append(&Record::Floor(table.floor()));
        }
    }

    fn change_space(&self, change: impl FnOnce(&mut Space)) {
        let mut space = self.space.lock();
        let was_full = space.is_full();
        change(&mut space);
        let is_full = space.is_full();
        drop(space);
        if is_full != was_full {
            let path = &self.setting.path;
            if is_full {
                tracing::warn!("drive {path:?} is full");
            } else {
                tracing::info!("drive {path:?} has room again");
            }
            self.setting.changed.notify_one();
        }
    }

    fn look_at_space(&self) -> Result<(), DriveError> {
        let disk = self.disk.space().map_err(|error| self.fail("cannot read its free space", error))?;
        self.change_space(|space| space.observe(disk));
        Ok(())
    }
}
