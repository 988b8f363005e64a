//! Giving a segment a private copy of an object that is shared or has a remote copy.
//!
//! The copy is made in the background, on the same drives if they will do. It is recorded first, as an object
//! without references, which the mover deletes after a crash. Once it is durable, one commit moves the
//! segment over. Until then nothing has changed.

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::{FileId, SegmentIndex};
use fanfs_rt::rng::HashMap;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Objects;
use super::replicas::serving_replicas;
use super::segments::segment;
use crate::cluster::{Spot, Zone};
use crate::error::FsError;
use crate::queue::Queue;
use crate::schema::{Object, Phase, Replica, ReplicaState};

/// The most copies that run and failures that wait to be reported.
const COPIES_MAX: usize = 64;

/// How long a failure waits, which is longer than a client backs off after NFS4ERR_DELAY.
const FAILURE_KEPT: Duration = Duration::from_secs(20);

/// A copy that has been recorded, and whose replicas are to be filled.
pub struct PrivateCopy {
    pub original: Arc<Object>,
    pub copy: Object,
}

enum Progress {
    Running,
    Failed(FsError, Instant),
}

#[derive(Default)]
pub struct PrivateCopies {
    by_segment: Mutex<HashMap<Spot, Progress>>,
    queue: Queue<PrivateCopy>,
}

impl PrivateCopies {
    /// Gives the copies to make, as they come.
    pub fn jobs(&self) -> BoxStream<'_, PrivateCopy> {
        self.queue.stream()
    }

    /// Says whether a copy of the segment may begin, or reports why the last one failed.
    fn may_begin(&self, spot: Spot, now: Instant) -> Result<bool, FsError> {
        let mut copies = self.by_segment.lock();
        copies.retain(|_, progress| !matches!(progress, Progress::Failed(_, at) if now > *at + FAILURE_KEPT));
        match copies.get(&spot) {
            Some(&Progress::Failed(error, _)) => {
                copies.remove(&spot);
                Err(error)
            }
            running => Ok(running.is_none() && copies.len() < COPIES_MAX),
        }
    }

    /// Ends a copy that has been adopted or has failed.
    pub fn finish(&self, job: &PrivateCopy, outcome: Result<(), FsError>, now: Instant) {
        let mut copies = self.by_segment.lock();
        match outcome {
            // A drive that has filled meanwhile says nothing about the others, and the next try chooses anew.
            Ok(()) | Err(FsError::Wait | FsError::NoSpace) => copies.remove(&job.copy.spot()),
            Err(error) => copies.insert(job.copy.spot(), Progress::Failed(error, now)),
        };
    }
}

impl Objects<'_, '_> {
    /// Sets a copy going unless there is one, or reports why the last one failed.
    pub(super) fn begin_private_copy(
        &mut self,
        file: FileId,
        index: SegmentIndex,
        original: &Arc<Object>,
    ) -> Result<(), FsError> {
        let (inode, spot, ongoing) = (self.txn.inode_for_update(file)?, (file, index), self.ongoing);
        if !ongoing.private_copies.may_begin(spot, self.txn.now())? {
            return Ok(());
        }
        let mut drives = serving_replicas(original, &self.cluster);
        if drives.is_empty() && !self.may_read_remote(original) {
            return self.recover(original.id);
        }
        let (wanted, bytes, space, placer) = (
            &inode.file()?.placement,
            original.copy_bytes_max(),
            self.cluster.space(),
            self.cluster.placer(),
        );
        drives.retain(|&drive| {
            self.cluster.takes_data(drive)
                && space.has_room_for(drive, bytes)
                && self.cluster.lies_in(drive, Zone::for_writing(&wanted.destination))
        });
        let mut drives =
            placer.place_chain(placer.chain_among(drives, wanted.copies), wanted, spot, bytes)?;
        drives.retain(|&drive| space.has_room_for(drive, bytes));
        if drives.len() < wanted.min_copies as usize {
            return Err(FsError::NoSpace);
        }
        for &drive in &drives {
            space.promise(self.txn, drive, original.allocated_bytes);
        }
        let mut copy = Object {
            phase: Phase::Sealed,
            length: original.length,
            allocated_bytes: original.allocated_bytes,
            digest: original.digest,
            replicas: drives.into_iter().map(|drive| Replica::new(drive, ReplicaState::Arriving)).collect(),
            ..self.new_object(&inode, index)?
        };
        copy.cache_requests
            .0
            .extend(original.cache_requests.iter().filter(|request| request.expiry().is_some()).cloned());
        self.store(copy.clone())?;
        let job = PrivateCopy { original: original.clone(), copy };
        self.txn.on_commit(move || {
            ongoing.claims.claim_urgently(job.copy.id);
            ongoing.private_copies.by_segment.lock().insert(spot, Progress::Running);
            ongoing.private_copies.queue.push(job);
        });
        Ok(())
    }

    /// Moves the segment over to its copy, which is whole. The error is `Wait` if the segment has changed meanwhile.
    pub fn adopt_private_copy(&mut self, job: &PrivateCopy) -> Result<(), FsError> {
        let (file, index) = job.copy.spot();
        let inode = self.txn.find_inode(file)?.ok_or(FsError::Wait)?;
        let segment = segment(self.txn, &inode, index)?
            .filter(|it| it.object.is_unchanged_since(&job.original))
            .ok_or(FsError::Wait)?;
        let mut copy = Object::clone(&*self.for_update(job.copy.id)?);
        // Nobody may write to the copy while the file's old handles still read the original.
        copy.fences.0.extend(self.let_go(file, &segment)?);
        self.attach(file, index, copy)
    }
}
