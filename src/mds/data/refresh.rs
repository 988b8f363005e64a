//! Asking the data servers about a file that may have been written.
//!
//! LAYOUTCOMMIT is no substitute: fdatasync sends none, and a late one can follow a truncate. So its
//! figures are never used, and it only prompts the question.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;

use super::activity::Moment;
use super::segment::Segment;
use crate::control::{BATCH_MAX, DriveReply, FileEnd, FindEnd, LEASE, Link, ObjectState, Probe};
use crate::layout::{DriveId, FileId};
use crate::mds::MetadataServer;
use crate::mds::core::{Core, Patience};
use crate::mds::error::FsError;
use crate::mds::namespace::Inode;

/// Some of a file's segments on one drive.
struct Question {
    link: Link,
    drive: DriveId,
    segments: Vec<Segment>,
}

impl Question {
    async fn ask(&self) -> Result<Vec<(Segment, ObjectState)>, FsError> {
        let probe = Probe { drive: self.drive, objects: self.segments.iter().map(Segment::target).collect() };
        match tokio::time::timeout(LEASE, self.link.call(&probe)).await {
            Ok(Ok(DriveReply::Objects(states))) if states.len() == self.segments.len() => {
                Ok(self.segments.iter().copied().zip(states.0).collect())
            }
            _ => Err(FsError::Wait),
        }
    }
}

impl Core {
    /// Whether the inode's size and times include every write that a client has finished.
    pub fn is_current(&self, inode: &Inode) -> bool {
        !inode.file().is_ok_and(|body| body.unsealed_segments > 0)
            || !self.state.may_be_written(inode.id) && self.activities.asked_since_written(inode.id)
    }

    fn questions(&mut self, segments: impl Iterator<Item = Segment>) -> Result<Vec<Question>, FsError> {
        let mut by_drive = BTreeMap::<DriveId, Vec<Segment>>::new();
        segments.for_each(|segment| by_drive.entry(segment.drive).or_default().push(segment));
        let mut questions = Vec::new();
        for (drive, segments) in by_drive {
            let link = match self.cluster.link_to(drive, self.now) {
                // Nobody will ever know more. The file must still be listed and removed; reading it fails.
                Err(FsError::Io) => continue,
                link => link?,
            };
            if segments.iter().any(|segment| segment.pending) {
                return Err(FsError::Wait);
            }
            let batches = segments.chunks(BATCH_MAX);
            questions.extend(batches.map(|batch| Question {
                link: link.clone(),
                drive,
                segments: batch.to_vec(),
            }));
        }
        Ok(questions)
    }

    fn take_answers(&mut self, file: FileId, answers: &[(Segment, ObjectState)]) -> Result<(), FsError> {
        let before = self.tables.inode(file)?;
        let mut inode = before.clone();
        let mut outdated = false;
        for (asked, state) in answers {
            let Some(old) = self.tables.segment(&inode, asked.index)? else { continue };
            // An answer from before a cut would bring the old length back.
            if (old.object, old.epoch) != (asked.object, asked.epoch) {
                outdated |= old.pending;
                continue;
            }
            let mut new = old;
            self.learn(&mut inode, &mut new, *state)?;
            if new != old {
                self.set_segment(&mut inode, Some(&old), Some(&new))?;
            }
        }
        if inode != before {
            self.tables.put_inode(&inode);
        }
        if outdated { Err(FsError::Wait) } else { Ok(()) }
    }

    fn file_end(&mut self, request: &FindEnd) -> Result<u64, FsError> {
        let inode = self.tables.inode(request.file)?;
        let object = self.tables.segment(&inode, request.segment)?.map(|segment| segment.object);
        if object == request.object { Ok(inode.size()) } else { Err(FsError::Stale) }
    }
}

impl MetadataServer {
    async fn probe(
        &self,
        file: FileId,
        questions: &[Question],
        began: Option<Moment>,
    ) -> Result<(), FsError> {
        let answers = try_join_all(questions.iter().map(Question::ask)).await?.concat();
        let take = |core: &mut Core| {
            core.take_answers(file, &answers)?;
            began.into_iter().for_each(|began| core.activities.note_asked(file, began));
            Ok(())
        };
        // Whoever reads the inode next waits for this commit.
        self.transact(take).0
    }

    async fn refresh_once(&self, file: FileId) -> Result<(), FsError> {
        let plan = |core: &mut Core| {
            let inode = core.tables.inode(file)?;
            if core.is_current(&inode) {
                return Ok::<_, FsError>(None);
            }
            let unsealed = core.tables.segments(&inode)?.into_iter().filter(|segment| !segment.is_sealed());
            Ok(Some((core.questions(unsealed)?, core.activities.moment())))
        };
        match self.transact(plan).0? {
            Some((questions, began)) => self.probe(file, &questions, Some(began)).await,
            None => Ok(()),
        }
    }

    /// Brings the file's stored size and times up to every write that was answered before this call.
    pub async fn refresh(&self, file: FileId) -> Result<(), FsError> {
        let mut patience = Patience::new(self);
        loop {
            match self.refresh_once(file).await {
                Err(FsError::Wait) if patience.wait().await => {}
                outcome => return outcome,
            }
        }
    }

    /// Looks for lost objects in a part of a file about which a client has complained. The complaint
    /// alone proves nothing, but the client retries until LAYOUTGET fails.
    pub async fn investigate(&self, file: FileId, offset: u64, length: u64) {
        let plan = |core: &mut Core| {
            let inode = core.tables.inode(file)?;
            let stripe = inode.file()?.stripe;
            let named = stripe.segment_at(offset)
                ..=stripe.segment_at(offset.saturating_add(length.saturating_sub(1)));
            let segments = core.tables.segments(&inode)?;
            core.questions(segments.into_iter().filter(|segment| named.contains(&segment.index)))
        };
        if let Ok(questions) = self.transact(plan).0 {
            // If this fails, the client complains again.
            let _ = self.probe(file, &questions, None).await;
        }
    }

    pub async fn find_end(&self, request: &FindEnd) -> FileEnd {
        let size = async {
            match self.transact(|core| core.file_end(request)).0? {
                size if size > request.read_end => return Ok(size),
                _ => self.refresh(request.file).await?,
            }
            self.transact(|core| core.file_end(request)).0
        };
        match size.await {
            Ok(size) => FileEnd::Size(size),
            Err(FsError::Wait) => FileEnd::Unknown,
            Err(_) => FileEnd::Stale,
        }
    }
}
