//! Giving a segment a private copy of an object that is shared or has a remote copy.
//!
//! The copy is made in the background, on the same drives if they will do. It is recorded first, as an object
//! without references, which the mover deletes after a crash. Once it is durable, one commit moves the
//! segment over. Until then nothing has changed.

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::{FileId, SegmentIndex};
use fanfs_rt::rng::HashMap;
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Object, Phase, Replica, Segment, Standing};
use crate::MetadataServer;
use crate::cluster::Zone;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

/// Copies that run, and failures that wait to be reported.
const COPIES_MAX: usize = 64;
/// Longer than a client backs off after NFS4ERR_DELAY.
const FAILURE_KEPT: Duration = Duration::from_secs(20);

struct Job {
    original: Object,
    copy: Object,
}

enum Progress {
    Running,
    Failed(FsError, Instant),
}

#[derive(Default)]
pub struct PrivateCopies {
    by_segment: HashMap<(FileId, SegmentIndex), Progress>,
    queue: Vec<Job>,
    queued: Arc<Notify>,
}

impl Core {
    /// Sets a copy going unless there is one, or reports why the last one failed.
    pub(super) fn begin_private_copy(&mut self, inode: &Inode, segment: Segment) -> Result<(), FsError> {
        let (place, original, now) = ((inode.id, segment.index), segment.object, self.now);
        let copies = &mut self.private_copies.by_segment;
        copies.retain(|_, progress| !matches!(progress, Progress::Failed(_, at) if now > *at + FAILURE_KEPT));
        match copies.get(&place) {
            Some(&Progress::Failed(error, _)) => {
                copies.remove(&place);
                return Err(error);
            }
            None if copies.len() < COPIES_MAX => {}
            _ => return Ok(()),
        }
        let mut drives = self.serving_copies(&original);
        if drives.is_empty() && !self.may_read_remote(&original) {
            return self.recover(original);
        }
        let (wanted, bytes) = (&inode.file()?.placement, original.copy_bytes_max());
        drives.retain(|&drive| {
            self.cluster.takes_data(drive, now)
                && self.cluster.has_room_for(drive, bytes)
                && self.cluster.lies_in(drive, Zone::for_writing(&wanted.destination))
        });
        let drives = self.cluster.chain_among(drives, wanted.copies, now);
        let mut drives = self.cluster.place_chain(drives, wanted, place, bytes, now)?;
        drives.retain(|&drive| self.cluster.has_room_for(drive, bytes));
        if drives.len() < wanted.min_copies as usize {
            return Err(FsError::NoSpace);
        }
        drives.iter().for_each(|&drive| self.cluster.promise(drive, original.allocated_bytes));
        let mut copy = Object {
            phase: Phase::Sealed,
            length: original.length,
            allocated_bytes: original.allocated_bytes,
            digest: original.digest,
            replicas: drives.into_iter().map(|drive| Replica::new(drive, Standing::Arriving)).collect(),
            ..self.new_object(inode, segment.index)?
        };
        copy.wishes.0.extend(original.wishes.iter().filter(|wish| wish.expiry().is_some()).cloned());
        self.put_object(&mut copy)?;
        // The job cannot be undone, so neither may the choice of its object's id.
        self.tables.keep();
        self.mover.claim_urgently(copy.id);
        self.private_copies.by_segment.insert(place, Progress::Running);
        self.private_copies.queue.push(Job { original, copy });
        self.private_copies.queued.notify_one();
        Ok(())
    }

    fn adopt_copy(&mut self, job: &Job) -> Result<(), FsError> {
        let mut copy = self.tables.referenced_object(job.copy.id)?;
        let mut inode = self.surviving(copy.home.file)?.ok_or(FsError::Wait)?;
        let segment = self.tables.segment(&inode, copy.home.segment)?;
        let segment =
            segment.filter(|it| it.object.is_unchanged_since(&job.original)).ok_or(FsError::Wait)?;
        // Nobody may write to the copy while the file's old handles still read the original.
        copy.fences.0.extend(self.let_go(&mut inode, &segment)?);
        self.attach(&mut inode, segment.index, &mut copy)?;
        self.tables.put_inode(&inode);
        Ok(())
    }

    fn end_private_copy(&mut self, job: &Job, copied: Result<(), FsError>) -> Result<(), FsError> {
        let place = (job.copy.home.file, job.copy.home.segment);
        self.private_copies.by_segment.remove(&place);
        self.mover.release(job.copy.id);
        self.note_progress();
        let Err(error) = copied.and_then(|()| self.adopt_copy(job)) else { return Ok(()) };
        self.tables.undo();
        // A drive that has filled meanwhile says nothing about the others, and the next try chooses anew.
        if !matches!(error, FsError::Wait | FsError::NoSpace) {
            self.private_copies.by_segment.insert(place, Progress::Failed(error, self.now));
        }
        let copy = self.tables.referenced_object(job.copy.id)?;
        self.discard(copy).map(drop)
    }
}

impl MetadataServer {
    /// Runs for as long as the server does.
    pub(crate) async fn make_private_copies(&self) {
        let queued = self.lock().private_copies.queued.clone();
        let jobs = self.queue_of(&queued, |core| core.private_copies.queue.pop());
        jobs.for_each_concurrent(None, |job| self.make_private_copy(job)).boxed().await;
    }

    async fn make_private_copy(&self, job: Job) {
        let drives = job.copy.drives(Standing::Arriving).into_iter();
        let copied = join_all(drives.map(|drive| self.fill(&job.copy, drive, &job.original)))
            .await
            .into_iter()
            .collect();
        // If this fails it has logged why, and the mover deletes the copy.
        let _ = self.transact(|core| core.end_private_copy(&job, copied));
    }
}
