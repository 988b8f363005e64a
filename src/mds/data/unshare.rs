//! Giving a segment a private copy of its shared object.
//!
//! The copy is made on the same drive and in the background, apart from the drive's intents. It goes to
//! a scratch object, which is recorded first so that a crash cannot leak it. Once it is durable, one
//! commit moves the segment over and releases the old object. Until then nothing has changed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::segment::{Phase, Segment};
use crate::control::{Action, Contents, Errand, ObjectRef, PULL_BYTES_MAX};
use crate::layout::{DataHandle, DriveId, Epoch, FileId, ObjectId, Rights, SegmentIndex, Stripe};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::Inode;
use crate::mds::tables::{Key, Table};
use crate::xdr::xdr_struct;

/// Copies that run, and failures that wait to be reported.
const COPIES_MAX: usize = 64;
/// Longer than a client backs off after NFS4ERR_DELAY.
const FAILURE_KEPT: Duration = Duration::from_secs(20);

xdr_struct! {
    #[derive(Copy)]
    struct Scratch {
        object: ObjectId,
        drive: DriveId,
        file: FileId,
        segment: SegmentIndex,
    }
}

impl Scratch {
    fn key(&self) -> Key {
        Table::Scratch.key().number(self.object.0)
    }
}

#[derive(Clone, Copy)]
struct Job {
    scratch: Scratch,
    stripe: Stripe,
    original: Segment,
}

enum Progress {
    Queued(Job),
    Running,
    Failed(FsError, Instant),
}

#[derive(Default)]
pub struct PrivateCopies {
    by_segment: HashMap<(FileId, SegmentIndex), Progress>,
    queued: Arc<Notify>,
}

impl PrivateCopies {
    fn take_queued(&mut self) -> Option<Job> {
        self.by_segment.values_mut().find_map(|progress| {
            let Progress::Queued(job) = *progress else { return None };
            *progress = Progress::Running;
            Some(job)
        })
    }
}

impl Core {
    /// Sets a copy going unless there is one, or reports why the last one failed.
    pub(super) fn begin_private_copy(&mut self, inode: &Inode, original: Segment) -> Result<(), FsError> {
        let (place, drive, now) = ((inode.id, original.index), original.drive, self.now);
        let copies = &mut self.private_copies.by_segment;
        copies.retain(|_, progress| !matches!(progress, Progress::Failed(_, at) if now > *at + FAILURE_KEPT));
        match copies.get(&place) {
            Some(&Progress::Failed(error, _)) => {
                copies.remove(&place);
                return Err(error);
            }
            None if copies.len() < COPIES_MAX && !original.pending => {}
            _ => return Ok(()),
        }
        self.cluster.server_of(drive, now)?;
        if self.cluster.is_full(drive) {
            return Err(FsError::NoSpace);
        }
        let stripe = inode.file()?.stripe;
        let scratch =
            Scratch { object: self.tables.new_object_id()?, drive, file: place.0, segment: place.1 };
        self.tables.put(&scratch.key(), &scratch);
        // The job cannot be undone, so neither may the choice of its object's id.
        self.tables.keep();
        self.private_copies.by_segment.insert(place, Progress::Queued(Job { scratch, stripe, original }));
        self.private_copies.queued.notify_one();
        Ok(())
    }

    fn discard(&mut self, scratch: Scratch) {
        let (place, target) =
            ((scratch.file, scratch.segment), ObjectRef { object: scratch.object, stored_length: 0 });
        self.tables.delete(&scratch.key());
        self.cluster.queue(&mut self.tables, scratch.drive, place, target, Action::Delete);
    }

    /// Those that an earlier term left behind.
    fn discard_all(&mut self) -> Result<(), FsError> {
        let is_new = |core: &Self, scratch: &Scratch| {
            matches!(core.private_copies.by_segment.get(&(scratch.file, scratch.segment)),
                Some(Progress::Queued(job)) if job.scratch == *scratch)
        };
        for scratch in self.tables.all::<Scratch>(&Table::Scratch.key())? {
            if !is_new(self, &scratch) {
                self.discard(scratch);
            }
        }
        Ok(())
    }

