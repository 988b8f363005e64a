//! Files' bytes, as the metadata server sees them: segments, their objects, and the handles to those.
//!
//! A segment's object is open from the commit that first grants writing until it is sealed. While it is, the head of
//! its chain is the authority on its length and on when it was last written. Every other change is an intent, and no
//! handle is given out for a replica that has yet to answer one.
//!
//! [`replicas`] is the state machine of one object, and does no I/O. [`Objects`] applies it within a transaction, and
//! keeps the file's totals in step. The [`indexes`] follow from the objects that a transaction has changed.

mod activity;
mod adopt;
mod caching;
mod claims;
mod dependents;
mod goal;
mod grant;
mod indexes;
mod outages;
mod priority;
mod private_copies;
mod recovery;
mod remote;
mod remotes;
mod replicas;
mod resize;
mod seal;
mod segments;
mod sharing;
#[cfg(test)]
mod tests;
mod transfer;
mod update;
mod watches;
mod writing;

use fanfs_layout::{FileId, ObjectId};
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

pub use self::activity::{Activities, Moment};
pub use self::caching::{Coverage, meets_request, stage, unmet_requests, unrequested_copies, zone_of};
pub use self::claims::{Claims, JOBS_MAX};
pub use self::dependents::{dependents, dependents_of_file, index_older_dependents, source_usage};
pub use self::goal::Goal;
pub use self::grant::{Access, Grant, Room, Route};
pub use self::indexes::{
    backlog, drive_usage, objects_after, objects_on, update_indexes, work_items, work_totals,
};
pub use self::outages::{Mount, Outage, imported_directory};
pub use self::priority::{has_durable_copies, one_per_domain, priority_of};
pub use self::private_copies::{PrivateCopies, PrivateCopy};
pub use self::remotes::Remotes;
pub use self::replicas::{is_lost, serving_replicas};
pub use self::resize::note_written;
pub use self::seal::is_answered;
pub use self::segments::{Segment, is_with_its_maker, segment, segments, segments_between, stored_within};
pub use self::transfer::{Piece, Transfer};
pub use self::watches::{Cursors, Known, UNWATCHED_SEGMENTS_MAX, Watches};
use crate::cluster::{Cluster, ClusterView};
use crate::error::FsError;
use crate::schema::{Fence, SegmentRow};
use crate::txn::Txn;

/// What is under way on objects. None of it is stored.
pub struct Ongoing {
    activities: Activities,
    claims: Claims,
    private_copies: PrivateCopies,
    remotes: Mutex<Remotes>,
    watches: Watches,
}

impl Ongoing {
    /// Begins a term. After a restart, every file in `unsealed` counts as just written.
    pub fn new(unsealed: Vec<FileId>, remotes: Remotes, now: Instant) -> Self {
        Self {
            activities: Activities::recovered(unsealed, now),
            claims: Claims::default(),
            private_copies: PrivateCopies::default(),
            remotes: remotes.into(),
            watches: Watches::default(),
        }
    }

    pub fn activities(&self) -> &Activities {
        &self.activities
    }

    pub fn watches(&self) -> &Watches {
        &self.watches
    }

    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    pub fn private_copies(&self) -> &PrivateCopies {
        &self.private_copies
    }

    /// Locks what is known of buckets and sources. No lock of a transaction may be taken under this one.
    pub fn remotes(&self) -> MutexGuard<'_, Remotes> {
        self.remotes.lock()
    }
}

/// Whatever needs objects as they were, although their files go on changing.
pub trait Retention: Sync {
    /// Says whether the segment's present object must be kept as it is.
    fn needs(&self, txn: &mut Txn, segment: &SegmentRow) -> Result<bool, FsError>;
}

/// The objects, within one transaction.
pub struct Objects<'t, 'a> {
    txn: &'t mut Txn<'a>,
    cluster: ClusterView<'a>,
    ongoing: &'a Ongoing,
    retention: &'a dyn Retention,
}

impl<'t, 'a> Objects<'t, 'a> {
    pub fn new(
        txn: &'t mut Txn<'a>,
        cluster: &'a Cluster,
        ongoing: &'a Ongoing,
        retention: &'a dyn Retention,
    ) -> Self {
        Self { cluster: cluster.view_at(txn.now()), txn, ongoing, retention }
    }

    fn await_fences(&mut self, fences: &[Fence]) -> Result<(), FsError> {
        self.cluster.await_fences(self.txn, fences)
    }

    /// Has the mover repair an object for which a writer waits.
    fn hurry(&mut self, object: ObjectId) -> FsError {
        let claims = &self.ongoing.claims;
        self.txn.on_commit(move || claims.hurry(object));
        self.txn.commit_then_retry()
    }

    fn wake_mover(&mut self) {
        let claims = &self.ongoing.claims;
        self.txn.on_commit(|| claims.wake_mover());
    }
}