    /// The inode, while the segment is as it was. Its reference has then kept the object unchanged.
    fn still_wanting(&mut self, job: &Job) -> Result<Inode, FsError> {
        let inode = self.surviving(job.scratch.file)?.ok_or(FsError::Wait)?;
        let segment = self.tables.segment(&inode, job.original.index)?;
        if segment == Some(job.original) { Ok(inode) } else { Err(FsError::Wait) }
    }

    fn adopt_copy(&mut self, job: &Job, contents: Contents) -> Result<(), FsError> {
        let (mut inode, Job { scratch, original, .. }) = (self.still_wanting(job)?, job);
        if contents.length != original.length {
            return Err(FsError::Io);
        }
        let place = (inode.id, original.index);
        let fence =
            self.cluster.queue(&mut self.tables, original.drive, place, original.target(), Action::Release);
        // Pending, so that nobody writes to the copy while the file's old handles still read the original.
        let own = Segment {
            object: scratch.object,
            phase: Phase::Open,
            epoch: fence.epoch,
            pending: true,
            shared: false,
            reserved_length: 0,
            allocated_bytes: contents.allocated_bytes,
            written_at: contents.written_at,
            ..*original
        };
        self.set_segment(&mut inode, Some(original), Some(&own))?;
        self.tables.put_inode(&inode);
        self.tables.delete(&scratch.key());
        Ok(())
    }

    fn end_private_copy(&mut self, job: &Job, copied: Result<Contents, FsError>) {
        let place = (job.scratch.file, job.scratch.segment);
        self.private_copies.by_segment.remove(&place);
        if let Err(error) = copied.and_then(|contents| self.adopt_copy(job, contents)) {
            self.tables.undo();
            self.discard(job.scratch);
            if error != FsError::Wait {
                self.private_copies.by_segment.insert(place, Progress::Failed(error, self.now));
            }
        }
        self.note_progress();
    }
}

impl MetadataServer {
    /// Runs for as long as the server does.
    pub(in crate::mds) async fn make_private_copies(&self) {
        // If this fails it has logged why, and the next start tries again.
        let _ = self.transact(Core::discard_all);
        let queued = &self.lock().private_copies.queued.clone();
        let jobs = stream::unfold((), |()| async move {
            loop {
                let job = self.lock().private_copies.take_queued();
                match job {
                    Some(job) => return Some((job, ())),
                    None => queued.notified().await,
                }
            }
        });
        jobs.for_each_concurrent(None, |job| async move {
            let copied = self.copy_object(&job).await;
            let _ = self.transact(|core| {
                core.end_private_copy(&job, copied);
                Ok::<_, FsError>(())
            });
        })
        .await;
    }

    async fn copy_object(&self, job: &Job) -> Result<Contents, FsError> {
        let Job { scratch, stripe, original } = *job;
        let source = DataHandle {
            file: scratch.file,
            segment: original.index,
            stripe,
            object: Some(original.object),
            drive: original.drive,
            // The fences of the object's other users are no reason to start again.
            epoch: Epoch(u64::MAX),
            rights: Rights::empty(),
            stored_length: original.stored_length,
        };
        let mut done = 0;
        loop {
            let (outcome, recorded) = self.transact(|core| {
                core.still_wanting(job)?;
                // Reading the record makes `recorded` cover it.
                core.tables.get::<Scratch>(&scratch.key())?.ok_or(FsError::Wait)?;
                Ok::<_, FsError>((core.cluster.link_to(scratch.drive, core.now)?, core.cluster.epoch()))
            });
            let (link, epoch) = outcome?;
            self.commits.durable(recorded).await;
            let object = Some(scratch.object);
            let target = DataHandle { object, epoch, rights: Rights::WRITE, stored_length: done, ..source };
            let (offset, length) = (source.range().start + done, PULL_BYTES_MAX.min(original.length - done));
            let (target, source) = (self.position(target, offset), self.position(source, offset));
            let contents = self.store(&link, &Errand::Pull { target, source, peer: None, length }).await?;
            done += length;
            if done == original.length {
                return Ok(contents);
            }
        }
    }
}
